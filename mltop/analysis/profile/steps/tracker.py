"""Keeps one process's stacks and counters, and decides which estimate, if any, they support."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mltop.analysis.profile.breakdown import Attribute
from mltop.analysis.profile.samples import Thread
from mltop.analysis.profile.steps import source_lines
from mltop.analysis.profile.steps.history import Interval, StackHistory
from mltop.analysis.profile.steps.loop import MODEL_FRAMES, Loop, Position, find_loop, model_depth
from mltop.analysis.profile.steps.periodogram import find_period
from mltop.analysis.profile.steps.segments import (
    Segment,
    count_steps,
    find_segments,
    is_resolved,
    median_step_s,
    total_s,
)
from mltop.analysis.profile.steps.units import after_backward, find_unit
from mltop.model.readings import Frame, SourceLines, Span

_REFRESH_S, _PERIOD_REFRESH_S = 1.5, 5
_REFRESH_PER_INTERVAL_S = 0.0005  # an estimate costs time for each interval, so this bounds its share of the CPU
_MAX_PASSES_PER_STEP = 2.2
_OVERDUE_STEPS, _OVERDUE_S = 4, 1.5
_PAUSE_WEIGHT = 0.25  # an evaluation or a checkpoint may take a while without being a hang
# Beyond this age, or three times the gap between windows, the process is no longer being sampled.
_STALE_S = 15
# In code that no rule knows, a short look may see only layers, and a long cycle may be an epoch.
_UNKNOWN_CODE_WATCH_S, _UNKNOWN_CODE_STEP_S = 2.5, 10


class Estimate(NamedTuple):
    step_s: float
    unit: str
    source: str


class StepTracker:
    def __init__(self) -> None:
        self._histories: dict[Thread, StackHistory] = {}
        self._end = self._estimated_at = self._period_at = -math.inf
        self._sampling_gap_s = 0.0
        self._window_s = 0.0
        self._estimate: Estimate | None = None
        self._period_s: float | None = None

    def add(self, spans: Mapping[Thread, Sequence[Span]], rate_hz: float) -> None:
        end = max((each[-1].end for each in spans.values() if each), default=self._end)
        self._sampling_gap_s = max(end - self._end, 0.9 * self._sampling_gap_s) if self._histories else 0
        self._end = end
        for thread, new in spans.items():
            self._histories.setdefault(thread, StackHistory()).add(new, rate_hz)
        for history in self._histories.values():
            history.expire(end)
        self._histories = {thread: history for thread, history in self._histories.items() if history.intervals}

    def estimate(
        self, thread: Thread, attribute: Attribute, lines: SourceLines, window_s: float, now: float
    ) -> Estimate | None:
        newest = self._end
        history = self._histories.get(thread) or StackHistory()
        refresh_s = _REFRESH_S + len(history.intervals) * _REFRESH_PER_INTERVAL_S
        if newest - self._estimated_at >= refresh_s or window_s != self._window_s:
            self._estimated_at, self._window_s = newest, window_s
            self._estimate = self._decide(list(history.intervals), attribute, lines)
        return None if self._is_stale(now - newest) else self._estimate

    def _is_stale(self, age_s: float) -> bool:
        return age_s > max(_STALE_S, 3 * self._sampling_gap_s)

    def _decide(self, intervals: list[Interval], attribute: Attribute, lines: SourceLines) -> Estimate | None:
        loop = find_loop(intervals, attribute, lines)
        if loop is None:
            return None
        phases = {ref: attribute(ref.stack) for ref in {interval.ref for interval in intervals}}
        recent = [interval for interval in intervals if interval.end > intervals[-1].end - self._window_s]
        if 2 * total_s([interval for interval in recent if phases[interval.ref].phase == "idle"]) > total_s(recent):
            return None
        half, segments = find_segments(intervals, loop)
        if _is_overdue(intervals, loop, segments):
            self._period_s = None
            if loop.training:
                return None
            step_s = None
        else:
            step_s = self._from_sequence(intervals, loop, half, segments)
        # Loader workers deliver in bursts, whose short steps can pass for torn stacks. A GAN has two passes a step.
        if step_s and len(after_backward(recent, phases)) > _MAX_PASSES_PER_STEP * (total_s(recent) / step_s + 1):
            step_s = None
        if not step_s:
            return None
        return Estimate(step_s, find_unit(intervals, phases, step_s) if loop.training else "unknown", "sequence")

    def _from_sequence(
        self, intervals: list[Interval], loop: Loop, half: frozenset[Position], segments: list[Segment]
    ) -> float | None:
        if not loop.known and total_s(intervals) < _UNKNOWN_CODE_WATCH_S:
            return None
        if step_s := self._median_step_s(loop, segments):
            self._period_at = -math.inf
        else:
            if self._end - self._period_at >= min(_PERIOD_REFRESH_S, total_s(intervals) / 3):
                self._period_at, self._period_s = self._end, find_period(intervals, loop, half, segments)
            step_s = self._period_s
        return step_s if step_s and (loop.known or step_s < _UNKNOWN_CODE_STEP_S) else None

    def _median_step_s(self, loop: Loop, segments: list[Segment]) -> float | None:
        starts = self._lookback_starts(segments[0].start) if segments else ()
        found = (
            median_step_s([segment for segment in segments if segment.start >= since], trusted=loop.training)
            for since in starts
        )
        return next(filter(None, found), None)

    def _lookback_starts(self, start: float) -> Iterator[float]:
        """Yield start times ever further back. The shortest time that suffices follows a change of speed soonest."""
        length_s = max(self._window_s, 1) + 1
        while self._end - length_s > start:
            yield self._end - length_s
            length_s *= 2
        yield start


def wanted_lines(spans: Sequence[Span], own: set[Frame], attribute: Attribute) -> Iterator[Frame]:
    """Yield the source lines to read: those above the user's `own` frames, and above a forward-only model's."""
    for frame in own:
        yield from source_lines.lines_above(frame, source_lines.CONDITION_LINES)
    longest = sorted(spans, key=lambda span: span.start - span.end)[:5]
    if all(attribute(span.stack).phase == "forward" for span in longest):
        for span in longest:
            start = model_depth(span.stack, "forward", attribute) or len(span.stack)
            for frame in span.stack[start : start + MODEL_FRAMES]:
                yield from source_lines.lines_above(frame, source_lines.FUNCTION_LINES)


def _is_overdue(intervals: Sequence[Interval], loop: Loop, segments: Sequence[Segment]) -> bool:
    """Return True if the next step is long overdue. Only sampled time counts: in gaps, steps pass unseen."""
    changes = [segment.start for segment in segments if not segment.after_gap]
    if len(changes) < 2:
        return False
    waited_s = sum(
        (interval.end - max(interval.start, changes[-2])) * (_PAUSE_WEIGHT if interval.ref in loop.paused else 1)
        for interval in intervals
        if interval.end > changes[-2]
    )
    recent = [segment for segment in segments if segment.start < changes[-2]][-40:]
    usual_s = total_s(recent) / max(count_steps(recent), 1)
    # Long waits also come by chance if steps are only seen by chance.
    return waited_s > _OVERDUE_S + usual_s * _OVERDUE_STEPS * (1 if is_resolved(segments) else 1.5)
