"""A capture as lines for a terminal."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

from mltop.model.capture import Capture, CapturedProcess, Roofline, TimedOp
from mltop.model.units import plural, said_of
from mltop.outputs.text.roofline import draw_plot
from mltop.views.capture import tables
from mltop.views.capture.figures import ABOUT_NCCL, DEVICE_PARTS, by_host_time, device_shares, exact_time
from mltop.views.capture.names import process_name, spans_hosts
from mltop.views.capture.roofline import NOTHING_COUNTED, describe_counted, describe_rate, rate_basis, summarize_rate
from mltop.views.lines import Line, fit, hanging, paragraphs, wrap

Row = TypeVar("Row")

_OPS, _DEVICE_OPS, _HOST_OPS, _KERNELS, _PROCESSES = 20, 12, 6, 8, 16
_NAMED = 4  # of the processes with the same note
_FRAMEWORKS = {"pytorch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}


def draw_capture(capture: Capture, width: int, *, remote: bool = False) -> list[Line]:
    head = wrap(describe_capture(capture), width, "bold") if captured(capture) else []
    roofline, basis = capture.roofline, rate_basis(capture)
    head += wrap(summarize_rate(roofline, basis), width, "bold") if roofline else []
    head += [line for text, role in notes(capture, remote=remote) for line in hanging(text, width, role)]
    sections = [
        head,
        _processes(capture, width),
        _devices(capture, width),
        _ops(capture, [op for op in capture.ops if op.kernels], _DEVICE_OPS, width, by_device=True),
        _kernels(capture, width),
        _ops(capture, by_host_time(capture.ops), _HOST_OPS if capture.kernels else _OPS, width, by_device=False),
        _roofline(roofline, basis, width) if roofline else [],
        wrap(NOTHING_COUNTED, width, "dim") if capture.ops and not roofline else [],
    ]
    return [_trimmed(fit(line, width)) for line in paragraphs(sections)]


def captured(capture: Capture) -> list[CapturedProcess]:
    return [each for each in capture.processes if each.state == "ok"]


def describe_capture(capture: Capture) -> str:
    """Of one with a process that was captured."""
    first, *others = processes = captured(capture)
    frameworks = " and ".join(sorted({_FRAMEWORKS.get(each.framework or "", "XLA") for each in processes}))
    window_s = max(each.window_s or 0 for each in processes)
    recorded = f"{exact_time(window_s) if window_s else 'nothing'} from the profiler of {frameworks}"
    if others:
        return f"{plural(len(processes), 'process' if first.pid else 'trace')}: {recorded}. Their times add up."
    paused = f" Starting, stopping and writing took {exact_time(first.paused_s)}." if first.paused_s else ""
    return f"{process_name(first, with_host=spans_hosts(capture))}: {recorded}.{paused}"


def notes(capture: Capture, *, remote: bool = False) -> list[tuple[str, str]]:
    """Texts and their roles. Processes with the same one share it. A `remote` one's remedy needs its host."""
    same: dict[tuple[str, str], list[CapturedProcess]] = {}
    for each in capture.processes:
        if each.detail:
            same.setdefault((each.detail, "dim" if each.state == "ok" else "warning"), []).append(each)
    with_host, found = remote or spans_hosts(capture), []
    for (detail, role), processes in same.items():
        names = ", ".join(process_name(each, with_host=with_host) for each in processes[:_NAMED])
        names += f" and {len(processes) - _NAMED:,} more" if processes[_NAMED:] else ""
        named = f"{names}: {said_of(processes, detail)}"
        found.append((detail if role == "dim" and not capture.processes[1:] else named, role))
    return found


def _processes(capture: Capture, width: int) -> list[Line]:
    if len(processes := captured(capture)) < 2:
        return []
    shown = _oddest(processes, lambda each: [sum(op.device_s or op.self_s or 0 for op in each.ops[:1])])
    table = tables.process_table(shown, width, with_host=spans_hosts(capture))
    return _section("Processes", table, len(processes) - len(shown), "more typical process", width)


def _devices(capture: Capture, width: int) -> list[Line]:
    processes = captured(capture)
    if not (rows := [tables.DeviceRow(each, device) for each in processes for device in each.devices]):
        return []
    shown = _oddest(rows, lambda row: [device_shares(row.device).get(phase, 0) for phase in DEVICE_PARTS])
    table = tables.device_table(shown, width, several=len(processes) > 1, with_host=spans_hosts(capture))
    table += wrap(ABOUT_NCCL, width, "dim") if any(row.device.overlap_pct is not None for row in shown) else []
    return _section("Device time", table, len(rows) - len(shown), "more typical device", width)


def _oddest(rows: Sequence[Row], figures: Callable[[Row], list[float]]) -> list[Row]:
    """Those furthest from the medians, in their own order."""
    values = list(map(figures, rows))
    medians = list(map(statistics.median, zip(*values, strict=True)))
    furthest = sorted(range(len(rows)), key=lambda position: -math.dist(values[position], medians))
    return [rows[position] for position in sorted(furthest[:_PROCESSES])]


def _ops(capture: Capture, ops: Sequence[TimedOp], most: int, width: int, *, by_device: bool) -> list[Line]:
    table = tables.op_table(capture, ops[:most], width, by_device=by_device)
    return _section(f"Ops by {'device' if by_device else 'host'} time", table, len(ops) - most, "more op", width)


def _kernels(capture: Capture, width: int) -> list[Line]:
    table = tables.kernel_table(capture, capture.kernels[:_KERNELS], width)
    return _section("Kernels", table, len(capture.kernels) - _KERNELS, "more kernel", width)


def _roofline(roofline: Roofline, basis: str, width: int) -> list[Line]:
    plot = draw_plot(roofline, width)
    return [
        [("Roofline", "title")],
        *wrap(describe_rate(roofline, basis), width),
        *([[], *plot] if plot else []),
        [],
        *tables.point_table(roofline, width),
        *wrap(describe_counted(roofline), width, "dim"),
    ]


def _section(title: str, table: list[Line], left_out: int, noun: str, width: int) -> list[Line]:
    rest = wrap(f"and {plural(left_out, noun)}, which --json and --html list", width, "dim") if left_out > 0 else []
    return [[(title, "title")], *table, *rest] if table else []


def _trimmed(line: Line) -> Line:
    while line and not line[-1][0].strip():
        line = line[:-1]
    return [*line[:-1], *((text.rstrip(), role) for text, role in line[-1:])]
