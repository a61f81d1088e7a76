"""A thread's recent stacks, in order of time."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from mltop.model.readings import Frame, Span

HISTORY_S = 120
MAX_INTERVALS = 4000
# Windows that follow one another leave a gap about as long as the wait for the next sample.
_JOIN_SAMPLES = 4


class StackRef:
    """A stack that hashes by identity. A tuple would hash all its frames again at every look-up."""

    __slots__ = ("__weakref__", "stack")

    def __init__(self, stack: tuple[Frame, ...]) -> None:
        self.stack = stack


class Interval(NamedTuple):
    """The time from a sample that showed the stack `ref` to the next sample that showed another."""

    start: float
    end: float
    ref: StackRef
    rate_hz: float
    after_gap: bool

    @property
    def seconds(self) -> float:
        return self.end - self.start


class StackHistory:
    def __init__(self) -> None:
        self.intervals: deque[Interval] = deque(maxlen=MAX_INTERVALS)
        self._refs: WeakValueDictionary[tuple[Frame, ...], StackRef] = WeakValueDictionary()

    def add(self, spans: Sequence[Span], rate_hz: float) -> None:
        intervals = self.intervals
        for span in spans:
            ref = self._refs.setdefault(span.stack, StackRef(span.stack))
            last = intervals[-1] if intervals else None
            joined = last and span.start - last.end < _JOIN_SAMPLES / max(rate_hz, last.rate_hz)
            if last and joined and last.ref is ref:
                intervals.pop()
                if span.end - last.start > HISTORY_S:
                    intervals.clear()
                intervals.append(last._replace(start=max(last.start, span.end - HISTORY_S), end=span.end))
            else:
                intervals.append(Interval(span.start, span.end, ref, rate_hz, not joined))

    def expire(self, now: float) -> None:
        while self.intervals and now - self.intervals[0].end > HISTORY_S:
            self.intervals.popleft()
