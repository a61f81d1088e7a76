"""Snapshots as a trace in Chrome's format, which Perfetto opens."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from mltop.model.snapshot import Snapshot

Event = dict[str, Any]

_HOST_PID = 0
_GPU_COUNTERS = ("util_pct", "sm_active_pct", "tensor_active_pct", "dram_active_pct", "memory_used_bytes", "power_w")
_HOST_COUNTERS = (
    "cpu_pct",
    "network_rx_bytes_per_s",
    "network_tx_bytes_per_s",
    "rdma_rx_bytes_per_s",
    "rdma_tx_bytes_per_s",
)
# Snapshots carry wall time, so the same instant can differ by this much between two of them.
_JOIN_US = 2000


def build_trace(snapshots: Iterable[Snapshot]) -> dict[str, Any]:
    """A track for each process, with phases, ops and frames nested in that order, and counters for the host."""
    events: list[Event] = []
    tracks: dict[tuple[int, str], _Track] = {}
    names: dict[int, str] = {}
    for snapshot in snapshots:
        now_us = round(snapshot.time.timestamp() * 1e6)
        names[_HOST_PID] = snapshot.host.name + (" (simulated)" if snapshot.simulated else "")
        events += _counters(snapshot, now_us)
        for process in snapshot.processes:
            if (profile := process.profile) is None:
                continue
            for span in profile.timeline or ():
                names[process.pid] = (process.name or "") if process.rank is None else f"rank {process.rank}"
                if (process.pid, span.thread) not in tracks:
                    tracks[process.pid, span.thread] = _Track(events, process.pid, len(tracks) + 1, span.thread)
                frames = (profile.frames[index] for index in span.frames)
                levels = [("phase", span.phase), ("op", span.op)]
                levels += [("frame", f"{frame.name} ({frame.file}:{frame.line})") for frame in frames]
                start_us = now_us + round(span.start_s * 1e6)
                tracks[process.pid, span.thread].add(levels, start_us, start_us + round(span.duration_s * 1e6))
    events += [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in names.items()]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


class _Track:
    """Joins neighbouring spans into one event, level by level, for as long as they agree."""

    def __init__(self, events: list[Event], pid: int, tid: int, name: str) -> None:
        self._events = events
        self._place = {"pid": pid, "tid": tid}
        self._open: list[tuple[Hashable, Event]] = []
        self._end_us = 0
        events.append({"ph": "M", "name": "thread_name", **self._place, "args": {"name": f"{name} (sampled)"}})

    def add(self, levels: list[tuple[str, str]], start_us: int, end_us: int) -> None:
        if start_us - self._end_us > _JOIN_US:
            self._open = []
        else:
            start_us = self._end_us
        self._end_us = max(end_us, start_us)
        for depth, level in enumerate(levels):
            if depth >= len(self._open) or self._open[depth][0] != level:
                event: Event = {
                    "ph": "X",
                    "cat": f"{level[0]},sampled",
                    "name": level[1],
                    "ts": start_us,
                    **self._place,
                }
                self._open[depth:] = [(level, event)]
                self._events.append(event)
            event = self._open[depth][1]
            event["dur"] = self._end_us - event["ts"]
        del self._open[len(levels) :]


def _counters(snapshot: Snapshot, now_us: int) -> Iterator[Event]:
    figures = [(name, getattr(snapshot.host, name)) for name in _HOST_COUNTERS]
    answering = (gpu for gpu in snapshot.gpus if gpu.state == "ok")
    figures += [(f"GPU {gpu.index} {name}", getattr(gpu, name)) for gpu in answering for name in _GPU_COUNTERS]
    for name, value in figures:
        if value is not None:
            yield {"ph": "C", "name": name, "pid": _HOST_PID, "ts": now_us, "args": {"value": value}}
