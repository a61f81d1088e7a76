"""The tables of a capture. A number's column has no width of its own: it is as wide as its widest value."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mltop.model.capture import Capture, CapturedProcess, DeviceTime, Kernel, Roofline, RooflinePoint, TimedOp
from mltop.model.units import flop_rate
from mltop.views.bars import meter, phase_bar
from mltop.views.capture.figures import DEVICE_PARTS, device_shares, exact_share, exact_time, op_rates, per_byte
from mltop.views.capture.names import kernel_within, op_within, short_op, without_middle
from mltop.views.capture.roofline import intensity, letters, mfu_text, rate, rate_text, share_of_roof
from mltop.views.columns import Column, Row, number_column, text_column
from mltop.views.figures import DASH, Form, pct_of, show
from mltop.views.lines import Line, dim, width_of

KERNELS_PER_OP = 3  # listed under it before the rest are folded
_KERNEL_PHASES = {"nccl": "communication", "copy": "transfer"}  # whose colours these kinds of kernel take
_ACHIEVED_HELP = "FLOPs divided by time"


class OpRow(NamedTuple):
    """An op, or one of the kernels listed under it."""

    op: TimedOp
    kernel: Kernel | None = None
    branch: str = ""


class DeviceRow(NamedTuple):
    process: CapturedProcess
    device: DeviceTime


def device_rows(processes: Sequence[CapturedProcess]) -> list[DeviceRow]:
    return [DeviceRow(each, device) for each in processes for device in each.devices]


def op_columns(of: Capture | CapturedProcess, *, by_device: bool) -> list[Column[OpRow]]:
    total_s = sum(each.device_s for each in of.kernels) if by_device else sum(op.self_s or 0 for op in of.ops)
    rates = op_rates(of.roofline)

    def pct(row: OpRow) -> float | None:
        return pct_of((row.kernel or row.op).device_s if by_device else row.op.self_s, total_s)

    def of_both(title: str, help: str, value: Callable[[OpRow], Any], form: Form, priority: int) -> Column[OpRow]:
        column = number_column(title, help, value, form, 0, priority)
        return replace(column, cell=lambda row, _: show(value(row), form, "dim" if row.kernel else ""))

    def of_op(title: str, help: str, value: Callable[[TimedOp], Any], form: Form, priority: int) -> Column[OpRow]:
        column: Column[OpRow] = number_column(title, help, lambda row: value(row.op), form, 0, priority)
        return replace(column, cell=lambda row, _: [] if row.kernel else show(value(row.op), form))

    def bar(row: OpRow, width: int) -> Line:
        return [] if row.kernel else _share_meter(pct(row), next(iter(row.op.kernels), None), width)

    def name(row: OpRow, width: int) -> Line:
        if row.kernel:
            neighbours = (each.name for each in row.op.kernels[: KERNELS_PER_OP + 1])
            return dim(f"{row.branch} ") + kernel_within(row.kernel.name, neighbours, width - 2, "dim")
        return op_within(row.op.name, width, "" if row.op.kind == "op" else "accent")

    def device_s(row: OpRow) -> float | None:
        return (row.kernel or row.op).device_s

    host_total = of_op("HOST TOTAL", "With the ops that it called", lambda op: op.total_s, exact_time, 12)
    return [
        of_both("SHARE", f"Of all {'device' if by_device else 'host'} time", pct, exact_share, 2),
        Column("", "", bar, 10, 10, page_only=True),
        of_both("DEVICE", "The kernels that it launched itself", device_s, exact_time, 1 if by_device else 11),
        of_op("HOST", "Without the ops that it called", lambda op: op.self_s, exact_time, 11 if by_device else 1),
        replace(host_total, page_only=by_device),
        of_both("CALLS", "", lambda row: (row.kernel or row.op).calls, "{:,}", 3),
        of_op("ACHIEVED", _ACHIEVED_HELP, lambda op: rates.get(op.name), flop_rate, 10),
        Column("OPERATION", "", name, 22, 0, right=False, ideal=48 if by_device else 36, grow_to=400, code=True),
    ]


def kernel_columns(capture: Capture, shown: Sequence[Kernel]) -> list[Column[Kernel]]:
    total_s = sum(each.device_s for each in capture.kernels)

    def pct(kernel: Kernel) -> float | None:
        return pct_of(kernel.device_s, total_s)

    def mean_s(kernel: Kernel) -> float | None:
        return kernel.device_s / kernel.calls if kernel.calls else None

    def op(kernel: Kernel, width: int) -> Line:
        return op_within(kernel.op, width, "dim") if kernel.op else DASH

    def name(kernel: Kernel, width: int) -> Line:
        return kernel_within(kernel.name, (each.name for each in shown), width)

    return [
        number_column("SHARE", "Of all kernels' time", pct, exact_share, 0, 2),
        Column("", "", lambda kernel, width: _share_meter(pct(kernel), kernel, width), 10, 10, page_only=True),
        number_column("DEVICE", "", lambda kernel: kernel.device_s, exact_time, 0, 1),
        number_column("CALLS", "", lambda kernel: kernel.calls, "{:,}", 0, 3),
        number_column("MEAN", "", mean_s, exact_time, 0, 4, page_only=True),
        _text("OPERATION", op, 10, 26, help="The op that launched most of it", code=True),
        Column("KERNEL", "", name, 22, 0, right=False, ideal=44, grow_to=400, code=True),
    ]


def device_columns(rows: Sequence[DeviceRow], width: int, *, several: bool, with_host: bool) -> list[Column[DeviceRow]]:
    """Return the columns. If `several` processes were captured and ranks do not tell them apart, one names them."""

    def share(phase: str, priority: int) -> Column[DeviceRow]:
        def cell(row: DeviceRow, _: int) -> Line:
            return show(device_shares(row.device).get(phase), exact_share, f"phase.{phase}")

        title, help = DEVICE_PARTS[phase]
        return Column(title.upper(), help, cell, 0, priority)

    def owner(row: DeviceRow, room: int) -> Line:
        each = row.process
        return without_middle(f"{each.host} " * with_host + str(each.pid) if each.pid else each.trace or "", room)

    ranks = {row.process.rank: row.process for row in rows}
    ranked = all(row.process.rank is not None and ranks[row.process.rank] is row.process for row in rows)
    overlap_help = "The share of NCCL's time in which compute ran too"
    return [
        number_column("RANK", "", lambda row: row.process.rank, "{}", 0, 0),
        _text("PROCESS", owner, 10 if ranked else 0, max(width // 4, 7), relevant=lambda _: several, page_only=ranked),
        number_column("GPU", "The process's own number for it", lambda row: row.device.index, "{}", 0, 1),
        text_column("NAME", "", lambda row: row.device.name or "", 4, 10, "dim", fit_to=30),
        *(share(phase, priority) for phase, priority in zip(DEVICE_PARTS, (2, 3, 5, 4), strict=True)),
        number_column("OVERLAP", overlap_help, lambda row: row.device.overlap_pct, exact_share, 0, 6),
        Column("", "", lambda row, room: phase_bar(device_shares(row.device), room), 10, 7, right=False, grow_to=60),
    ]


def process_columns(rows: Sequence[CapturedProcess], width: int, *, with_host: bool) -> list[Column[CapturedProcess]]:
    def host(each: CapturedProcess, room: int) -> Line:
        return without_middle(each.host or "", room)

    def trace(each: CapturedProcess, room: int) -> Line:
        return without_middle(each.trace or "", room, "dim")

    def state(each: CapturedProcess, _: int) -> Line:
        return [(each.state, "dim" if each.state == "ok" else "warning")]

    def longest_op(each: CapturedProcess, room: int) -> Line:
        if not each.ops:
            return DASH
        time = show(each.ops[0].device_s or each.ops[0].self_s, exact_time, "dim")
        return [*op_within(each.ops[0].name, room - width_of(time) - 1), (" ", ""), *time]

    unnamed = any(each.rank is None and each.pid is None for each in rows)
    return [
        number_column("RANK", "", lambda each: each.rank, "{}", 0, 0),
        _text("HOST", host, 2, 20, relevant=lambda _: with_host),
        number_column("PID", "", lambda each: each.pid, "{}", 0, 1),
        _text("TRACE", trace, 0 if unnamed else 13, min(40, width // 2), relevant=lambda each: each.trace),
        _text("STATE", state, 1, 10, page_only=True),
        number_column("WINDOW", "How long its profiler was on", lambda each: each.window_s, exact_time, 0, 5),
        number_column("PAUSED", "Starting, stopping and writing", lambda each: each.paused_s, exact_time, 0, 11),
        text_column("ACHIEVED", "", lambda each: each.roofline and rate_text(each.roofline), 0, 10, right=True),
        text_column("MFU", "", lambda each: each.roofline and mfu_text(each.roofline), 0, 3, right=True),
        Column("LONGEST OP", "", longest_op, 18, 6, right=False, fit_to=50, code=True),
    ]


def point_columns(roofline: Roofline) -> list[Column[RooflinePoint]]:
    def op(point: RooflinePoint, width: int) -> Line:
        return without_middle(short_op(point.op), width)

    lettered = letters(roofline)
    roof_help = f"Against the roof at its FLOP/byte, for {roofline.dtype} only"
    return [
        Column("", "", lambda point, _: [(lettered.get(point, ""), "title")], 0, 0),
        number_column("TIME", "", lambda point: point.time_s, exact_time, 0, 2),
        number_column("ACHIEVED", _ACHIEVED_HELP, rate, flop_rate, 0, 1),
        number_column("OF ROOF", roof_help, lambda point: share_of_roof(roofline, point), exact_share, 0, 11),
        number_column("FLOP/B", "FLOPs per byte of inputs and outputs", intensity, per_byte, 0, 12),
        number_column("CALLS", "", lambda point: point.calls, "{:,}", 0, 14),
        _text("TYPE", lambda point, _: dim(point.dtype), 13, 16),
        _text("OPERATION", op, 3, 32, code=True, tooltip=lambda point: point.op),
        _text("SHAPES", lambda point, _: dim(point.shapes), 10, 60, code=True),
    ]


def _share_meter(pct: float | None, kernel: Kernel | None, width: int) -> Line:
    return meter(pct, 100, width, f"phase.{_KERNEL_PHASES.get(kernel.kind if kernel else '', 'compute')}")


def _text(
    title: str, cell: Callable[[Row, int], Line], priority: int, fit_to: int, help: str = "", **options: Any
) -> Column[Row]:
    return Column(title, help, cell, len(title), priority, right=False, fit_to=fit_to, **options)
