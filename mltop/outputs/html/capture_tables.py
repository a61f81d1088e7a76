"""The tables of a capture's report. They leave nothing out: what is long is folded."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mltop.model.capture import Capture, CapturedProcess, Kernel, Roofline, RooflinePoint, TimedOp
from mltop.model.units import flop_rate, plural
from mltop.outputs.html.markup import Content, Html, clip, tag, whole_text
from mltop.outputs.html.parts import DASH, Column, Form, Table, colour_of, dim, figure, legend, stacked_bar, swatch
from mltop.outputs.html.roofline import kind_colour
from mltop.views.capture.figures import DEVICE_PARTS, device_shares, exact_share, exact_time, op_rates, part, per_byte
from mltop.views.capture.names import short_kernel, short_op, spans_hosts
from mltop.views.capture.roofline import intensity, marks, mfu_text, rate, rate_text, share_of_roof
from mltop.views.capture.tables import DeviceRow

Row = TypeVar("Row")
Cell = tuple[Column, Callable[[Any], Content]]

_FOLD = 500  # rows that a browser lays out without a wait
_KERNELS_PER_OP = 3
_PHASES = {"nccl": "communication", "copy": "transfer"}
_count = "{:,}".format


def op_table(of: Capture | CapturedProcess, ops: Sequence[TimedOp], first: int, *, by_device: bool) -> Content:
    whole = sum(each.device_s for each in of.kernels) if by_device else sum(op.self_s or 0 for op in of.ops)
    rates = op_rates(of.roofline)

    def pct(row: Any) -> float | None:
        return part(row.device_s if by_device else row.self_s, whole)

    def of_ops(column: Column, value: Callable[[TimedOp], float | None], form: Form) -> list[Cell]:
        found = _figure(column, value, form, ops)
        return [(column, lambda row: None if isinstance(row, Kernel) else found[0][1](row))] if found else []

    def name(row: TimedOp | Kernel) -> Content:
        if isinstance(row, Kernel):
            return _kernel_name(row)
        return whole_text(row.name), None if row.kind == "op" else (" ", tag("span", row.kind, class_="kind"))

    main, other = "number", "number minor"
    device = Column("Device", main if by_device else other, "The kernels that it launched itself")
    host = Column("Host", other if by_device else main, "Without the ops that it called")
    table = Table[TimedOp | Kernel](
        (Column("Share", help=f"Of all {'device' if by_device else 'host'} time"), lambda row: _share(pct(row))),
        (Column("", "meter minor"), lambda row: None if isinstance(row, Kernel) else _meter(pct(row), _kind(row))),
        *_figure(device, lambda row: row.device_s, exact_time, ops),
        *of_ops(host, lambda op: op.self_s, exact_time),
        *of_ops(Column("Host total", other, "With the ops that it called"), lambda op: op.total_s, exact_time),
        (Column("Calls", other), lambda row: figure(row.calls, _count)),
        *of_ops(Column("Achieved", other, "Its arithmetic over its time"), lambda op: rates.get(op.name), flop_rate),
        (Column("Operation", "wide code name"), name),
    )

    def with_kernels(op: TimedOp) -> Content:
        shown = _KERNELS_PER_OP + (len(op.kernels) == _KERNELS_PER_OP + 1)
        rest = op.kernels[shown:]
        more = table.fold(plural(len(rest), "more kernel")) if rest else None
        return table.row(op), map(table.row, op.kernels[:shown]), more, map(table.row, rest)

    return _folded(
        lambda some: table.of_groups(map(with_kernels, some)) if by_device else table.of(some), ops, first, "Ops"
    )


def kernel_table(kernels: Sequence[Kernel], first: int) -> Content:
    whole = sum(each.device_s for each in kernels)
    table = Table[Kernel](
        (Column("Share", help="Of all kernels' time"), lambda each: _share(part(each.device_s, whole))),
        (Column("", "meter minor"), lambda each: _meter(part(each.device_s, whole), each.kind)),
        (Column("Device"), lambda each: figure(each.device_s, exact_time)),
        (Column("Calls", "number minor"), lambda each: figure(each.calls, _count)),
        (Column("Mean", "number minor"), lambda each: figure(_mean(each), exact_time)),
        (Column("Operation", "code minor", "The op that launched most of it"), lambda each: dim(_cut(each.op))),
        (Column("Kernel", "wide code name"), _kernel_name),
    )
    return _folded(table.of, kernels, first, "Kernels")


def process_table(capture: Capture, first: int) -> Content:
    rows = capture.processes

    def state(each: CapturedProcess) -> Content:
        return dim("ok") if each.state == "ok" else tag("b", each.state, class_="flag warning")

    def longest_op(each: CapturedProcess) -> Content:
        op = next(iter(each.ops), None)
        return (dim(figure(op.device_s or op.self_s, exact_time)), " ", op.name) if op else DASH

    def of_roofline(title: str, text: Callable[[Roofline], str | None]) -> list[Cell]:
        def shown(each: CapturedProcess) -> str | None:
            return text(each.roofline) if each.roofline else None

        return [(Column(title), lambda each: shown(each) or DASH)] if any(map(shown, rows)) else []

    minor = "number minor"
    table = Table[CapturedProcess](
        *_identity(capture, lambda each: each),
        (Column("State", "text"), state),
        *_figure(Column("Window", minor, "How long its profiler was on"), lambda each: each.window_s, exact_time, rows),
        *_figure(
            Column("Paused", minor, "Starting, stopping and writing"), lambda each: each.paused_s, exact_time, rows
        ),
        *of_roofline("Achieved", rate_text),
        *of_roofline("MFU", mfu_text),
        (Column("Longest op", "wide code minor"), longest_op),
    )
    return _folded(table.of, rows, first, "Processes")


def device_table(capture: Capture, rows: Sequence[DeviceRow], first: int) -> Content:
    def share_of(phase: str) -> Cell:
        title, meaning = DEVICE_PARTS[phase]
        return Column(title, help=meaning), lambda row: figure(device_shares(row.device).get(phase), exact_share)

    names = {phase: title for phase, (title, _) in DEVICE_PARTS.items()}
    overlap = Column("Overlap", help="The share of NCCL's time in which compute ran too")
    table = Table[DeviceRow](
        *(_identity(capture, lambda row: row.process) if capture.processes[1:] else []),
        (Column("GPU", help="The process's own number for it"), lambda row: str(row.device.index)),
        (Column("Name", "text minor"), lambda row: dim(clip(row.device.name, 40)) if row.device.name else DASH),
        (Column("", "wide meter minor"), lambda row: stacked_bar(device_shares(row.device), names=names)),
        *map(share_of, DEVICE_PARTS),
        *_figure(overlap, lambda row: row.device.overlap_pct, exact_share, rows),
    )
    return _folded(table.of, rows, first, "Devices")


def device_bar(rows: Sequence[DeviceRow]) -> Content:
    """Of all together."""
    if not (shares := [each for row in rows if (each := device_shares(row.device))]):
        return None
    mean = {phase: sum(each[phase] for each in shares) / len(shares) for phase in DEVICE_PARTS}
    names = {phase: title for phase, (title, _) in DEVICE_PARTS.items()}
    keys = (swatch(f"{names[phase]} {exact_share(pct)}", colour_of(phase)) for phase, pct in mean.items())
    return tag("div", stacked_bar(mean, names=names), legend(keys), class_="split")


def point_table(roofline: Roofline, first: int) -> Content:
    marked, rows, minor = marks(roofline), roofline.points, "number minor"
    of_roof = Column("Of roof", minor, f"Against the roof at its FLOP/byte, for {roofline.dtype} only")
    table = Table[RooflinePoint](
        (Column("", "code"), lambda point: tag("b", swatch(marked.get(point, ""), kind_colour(point.kind)))),
        (Column("Time"), lambda point: figure(point.time_s, exact_time)),
        (Column("Achieved", help="Its arithmetic over its time"), lambda point: figure(rate(point), flop_rate)),
        *_figure(of_roof, lambda point: share_of_roof(roofline, point), exact_share, rows),
        (Column("FLOP/byte", minor), lambda point: figure(intensity(point), per_byte)),
        (Column("Calls", minor), lambda point: figure(point.calls, _count)),
        (Column("Type", "text minor"), lambda point: dim(clip(point.dtype, 20))),
        (
            Column("Operation and shapes", "wide code name"),
            lambda point: (tag("span", short_op(point.op), title=point.op), " ", dim(point.shapes)),
        ),
    )
    return _folded(table.of, rows, first, "Points")


def _identity(capture: Capture, process: Callable[[Any], CapturedProcess]) -> list[Cell]:
    """On a narrow window a rank is enough."""
    rows = capture.processes
    minor = " minor" * (len({each.rank for each in rows} - {None}) == len(rows))
    cells: list[tuple[bool, Column, Callable[[Any], Content]]] = [
        (
            any(each.rank is not None for each in rows),
            Column("Rank"),
            lambda row: tag("b", figure(process(row).rank, str)),
        ),
        (spans_hosts(capture), Column("Host", f"text{minor}"), lambda row: _cut(process(row).host)),
        (any(each.pid for each in rows), Column("PID", f"number{minor}"), lambda row: figure(process(row).pid, str)),
        (any(each.trace for each in rows), Column("Trace", f"text{minor}"), lambda row: _file(process(row).trace)),
    ]
    return [(column, cell) for shown, column, cell in cells if shown]


def _figure(column: Column, value: Callable[[Any], float | None], form: Form, rows: Sequence[object]) -> list[Cell]:
    """It appears only where some row has it."""
    return [(column, lambda row: figure(value(row), form))] if any(value(row) is not None for row in rows) else []


def _folded(draw: Callable[[Sequence[Row]], Html], rows: Sequence[Row], first: int, things: str) -> Content:
    def fold(start: int) -> Html:
        some = rows[start : start + _FOLD]
        summary = tag("summary", f"{things} {start + 1:,} to {start + len(some):,} of {len(rows):,}")
        return tag("details", summary, draw(some), class_="more")

    return draw(rows[:first]), list(map(fold, range(first, len(rows), _FOLD)))


def _share(pct: float | None) -> Html:
    return tag("b", figure(pct, exact_share))


def _meter(pct: float | None, kind: str) -> Content:
    phase = _PHASES.get(kind, "compute")
    return stacked_bar({phase: pct}, names={phase: "share"})


def _kind(op: TimedOp) -> str:
    return op.kernels[0].kind if op.kernels else "compute"


def _mean(kernel: Kernel) -> float | None:
    return kernel.device_s / kernel.calls if kernel.calls else None


def _cut(name: str | None) -> Html:
    return tag("span", clip(name, 200), class_="cut", title=name) if name else DASH


def _file(path: str | None) -> Html:
    name = (path or "").rpartition("/")[2]
    return tag("span", name if len(name) <= 32 else f"…{name[-31:]}", title=path) if path else DASH


def _kernel_name(kernel: Kernel) -> Html:
    """One line, which opens to the whole name."""
    summary = tag("summary", clip(short_kernel(kernel.name), 200))
    return tag("details", summary, tag("pre", whole_text(kernel.name)), class_="kernel")
