"""A capture as one file that needs no network."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mltop import __version__
from mltop.model.capture import Capture, CapturedProcess, Kernel, Roofline, RooflinePoint, TimedOp
from mltop.model.units import flop_rate, plural
from mltop.outputs.html.document import document
from mltop.outputs.html.header import heading, tile_row
from mltop.outputs.html.markup import Content, Html, clip, tag, whole_text
from mltop.outputs.html.parts import DASH, colour_of, dim, figure, legend, note, section, stacked_bar, swatch
from mltop.outputs.html.roofline import kind_colour, roofline_plot
from mltop.outputs.html.table import CELL_WIDTH, Table
from mltop.views.capture import tables
from mltop.views.capture.figures import ABOUT_NCCL, DEVICE_PARTS, by_host_time, device_shares, exact_share, exact_time
from mltop.views.capture.names import process_name, short_kernel, short_op, spans_hosts
from mltop.views.capture.notes import captured, describe_capture, notes
from mltop.views.capture.roofline import (
    NOTHING_COUNTED,
    describe_counted,
    describe_rate,
    is_lower_bound,
    letters,
    mfu_text,
    rate_basis,
    rate_text,
)
from mltop.views.capture.tables import DeviceRow, OpRow
from mltop.views.figures import pct_of

# Rows before the first fold.
_OPS, _HOST_OPS, _KERNELS, _PROCESSES, _POINTS, _OWN_OPS = 20, 10, 15, 32, 8, 8


def capture_report(capture: Capture) -> str:
    processes, name = captured(capture), _name(capture)
    devices = tables.device_rows(processes)
    content = (
        heading(name, _facts(processes, devices), simulated=False),
        (_tiles(capture, devices), tag("p", describe_capture(capture), id="summary")) if processes else None,
        [tag("div", text, class_=f"callout {'info' if role == 'dim' else role}") for text, role in notes(capture)],
        _processes(capture) if len(capture.processes) > 1 else None,
        _devices(capture, devices) if devices else None,
        _roofline(capture.roofline, rate_basis(capture)) if capture.roofline else None,
        _ops(capture),
        note(NOTHING_COUNTED) if capture.ops and not capture.roofline else None,
        tag("footer", f"mltop {__version__}. Times are the profiler's own. FLOPs and bytes come from the ops' shapes."),
    )
    return document(f"{clip(name, 100)} · mltop", tag("main", content, class_="capture"))


def _name(capture: Capture) -> str:
    if len(capture.processes) == 1:
        (only,) = capture.processes
        return f"Capture of {process_name(only, with_host=False).rpartition('/')[2]}"
    noun = "process" if any(each.pid for each in capture.processes) else "trace"
    return f"Capture of {plural(len(capture.processes), noun)}"


def _facts(processes: list[CapturedProcess], devices: list[DeviceRow]) -> list[Content]:
    started = min((each.time for each in processes if each.time), default=None)
    hosts = sorted({each.host for each in processes if each.host})
    models = Counter(row.device.name for row in devices if row.device.name)
    return [
        f"{started.astimezone():%F %H:%M:%S %Z}" if started else None,
        plural(len(hosts), "host") if len(hosts) > 3 else clip(", ".join(hosts), 200),
        *(f"{count}× {clip(model, 60)}" for model, count in models.most_common(4)),
        processes[0].trace if len(processes) == 1 and processes[0].pid else None,
    ]


def _tiles(capture: Capture, devices: list[DeviceRow]) -> Html:
    window_s = max(each.window_s or 0 for each in captured(capture)) or None
    figures: list[tuple[str, Content, str]] = [("Window", figure(window_s, exact_time), "with the profiler on")]
    if devices:
        total_s = sum(row.device.window_s for row in devices)
        compute, idle = (sum(getattr(row.device, each) for row in devices) for each in ("compute_s", "idle_s"))
        figures.append(("Compute", figure(pct_of(compute, total_s), exact_share), "of device time"))
        figures.append(("Idle", figure(pct_of(idle, total_s), exact_share), "of device time"))
    if roofline := capture.roofline:
        peak = f"of {flop_rate(roofline.peak_flops_per_s)}" if roofline.peak_flops_per_s else "the peak is unknown"
        number, _, unit = rate_text(roofline).partition(" ")
        figures.append(("Achieved", number, unit + rate_basis(capture)))
        counted = f"; {exact_share(roofline.counted_pct)} of time counted" * is_lower_bound(roofline)
        figures.append(("MFU", mfu_text(roofline) or DASH, peak + counted))
    launched = f"and {plural(len(capture.kernels), 'kernel')}" if capture.kernels else "by name"
    return tile_row([*figures, ("Ops", f"{len(capture.ops):,}", launched)])


def _card(*content: Content) -> Html:
    return tag("div", content, class_="card")


def _processes(capture: Capture) -> Html:
    with_host = spans_hosts(capture)

    def own_ops(each: CapturedProcess) -> Html:
        by_device = bool(each.kernels)
        ops = [op for op in each.ops if op.kernels or not by_device][:_OWN_OPS]
        table = _op_table(each, ops, _OWN_OPS, by_device=by_device)
        return tag("details", tag("summary", process_name(each, with_host=with_host)), table, class_="more")

    own = [own_ops(each) for each in captured(capture) if each.ops]
    more = tag("details", tag("summary", "The longest ops of each"), own, class_="more", id="each") if own else None
    table = Table(tables.process_columns(capture.processes, CELL_WIDTH, with_host=with_host), capture.processes)
    return section("processes", "Processes", _card(table.folded(_PROCESSES, "Processes"), more))


def _devices(capture: Capture, rows: list[DeviceRow]) -> Html:
    titles = {phase: title for phase, (title, _) in DEVICE_PARTS.items()}
    columns = tables.device_columns(
        rows, CELL_WIDTH, several=len(capture.processes) > 1, with_host=spans_hosts(capture)
    )
    table = Table(columns, rows, {"": lambda row: stacked_bar(device_shares(row.device), names=titles)})
    split = None
    if shares := [each for row in rows if (each := device_shares(row.device))]:
        mean = {phase: sum(each[phase] for each in shares) / len(shares) for phase in DEVICE_PARTS}
        keys = (swatch(f"{titles[phase]} {exact_share(pct)}", colour_of(phase)) for phase, pct in mean.items())
        split = tag("div", stacked_bar(mean, names=titles), legend(keys), class_="split")
    about = note(f"{ABOUT_NCCL} NCCL's time includes waiting for peers.")
    return section("devices", "Device time", about, _card(split, table.folded(_PROCESSES, "Devices")))


def _roofline(roofline: Roofline, basis: str) -> Html:
    def letter(point: RooflinePoint) -> Html:
        return tag("b", swatch(lettered.get(point, ""), kind_colour(point.kind)))

    def op_and_shapes(point: RooflinePoint) -> Content:
        return short_op(point.op), " ", dim(point.shapes)

    lettered = letters(roofline)
    # The shapes share the op's cell, which wraps on a phone.
    columns = [each for each in tables.point_columns(roofline) if each.title != "SHAPES"]
    table = Table(columns, roofline.points, {"": letter, "OPERATION": op_and_shapes})
    card = _card(roofline_plot(roofline), table.folded(_POINTS, "Points"))
    rate = tag("p", describe_rate(roofline, basis))
    return section("roofline", "Roofline", rate, card, note(describe_counted(roofline)))


def _ops(capture: Capture) -> Iterator[Html]:
    if launching := [op for op in capture.ops if op.kernels]:
        about = note("Each with the kernels that it launched itself. A click on a kernel shows its whole name.")
        table = _op_table(capture, launching, _OPS, by_device=True)
        yield section("device-ops", "Ops by device time", about, _card(table))
    if capture.kernels:
        kernels = Table(tables.kernel_columns(capture, ()), capture.kernels, {"KERNEL": _kernel_name})
        yield section("kernels", "Kernels", _card(kernels.folded(_KERNELS, "Kernels")))
    if on_host := [*by_host_time(capture.ops), *(op for op in capture.ops if not (op.self_s or op.kernels))]:
        table = _op_table(capture, on_host, _HOST_OPS if launching else _OPS, by_device=False)
        yield section("host-ops", "Ops by host time", _card(table))


def _op_table(of: Capture | CapturedProcess, ops: Sequence[TimedOp], first: int, *, by_device: bool) -> Content:
    def name(row: OpRow) -> Content:
        if row.kernel:
            return _kernel_name(row.kernel)
        return whole_text(row.op.name), None if row.op.kind == "op" else (" ", tag("span", row.op.kind, class_="kind"))

    def kernels(row: OpRow) -> Content:
        drawn = [table.row(OpRow(row.op, kernel)) for kernel in row.op.kernels]
        if len(rest := drawn[tables.KERNELS_PER_OP :]) > 1:
            drawn.insert(tables.KERNELS_PER_OP, table.fold_row(plural(len(rest), "more kernel")))
        return drawn

    table = Table(tables.op_columns(of, by_device=by_device), list(map(OpRow, ops)), {"OPERATION": name})
    return table.folded(first, "Ops", kernels if by_device else None)


def _kernel_name(kernel: Kernel) -> Html:
    """Return the kernel's short name, which opens to its whole name."""
    summary = tag("summary", clip(short_kernel(kernel.name), 200))
    return tag("details", summary, tag("pre", whole_text(kernel.name)), class_="kernel")
