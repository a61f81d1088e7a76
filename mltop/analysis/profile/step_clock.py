"""Times steps from the reads of a job's step counter. The manual is docs/reference/steps.md."""

import bisect
import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from mltop.model.readings import Span, StepCount

_MAX_INTERVALS, _MAX_PAUSES = 4000, 2000
_JUMP = 20  # a rise this many times the recent ones is a resumed run, not work
_BLIND_S, _BLIND_GAPS = 2.5, 4  # a time without reads that is longer than both is not timed
_LEAST_S, _LEAST_READS = 0.9, 10  # the first and the last change are each known only to within a read
_LEAST_CYCLES = 2.5  # a mean covers this many of its longest wait
_LONG_WAIT_S, _ALIKE = 1, 3
_OVERDUE_STEPS, _OVERDUE_S = 4, 1.5
PAUSE_WEIGHT = 0.25  # an evaluation or a checkpoint may take a while without being a hang
_STACKS_LAG_S = 6
_STRETCH_S, _STRETCHES = 5, 360  # the long run is half an hour, or this many long steps


def patience_s(step_s: float) -> float:
    """Return how long the next step may take before the step time is out of date."""
    return _OVERDUE_S + _OVERDUE_STEPS * step_s


class Interval(NamedTuple):
    """The time from one change of the counter to the next, without that in which the job was aside."""

    end: float
    seconds: float
    steps: int
    gap_s: float  # between the two reads that showed its end


