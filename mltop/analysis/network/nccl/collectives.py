"""Sums the calls that NCCL Inspector records, and finds a rank's share of time in collectives."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.nccl import Call, Collective, InspectorReading
from mltop.model.process import Process

WINDOW_S = 30.0
_MAX_COLLECTIVES = 20
_SHORTEST_SPAN_S = 1.0
_COMPILED_PCT = 5

_LOWER_BOUND = "A lower bound: Inspector skips small and unfinished calls, and can drop records."
_MEANS = "Means from Inspector's last Prometheus file, which covers 30 s or more and rounds sizes down."


class Share(NamedTuple):
    pct: float | None = None
    source: str | None = None
    detail: str | None = None


UNKNOWN = Share()


class InspectorSummary(NamedTuple):
    collectives: tuple[Collective, ...] | None
    detail: str
    share: Share = UNKNOWN


class _Sums(NamedTuple):
    calls: int = 0
    time_s: float = 0
    bus_bytes: float = 0


class _Batch(NamedTuple):
    """Calls that were read together, with none missing between them."""

    start: float
    end: float
    busy_s: float
    sums: dict[Collective, _Sums]


class CallWindow:
    """Inspector's recent calls. The window ends at the latest, so a job that hangs still shows what it did last."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []
        self._interval_s = 0.0
        self._gap = False
        self._collectives: tuple[Collective, ...] = ()
        self._without_calls: InspectorSummary | None = None

    def add(self, reading: InspectorReading) -> None:
        self._gap |= reading.after_gap
        self._without_calls = None
        if reading.detail:
            self._without_calls = InspectorSummary(None, reading.detail)
        elif reading.means is not None:
            share = Share(detail="Inspector's Prometheus files hold no call counts. Unset NCCL_INSPECTOR_PROM_DUMP.")
            slowest = sorted(reading.means, key=lambda each: -(each.time_s or 0))[:_MAX_COLLECTIVES]
            self._without_calls = InspectorSummary(tuple(slowest), _MEANS, share) if slowest else None
        elif reading.calls:
            self._interval_s = reading.dump_interval_s
            self._add_calls(reading.calls)

    def summarize(self, time: float) -> InspectorSummary:
        """Return the collectives and their share of time, as of the Unix `time`."""
        if self._without_calls or not self._batches:
            nothing = "Inspector's file holds no call so far. It skips messages under 8 KiB by default."
            return self._without_calls or InspectorSummary(None, nothing, Share(detail=nothing))
        span_s = sum(each.end - each.start for each in self._batches)
        quiet_s = time - self._batches[-1].end - self._interval_s
        covered = f"From {span_s:.3g} s of Inspector's records."
        if quiet_s > WINDOW_S:
            quiet = f"No collective has finished for {quiet_s:.0f} s."
            return InspectorSummary(self._collectives, f"{covered} {quiet}", Share(detail=quiet))
        if span_s < _SHORTEST_SPAN_S:
            return InspectorSummary(
                self._collectives, covered, Share(detail="Inspector's records cover too little time.")
            )
        # A pause shows only once it is clearly longer than the delay in reading.
        span_s += max(quiet_s - WINDOW_S / 6, 0)
        pct = min(100 * sum(each.busy_s for each in self._batches) / span_s, 100)
        return InspectorSummary(self._collectives, covered, Share(round(pct, 1), "inspector", _LOWER_BOUND))

    def _add_calls(self, calls: Sequence[Call]) -> None:
        end = calls[-1].written_at
        opening = end - WINDOW_S
        self._batches = [each for each in self._batches if opening < each.end <= end]
        kept = [call for call in calls if opening < call.written_at <= end]
        if self._batches and not self._gap:
            start = self._batches[-1].end
        else:
            start = min((call.written_at - call.time_s for call in kept), default=end) - self._interval_s
        sums = _add_up((call.kind, _Sums(1, call.time_s, call.bus_bytes_per_s * call.time_s)) for call in kept)
        self._gap = False
        self._batches.append(_Batch(start, end, busy_s(kept, start), dict(_longest(sums, 10 * _MAX_COLLECTIVES))))
        overall = _add_up(item for each in self._batches for item in each.sums.items())
        self._collectives = tuple(_with_means(*item) for item in _longest(overall, _MAX_COLLECTIVES))


def busy_s(calls: Sequence[Call], start: float) -> float:
    """Return a lower bound on the time in calls after `start`. Records say when they were written, not when they ran.

    With frequent dumps the two are close, and overlap shows. With rare ones, only the busiest lane is certain.
    """
    lanes: defaultdict[tuple[object, ...], float] = defaultdict(float)
    covered_s, reached = 0.0, start
    for call in sorted(calls, key=lambda call: call.written_at - call.time_s):
        lanes[call.lane] += call.time_s
        covered_s += max(call.written_at - max(call.written_at - call.time_s, reached), 0)
        reached = max(reached, call.written_at)
    return min(max([covered_s, *lanes.values()]), reached - start)


def collective_share(process: Process, inspected: Share = UNKNOWN, *, on_gpu: bool = False) -> Share:
    """Return a rank's share of time in collectives, or why it is unknown. `on_gpu` is from its memory maps."""
    if inspected.pct is not None:
        return inspected
    if process.rank is None:
        return UNKNOWN
    if process.on_gpu or on_gpu or inspected.detail:
        reason = "On a GPU, collectives return at once, so stacks miss their time. It needs NCCL's Inspector plugin."
        return Share(detail=inspected.detail or reason)
    if not (profile := process.profile):
        return Share(detail="It needs stack samples, and there are none.")
    # A rank that does nothing but wait for gradients shows no frame of DDP.
    unseen = profile.phases.get("backward") and not profile.phases.get("communication")
    if unseen or any(frame.file.endswith("torch/nn/parallel/distributed.py") for frame in profile.frames):
        return Share(detail="DDP's wait for gradients counts as backward in Python stacks. --native tells them apart.")
    if profile.phases.get("compute", 0) >= _COMPILED_PCT:
        return Share(detail="Collectives inside a compiled step count as compute in Python stacks.")
    detail = "Host time in calls that Python makes. A wait inside backward, as DDP's for gradients, counts as backward."
    return Share(profile.phases.get("communication"), "samples", detail)


def _add_up(items: Iterable[tuple[Collective, _Sums]]) -> dict[Collective, _Sums]:
    sums: defaultdict[Collective, _Sums] = defaultdict(_Sums)
    for kind, more in items:
        calls, time_s, bus_bytes = sums[kind]
        sums[kind] = _Sums(calls + more.calls, time_s + more.time_s, bus_bytes + more.bus_bytes)
    return sums


def _longest(sums: dict[Collective, _Sums], limit: int) -> list[tuple[Collective, _Sums]]:
    return sorted(sums.items(), key=lambda item: -item[1].time_s)[:limit]


def _with_means(kind: Collective, sums: _Sums) -> Collective:
    return replace(
        kind,
        calls=sums.calls,
        time_s=round(sums.time_s / sums.calls, 9) or None,
        bus_bytes_per_s=round(sums.bus_bytes / sums.time_s, 1) if sums.time_s else None,
    )
