"""Splits each device's time into compute, NCCL, copies and idle."""

from collections.abc import Iterable

from mltop.analysis.capture.timeline import NONE, Timeline
from mltop.model.capture import DeviceTime
from mltop.model.spans import Trace

_MAX_LAUNCH_NS = 1_000_000  # an idle device starts a kernel in microseconds


def split_device_time(timeline: Timeline, trace: Trace) -> tuple[DeviceTime, ...]:
    windows = known_windows(timeline)
    return tuple(_split(timeline, trace, each, *windows[each]) for each in sorted(windows))


def known_windows(timeline: Timeline) -> dict[int, tuple[int, int]]:
    """Return the start and end of each device's known work. Outside, it may run kernels that the profiler misses."""
    calls, runs = timeline.calls, timeline.runs
    first_queued = min([timeline.end_ns, *(calls.start[call] for call in timeline.queued)])
    has_launches = any(launch != NONE for launch in runs.launch)
    windows = {}
    for device, ordered in timeline.runs_by_device.items():
        start = _known_from(timeline, ordered) if has_launches else timeline.start_ns
        windows[device] = start, max(start, first_queued, max(runs.start[run] + runs.length[run] for run in ordered))
    return windows


def _known_from(timeline: Timeline, ordered: Iterable[int]) -> int:
    """Return the trace's start, or the first kernel's if that waited for a kernel from before the trace."""
    calls, runs, ready = timeline.calls, timeline.runs, timeline.start_ns
    for run in ordered:
        if timeline.names[runs.name[run]].kind == "compute":
            if (launch := runs.launch[run]) != NONE:
                ready = max(ready, calls.start[launch] + calls.length[launch])
            return runs.start[run] if runs.start[run] - ready > _MAX_LAUNCH_NS else timeline.start_ns
        ready = max(ready, runs.start[run] + runs.length[run])
    return timeline.start_ns


def _split(timeline: Timeline, trace: Trace, index: int, start_ns: int, end_ns: int) -> DeviceTime:
    runs, window = timeline.runs, end_ns - start_ns

    def covered_by(*kinds: str) -> int:
        chosen = (run for run in timeline.runs_by_device[index] if timeline.names[runs.name[run]].kind in kinds)
        return _union_ns(((runs.start[run], runs.start[run] + runs.length[run]) for run in chosen), start_ns)

    compute, nccl, either = covered_by("compute"), covered_by("nccl"), covered_by("compute", "nccl")
    busy, both = covered_by("compute", "nccl", "copy"), compute + nccl - either
    return DeviceTime(
        index=index,
        name=trace.device_names.get(index),
        units=trace.device_units.get(index) or None,
        window_s=window / 1e9,
        compute_s=compute / 1e9,
        nccl_s=(either - compute) / 1e9,
        copy_s=(busy - either) / 1e9,
        idle_s=(window - busy) / 1e9,
        overlapped_nccl_s=both / 1e9,
        overlap_pct=round(100 * both / nccl, 1) if nccl else None,
    )


def _union_ns(intervals: Iterable[tuple[int, int]], start_ns: int) -> int:
    """Return the length of the intervals' union from `start_ns` on. They must be sorted by start."""
    total, reached = 0, start_ns
    for start, end in intervals:
        if end > reached:
            total, reached = total + end - max(start, reached), end
    return total