class Pauses:
    """The times at which stacks showed an evaluation, a checkpoint or compiling."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float, float]] = []  # start, end, and the paused time before
        self._sampled_until = -math.inf

    def add(self, spans: Iterable[Span], sampled_until: float) -> None:
        for start, end, _ in spans:
            if self._spans and start <= self._spans[-1][1]:
                self._spans[-1] = self._spans[-1][0], end, self._spans[-1][2]
            else:
                self._spans.append((start, end, self._total_s(start)))
        del self._spans[:-_MAX_PAUSES]
        self._sampled_until = sampled_until

    def within_s(self, start: float, end: float) -> float:
        return self._total_s(end) - self._total_s(start)

    def waited_s(self, start: float, end: float) -> float:
        """Return the time from `start` to `end`, in which pauses count for little."""
        return end - start - (1 - PAUSE_WEIGHT) * self.within_s(start, end)

    def known_until(self, now: float) -> float:
        """Return the time up to which pauses are known, in a job that makes them. Stacks arrive later than counts."""
        return self._sampled_until if self._spans and now - self._sampled_until < _STACKS_LAG_S else math.inf

    def sampled_until(self, now: float) -> float:
        """Return the time up to which stacks have arrived, or will not any more."""
        return max(self._sampled_until, now - _STACKS_LAG_S)

    def _total_s(self, time: float) -> float:
        if not self._spans:
            return 0
        start, end, before_s = self._spans[max(bisect.bisect(self._spans, (time,)) - 1, 0)]
        return before_s + max(min(time, end) - start, 0)


class StepClock:
    """Follows one counter."""

    def __init__(self, pauses: Pauses, first: StepCount) -> None:
        self._pauses = pauses
        self.last = first
        self._since = first.read_at  # the first read of the current value
        self._changed_at: float | None = None  # None where the step under way cannot be timed
        self._gap_s, self._blind = math.inf, False
        self._stopped = False  # in the step under way
        self._aside_s = 0.0  # likewise
        self._doubted: StepCount | None = None
        self._taken_until = -math.inf
        self._rises: deque[tuple[float, int]] = deque(maxlen=10)  # the seconds between two reads, and their steps
        self._erratic = 0.0  # the recent share of changes that went back
        self._intervals: deque[Interval] = deque(maxlen=_MAX_INTERVALS)
        self._stretches: deque[tuple[float, int]] = deque(maxlen=_STRETCHES)  # seconds and steps

    @property
    def unchanged_s(self) -> float:
        return self.last.read_at - self._since

    def add(self, count: StepCount) -> None:
        """Add a read. One that goes back or jumps may be torn, so it counts only once the next bears it out."""
        if count.read_at <= (self._doubted or self.last).read_at:
            return
        doubted, self._doubted = self._doubted, None
        if doubted and doubted.step < self.last.step and not self.unchanged_s:
            self._erratic += 0.05
        if doubted and (count.step < self.last.step or self.last.step < doubted.step <= count.step):
            self._changed_at = None
            self._accept(doubted)
        if count.step < self.last.step or self._is_jump(count):
            self._doubted = count
        else:
            self._accept(count)

    def note_stopped(self) -> None:
        """Leave the step under way untimed. Whatever its stack shows, a stopped process is not in a pause."""
        self._changed_at, self._stopped = None, True

    def restart(self, count: StepCount) -> None:
        """Go on from `count`, after a time in which the job may have been frozen."""
        self.last, self._since, self._changed_at, self._doubted = count, count.read_at, None, None
        self._aside_s = 0

    def step_s(self, window_s: float, now: float) -> float | None:
        """Return the mean step over the latest `window_s` of steps, or None if they are too few or have ceased."""
        intervals = self._without_pauses(self._recent(window_s))
        if not intervals or self._erratic > 0.2:
            return None
        seconds, steps = sum(each.seconds for each in intervals), sum(each.steps for each in intervals)
        step_s, gap_s = seconds / steps, max(intervals[0].gap_s, intervals[-1].gap_s)
        if seconds < max(_LEAST_S, _LEAST_READS * min(gap_s, step_s)):
            return None
        longest_s = max(each.seconds for each in intervals)
        waited_s = now - self._since
        if not self._stopped:
            waited_s = min(self._pauses.waited_s(self._since, now), waited_s - (1 - PAUSE_WEIGHT) * self._aside_s)
        return step_s if waited_s <= patience_s(max(step_s, longest_s / 2)) else None

    def take_timed(self, step_s: float | None) -> list[Interval]:
        """Return the intervals that are new since the last call, without those that a pause made longer."""
        if not self._intervals:
            return []
        since, until = self._taken_until, self._pauses.sampled_until(self.last.read_at)
        self._taken_until = max(since, min(until, self._intervals[-1].end))
        new = takewhile(lambda each: each.end > since, reversed(self._intervals))
        return [
            each
            for each in new
            if each.end <= self._taken_until and self._erratic <= 0.2
            if not self._has_pause(each) or _keeps_pace(each, step_s or 0)
        ]

    def long_run_step_s(self) -> float | None:
        """Return the time per step with pauses, but without a single one that would dominate, as compiling does."""
        stretches = sorted(self._stretches)
        if len(stretches) > 1:
            (second_s, _), (longest_s, _) = stretches[-2:]
            if longest_s > max(_ALIKE * second_s, _ALIKE * _STRETCH_S, sum(each[0] for each in stretches) / 4):
                stretches.pop()
        seconds, steps = sum(each[0] for each in stretches), sum(each[1] for each in stretches)
        return seconds / steps if seconds >= _LEAST_S and self._erratic <= 0.2 else None

    def _is_jump(self, count: StepCount) -> bool:
        gap_s, rise = count.read_at - self.last.read_at, count.step - self.last.step
        return rise > _JUMP and all(rise > _JUMP * steps * max(gap_s / seconds, 1) for seconds, steps in self._rises)

    def _accept(self, count: StepCount) -> None:
        gap_s, steps = count.read_at - self.last.read_at, count.step - self.last.step
        blind = gap_s > max(_BLIND_S, _BLIND_GAPS * self._gap_s)
        aside_share = (self.last.aside + count.aside) / 2  # of the gap
        aside_s = self._aside_s = self._aside_s + aside_share * gap_s
        self.last, self._gap_s = count, gap_s
        if steps:
            self._aside_s = aside_share * gap_s / abs(steps) / 2  # what lies after `end`
            self._since, self._stopped = count.read_at, False
            self._erratic *= 0.95
        if steps <= 0:
            return
        self._rises.append((gap_s, steps))
        end = count.read_at - gap_s / steps / 2  # of the last of these steps, to within half a step or half the gap
        if self._changed_at is not None:
            seconds = end - self._changed_at
            if not (blind or self._blind):
                self._intervals.append(Interval(end, max(seconds - aside_s + self._aside_s, 0), steps, gap_s))
            is_open = self._stretches and self._stretches[-1][0] < _STRETCH_S
            before_s, before = self._stretches.pop() if is_open else (0, 0)
            self._stretches.append((before_s + seconds, before + steps))
        self._changed_at, self._blind = end, blind

    def _recent(self, window_s: float) -> list[tuple[Interval, bool]]:
        """Return the intervals that fill the window, newest first, each with whether a pause lies in it."""
        recent, total_s, wanted_s = [], 0.0, window_s
        until = self._pauses.known_until(self.last.read_at)
        for each in reversed(self._intervals):
            if total_s >= wanted_s:
                break
            if each.end > until > self._intervals[0].end + window_s or self._is_one_off(each, window_s):
                continue
            paused = self._has_pause(each)
            recent.append((each, paused))
            total_s += min(each.seconds, wanted_s / 10) if paused else each.seconds
            if not paused:  # long waits, and reads that are far apart, lengthen the window
                wanted_s = max(wanted_s, _LEAST_CYCLES * each.seconds, _LEAST_READS * each.gap_s)
        return recent

    def _has_pause(self, interval: Interval) -> bool:
        return self._pauses.within_s(interval.end - interval.seconds, interval.end) > 0.1 * interval.seconds

    def _is_one_off(self, wait: Interval, window_s: float) -> bool:
        """Return True for a long wait with none like it nearby. A loader's bursts recur, and are part of the pace."""
        if wait.seconds < _LONG_WAIT_S or len(self._intervals) == 1:
            return False
        reach_s = window_s + _ALIKE * wait.seconds
        return not any(
            each is not wait and each.seconds * _ALIKE > wait.seconds and abs(each.end - wait.end) < reach_s
            for each in reversed(self._intervals)
        )

    @staticmethod
    def _without_pauses(recent: Sequence[tuple[Interval, bool]]) -> list[Interval]:
        """Return the intervals that no pause made longer. A pause that comes in every step is part of the step."""
        plain = [each for each, paused in recent if not paused]
        steps = sum(each.steps for each in plain)
        if 4 * steps <= sum(each.steps for each, _ in recent):
            return [each for each, _ in recent] if len(recent) >= _ALIKE else plain
        step_s = sum(each.seconds for each in plain) / steps
        return [each for each, paused in recent if not paused or _keeps_pace(each, step_s)]


def _keeps_pace(interval: Interval, step_s: float) -> bool:
    return interval.seconds < 1.1 * interval.steps * step_s + interval.gap_s
