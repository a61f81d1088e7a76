"""Keeps one process's stacks, and decides whether they support an estimate of its step time."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from mltop.analysis.profile.breakdown import Attribute
from mltop.analysis.profile.samples import Thread
from mltop.analysis.profile.step_clock import PAUSE_WEIGHT, patience_s
from mltop.analysis.profile.steps.history import Interval, StackHistory
from mltop.analysis.profile.steps.loop import find_loop
from mltop.analysis.profile.steps.segments import find_segments, median_step_s
from mltop.model.readings import SourceLines, Span

_REFRESH_S = 1.5
_REFRESH_PER_INTERVAL_S = 0.0005  # an estimate costs time for each interval, so this bounds its share of the CPU
_MAX_PASSES_PER_STEP = 2.2  # a GAN has two
_STALE_S = 15
_UNIT_PASSES = 8


class Estimate(NamedTuple):
    step_s: float
    unit: str
    source: str


class StepTracker:
    def __init__(self) -> None:
        self._histories: dict[Thread, StackHistory] = {}
        self._end = self._estimated_at = -math.inf
        self._window_s = 0.0
        self._estimate: Estimate | None = None

    def add(self, spans: Mapping[Thread, Sequence[Span]], rate_hz: float) -> None:
        self._end = max((each[-1].end for each in spans.values() if each), default=self._end)
        for thread, new in spans.items():
            self._histories.setdefault(thread, StackHistory()).add(new, rate_hz)
        for history in self._histories.values():
            history.expire(self._end)
        self._histories = {thread: history for thread, history in self._histories.items() if history.intervals}

    def estimate(
        self, thread: Thread, attribute: Attribute, lines: SourceLines, window_s: float, now: float
    ) -> Estimate | None:
        intervals = self._histories.get(thread, StackHistory()).intervals
        refresh_s = _REFRESH_S + len(intervals) * _REFRESH_PER_INTERVAL_S
        if self._end - self._estimated_at >= refresh_s or window_s != self._window_s:
            self._estimated_at, self._window_s = self._end, window_s
            self._estimate = self._decide(list(intervals), attribute, lines)
        return self._estimate if now - self._end < _STALE_S else None

    def _decide(self, intervals: list[Interval], attribute: Attribute, lines: SourceLines) -> Estimate | None:
        loop = find_loop(intervals, attribute, lines)
        if loop is None or not (segments := find_segments(intervals, loop)):
            return None
        # The shortest time that suffices follows a change of speed soonest.
        starts = (self._end - (self._window_s + 1) * 2**doublings for doublings in range(5))
        found = (median_step_s([each for each in segments if each.start >= start], loop.training) for start in starts)
        if not (step_s := next(filter(None, found), None)):
            return None
        # Only sampled time counts towards an overdue step: in gaps, steps pass unseen.
        changes = [each.start for each in segments if not each.after_gap]
        waits = (each for each in intervals if each.start >= changes[-2])
        if sum(each.seconds * (PAUSE_WEIGHT if each.ref in loop.paused else 1) for each in waits) > patience_s(step_s):
            return None
        # Loader workers deliver in bursts, whose short steps can pass for torn stacks.
        recent = [each for each in intervals if each.end > self._end - self._window_s]
        if len(_after_backward(recent, attribute)) > _MAX_PASSES_PER_STEP * (self._window_s / step_s + 1):
            return None
        return Estimate(step_s, _unit(_after_backward(intervals, attribute)), "sequence")


def _unit(after: Sequence[str]) -> str:
    """Return what a step is. With accumulation, at most every second backward pass leads to an update."""
    updates = after.count("optimizer")
    if len(after) < _UNIT_PASSES or not updates:
        return "unknown"
    if updates >= 0.7 * len(after):
        return "optimizer"
    # Updates that sampling only misses would sometimes be seen twice in a row.
    in_a_row = ("optimizer", "optimizer") in pairwise(after)
    return "microbatch" if not in_a_row and updates**2 >= 2 * len(after) else "unknown"


def _after_backward(intervals: Sequence[Interval], attribute: Attribute) -> list[str]:
    """Return what came after each backward pass that was seen: `optimizer` or `forward`."""
    found = {ref: attribute(ref.stack) for ref in {each.ref for each in intervals}}
    phases = (found[each.ref].phase for each in intervals if "zero_grad" not in found[each.ref].op)
    order = [phase for phase, _ in groupby(each for each in phases if each in ("forward", "backward", "optimizer"))]
    return [second for first, second in pairwise(order) if first == "backward"]
