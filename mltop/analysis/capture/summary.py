"""Summarizes one process's trace, and merges the summaries of several."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace

from mltop.analysis.capture.device_time import split_device_time
from mltop.analysis.capture.op_times import time_kernels, time_ops, total_device_ns, with_work
from mltop.analysis.capture.roofline import find_roofline, make_roofline, with_peak
from mltop.analysis.capture.timeline import Timeline, is_launch
from mltop.model.capture import Capture, CapturedProcess, Kernel, Roofline, RooflinePoint, TimedOp
from mltop.model.spans import Trace, TraceError

_NO_OPS = "No op ran in that time. Try a longer --duration, or see where it is with `mltop why`."
_OTHER_THREADS = " PyTorch records only the main thread and autograd's."
_NO_SHAPES = "The trace has no shapes, so no FLOPs are counted. Profile with record_shapes=True."
_NO_KERNELS = "Kernels were launched, but none was recorded. CUPTI may be missing, or held by another profiler."
_IN_GRAPHS = "The kernels of a CUDA graph have no ops or shapes, so their FLOPs are not counted."

T = TypeVar("T")
Summed = TypeVar("Summed", Kernel, TimedOp, RooflinePoint)


def summarize(trace: Trace, known: CapturedProcess) -> CapturedProcess:
    """Return the `known` process with its trace's figures added, or raise TraceError."""
    try:
        timeline = Timeline(trace.spans)
        device_ns, kernels = total_device_ns(timeline), time_kernels(timeline)
    except OverflowError:
        raise TraceError("is damaged: its events last for centuries.") from None
    ops = time_ops(timeline, device_ns, kernels)
    devices = split_device_time(timeline, trace)
    roofline = find_roofline(timeline, device_ns, ops, devices)
    framework = known.framework or trace.framework
    notes = [known.detail]
    if not ops and not kernels:
        hint = _OTHER_THREADS if framework == "pytorch" else ""
        notes.append(_NO_OPS + hint if known.pid else "It holds no ops.")
    if timeline.lacks_shapes and not roofline:
        notes.append(_NO_SHAPES)
    if not kernels and any(is_launch(op.kind, op.name) for op in ops):
        notes.append(_NO_KERNELS)
    if framework == "pytorch" and any(op.kernels and "GraphLaunch" in op.name for op in ops):
        notes.append(_IN_GRAPHS)
    return replace(
        known,
        host=known.host or trace.host,
        rank=known.rank if trace.rank is None else trace.rank,
        detail=" ".join(filter(None, notes)) or None,
        framework=framework,
        window_s=timeline.profiled_ns / 1e9 or None,
        ops=_by_time(with_work(ops, roofline.points if roofline else ())),
        kernels=_merge_kernels(chain.from_iterable(kernels.values())),
        devices=devices,
        roofline=roofline,
    )


def merge_captures(processes: Iterable[CapturedProcess], peak_tflops: float | None = None) -> Capture:
    """Return the capture of all processes together. `peak_tflops` replaces the built-in peak."""

    def rated(roofline: Roofline | None) -> Roofline | None:
        return with_peak(roofline, peak_tflops * 1e12, "option") if roofline and peak_tflops else roofline

    ordered = sorted(processes, key=lambda each: (each.rank is None, each.rank or 0))
    same_ops = _grouped((op for each in ordered for op in each.ops), lambda op: (op.name, op.kind))
    return Capture(
        ops=_by_time(map(_merge_op, same_ops)),
        kernels=_merge_kernels(kernel for each in ordered for kernel in each.kernels),
        roofline=rated(_merge_rooflines([each for each in ordered if each.window_s])),
        processes=tuple(replace(each, roofline=rated(each.roofline)) for each in ordered),
    )


def _merge_op(same: Sequence[TimedOp]) -> TimedOp:
    op = _add(same, "calls", "self_s", "total_s", "device_s", "total_device_s", "flops", "moved_bytes")
    return replace(op, kernels=_merge_kernels(kernel for each in same for kernel in each.kernels))


def _merge_kernels(kernels: Iterable[Kernel]) -> tuple[Kernel, ...]:
    longest_first = sorted(kernels, key=lambda each: (each.op is None, -each.device_s))
    merged = (_add(same, "calls", "device_s") for same in _grouped(longest_first, lambda each: each.name))
    return tuple(sorted(merged, key=lambda each: (-each.device_s, each.name)))


def _merge_rooflines(processes: Sequence[CapturedProcess]) -> Roofline | None:
    """Return one roofline for all. The time of a rank without counted work counts too: it still had its device."""
    rooflines = [each.roofline for each in processes if each.roofline]
    if len(processes) == 1 or not rooflines:
        return next(iter(rooflines), None)
    on_devices = any(each.roofline and each.devices for each in processes)
    idle = [each for each in processes if not each.roofline and each.rank is not None]
    same_points = _grouped((p for each in rooflines for p in each.points), lambda p: (p.op, p.shapes, p.dtype))
    return make_roofline(
        [_add(same, "calls", "flops", "moved_bytes", "time_s") for same in same_points],
        sum(each.window_s for each in rooflines) + sum(each.window_s or 0 for each in idle),
        sum(each.busy_s for each in rooflines),
        [device for each in processes for device in each.devices] if on_devices else [],
    )


def _by_time(ops: Iterable[TimedOp]) -> tuple[TimedOp, ...]:
    return tuple(sorted(ops, key=lambda op: (-(op.device_s or 0), -(op.self_s or 0), op.name)))


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups.values()


def _add(same: Sequence[Summed], *fields: str) -> Summed:
    known = {field: [value for each in same if (value := getattr(each, field)) is not None] for field in fields}
    return replace(same[0], **{field: round(sum(values), 9) for field, values in known.items() if values})
