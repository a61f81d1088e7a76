"""The tables of a capture."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from mltop.model.capture import Capture, CapturedProcess, DeviceTime, Kernel, Roofline, RooflinePoint, TimedOp
from mltop.model.units import flop_rate, plural
from mltop.views.bars import phase_bar
from mltop.views.capture.figures import DEVICE_PARTS, device_shares, exact_share, exact_time, op_rates, part, per_byte
from mltop.views.capture.names import kernel_within, op_within, short_op, without_middle
from mltop.views.capture.roofline import intensity, marks, mfu_text, rate, rate_text, share_of_roof
from mltop.views.columns import Column, draw_table, lay_out
from mltop.views.figures import DASH, show
from mltop.views.lines import Line, dim, join_fitting, text_of, width_of

Row = TypeVar("Row")
Form = Callable[[float], str] | str

_KERNELS_PER_OP = 3
_ANY_WIDTH, _ROOMY = 400, 76


class OpRow(NamedTuple):
    """An op, or what stands under it: a kernel, or the sum of the rest."""

    op: TimedOp
    kernel: Kernel | None = None
    corner: str = ""


class DeviceRow(NamedTuple):
    process: CapturedProcess
    device: DeviceTime


def op_table(capture: Capture, ops: Sequence[TimedOp], width: int, *, by_device: bool) -> list[Line]:
    whole = sum(each.device_s for each in capture.kernels) if by_device else sum(op.self_s or 0 for op in capture.ops)
    rates = op_rates(capture.roofline)

    def column(
        title: str, value: Callable[[Any], float | None], form: Form, priority: int, *, kernels: bool = False
    ) -> Column[OpRow]:
        def cell(row: OpRow, _: int) -> Line:
            if row.kernel is None:
                return show(value(row.op), form)
            return show(value(row.kernel), form, "dim") if kernels else []

        return Column(title, "", cell, 0, priority, relevant=lambda row: value(row.op) is not None)

    def name(row: OpRow, room: int) -> Line:
        if row.kernel:
            neighbours = (each.name for each in row.op.kernels[: _KERNELS_PER_OP + 1])
            return dim(f"{row.corner} ") + kernel_within(row.kernel.name, neighbours, room - 2, "dim")
        return op_within(row.op.name, room, "" if row.op.kind == "op" else "accent")

    columns = [
        column("SHARE", lambda op: part(op.device_s if by_device else op.self_s, whole), exact_share, 2, kernels=True),
        column("DEVICE", lambda op: op.device_s, exact_time, 1 if by_device else 11, kernels=True),
        column("HOST", lambda op: op.self_s, exact_time, 11 if by_device else 1),
        column("HOST TOTAL", lambda op: op.total_s, exact_time, 12),
        column("CALLS", lambda op: op.calls, "{:,}", 3, kernels=True),
        column("ACHIEVED", lambda op: rates.get(op.name), flop_rate, 10),
        _name("OPERATION", name, 48 if by_device else 36),
    ]
    if by_device:
        del columns[3]
    return _draw(columns, [row for op in ops for row in (OpRow(op), *(_under(op) if by_device else ()))], width)


def kernel_table(capture: Capture, kernels: Sequence[Kernel], width: int) -> list[Line]:
    whole = sum(each.device_s for each in capture.kernels)
    columns: list[Column[Kernel]] = [
        _figure("SHARE", lambda kernel: part(kernel.device_s, whole), exact_share, 2),
        _figure("DEVICE", lambda kernel: kernel.device_s, exact_time, 1),
        _figure("CALLS", lambda kernel: kernel.calls, "{:,}", 3),
        _text("OPERATION", lambda kernel, room: op_within(kernel.op, room, "dim") if kernel.op else DASH, 10, 26),
        _name("KERNEL", lambda kernel, room: kernel_within(kernel.name, (each.name for each in kernels), room), 44),
    ]
    return _draw(columns, kernels, width)


def device_table(rows: Sequence[DeviceRow], width: int, *, several: bool, with_host: bool) -> list[Line]:
    """Of `several` processes, each row says whose it is."""

    def column(phase: str, priority: int) -> Column[DeviceRow]:
        def cell(row: DeviceRow, _: int) -> Line:
            return show(device_shares(row.device).get(phase), exact_share, f"phase.{phase}")

        return Column(DEVICE_PARTS[phase][0].upper(), "", cell, 0, priority)

    def owner(row: DeviceRow, room: int) -> Line:
        each = row.process
        return without_middle(f"{each.host} " * with_host + str(each.pid) if each.pid else each.trace or "", room)

    ranks = {row.process.rank: row.process for row in rows}
    unranked = several and any(row.process.rank is None or ranks[row.process.rank] is not row.process for row in rows)
    columns: list[Column[DeviceRow]] = [
        _figure("RANK", lambda row: row.process.rank, "{}", 0),
        replace(_text("PROCESS", owner, 0, max(width // 4, 7)), relevant=lambda _: unranked),
        _figure("GPU", lambda row: row.device.index, "{}", 1),
        replace(_text("NAME", lambda row, _: dim(row.device.name or ""), 10, 30), relevant=lambda row: row.device.name),
        *(column(phase, priority) for phase, priority in zip(DEVICE_PARTS, (2, 3, 5, 4), strict=True)),
        _figure("OVERLAP", lambda row: row.device.overlap_pct, exact_share, 6),
        Column("", "", lambda row, room: phase_bar(device_shares(row.device), room), 10, 7, right=False, grow_to=60),
    ]
    lines = _draw(columns, rows, width)
    if any(role.startswith("label.") for _, role in lines[1]):
        keys = ([*phase_bar({phase: 1}, 1), (f" {title}", "dim")] for phase, (title, _) in DEVICE_PARTS.items())
        lines.append(join_fitting(keys, width))
    return lines


def process_table(processes: Sequence[CapturedProcess], width: int, *, with_host: bool) -> list[Line]:
    def longest_op(each: CapturedProcess, room: int) -> Line:
        if not each.ops:
            return DASH
        time = show(each.ops[0].device_s or each.ops[0].self_s, exact_time, "dim")
        return [*op_within(each.ops[0].name, room - width_of(time) - 1), (" ", ""), *time]

    def of_roofline(title: str, text: Callable[[Roofline], str | None], priority: int) -> Column[CapturedProcess]:
        def shown(each: CapturedProcess) -> str | None:
            return text(each.roofline) if each.roofline else None

        return Column(
            title, "", lambda each, _: [(cell, "")] if (cell := shown(each)) else DASH, 0, priority, relevant=shown
        )

    unnamed = any(each.rank is None and each.pid is None for each in processes)
    trace = _text("TRACE", lambda each, room: without_middle(each.trace or "", room, "dim"), 0 if unnamed else 13, 40)
    columns: list[Column[CapturedProcess]] = [
        _figure("RANK", lambda each: each.rank, "{}", 0),
        replace(
            _text("HOST", lambda each, room: without_middle(each.host or "", room), 2, 20), relevant=lambda _: with_host
        ),
        _figure("PID", lambda each: each.pid, "{}", 1),
        replace(trace, relevant=lambda each: each.trace, fit_to=min(trace.fit_to, width // 2)),
        _figure("WINDOW", lambda each: each.window_s, exact_time, 5),
        _figure("PAUSED", lambda each: each.paused_s, exact_time, 11),
        of_roofline("ACHIEVED", rate_text, 10),
        of_roofline("MFU", mfu_text, 3),
        replace(_text("LONGEST OP", longest_op, 6, 50), width=18),
    ]
    return _draw(columns, processes, width)


def point_table(roofline: Roofline, width: int) -> list[Line]:
    marked = marks(roofline)
    columns: list[Column[RooflinePoint]] = [
        Column("", "", lambda point, _: [(marked[point], "title")], 0, 0),
        _figure("TIME", lambda point: point.time_s, exact_time, 2),
        _figure("ACHIEVED", rate, flop_rate, 1),
        _figure("OF ROOF", lambda point: share_of_roof(roofline, point), exact_share, 11),
        _figure("FLOP/B", intensity, per_byte, 12),
        _figure("CALLS", lambda point: point.calls, "{:,}", 14),
        _text("TYPE", lambda point, _: dim(point.dtype), 13, 16),
        _text("OPERATION", lambda point, room: without_middle(short_op(point.op), room), 3, 32),
        _text("SHAPES", lambda point, _: dim(point.shapes), 10, 60),
    ]
    return _draw(columns, list(marked), width)


def _under(op: TimedOp) -> list[OpRow]:
    kernels = list(op.kernels)
    if len(rest := kernels[_KERNELS_PER_OP:]) > 1:
        calls, device_s = sum(each.calls for each in rest), sum(each.device_s for each in rest)
        kernels[_KERNELS_PER_OP:] = [
            Kernel(name=plural(len(rest), "more kernel"), kind="", calls=calls, device_s=device_s)
        ]
    return [OpRow(op, each, "└" if each is kernels[-1] else "├") for each in kernels]


def _figure(title: str, value: Callable[[Any], float | None], form: Form, priority: int) -> Column[Any]:
    """It appears only where some row has it."""
    return Column(
        title, "", lambda row, _: show(value(row), form), 0, priority, relevant=lambda row: value(row) is not None
    )


def _text(title: str, cell: Callable[[Any, int], Line], priority: int, fit_to: int) -> Column[Any]:
    return Column(title, "", cell, len(title), priority, right=False, fit_to=fit_to)


def _name(title: str, cell: Callable[[Any, int], Line], ideal: int) -> Column[Any]:
    return Column(title, "", cell, 22, 0, right=False, ideal=ideal, grow_to=_ANY_WIDTH)


def _draw(columns: Sequence[Column[Row]], rows: Sequence[Row], width: int) -> list[Line]:
    """A figure is shown whole or not at all, and no name takes more room than it needs."""

    def sized(column: Column[Row]) -> Column[Row]:
        needed = max(len(column.title), *(width_of(column.cell(row, _ANY_WIDTH)) for row in rows))
        return replace(column, width=needed) if column.right else replace(column, ideal=min(column.ideal, needed))

    def padded(column: Column[Row]) -> Column[Row]:
        return (
            replace(column, width=column.width + 1)
            if column.right and " " in text_of(column.cell(rows[0], 0))
            else column
        )

    if not rows:
        return []
    columns = [sized(each) for each in columns if each.relevant is None or any(map(each.relevant, rows))]
    if width >= _ROOMY and lay_out(columns, rows, width).gap == 1:  # or a unit would run into the next figure
        columns = list(map(padded, columns))
    return draw_table(columns, rows, width)
