"""A thread's recent stacks, in order of time."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from mltop.model.readings import Frame, Span

LONGEST_S = 120
MOST_VISITS = 4000
# Windows that follow one another leave a gap about as long as the wait for the next sample.
_JOIN_INTERVALS = 4


class Place:
    """A stack that hashes by identity. A tuple would hash all its frames again at every look-up."""

    __slots__ = ("__weakref__", "stack")

    def __init__(self, stack: tuple[Frame, ...]) -> None:
        self.stack = stack


class Visit(NamedTuple):
    """A sample showed `place` at `start`, and none showed another before `end`."""

    start: float
    end: float
    place: Place
    rate_hz: float
    after_gap: bool


class Trail:
    def __init__(self) -> None:
        self.visits: deque[Visit] = deque(maxlen=MOST_VISITS)
        self._places: WeakValueDictionary[tuple[Frame, ...], Place] = WeakValueDictionary()

    def add(self, spans: Sequence[Span], rate_hz: float) -> None:
        visits = self.visits
        for span in spans:
            place = self._places.setdefault(span.stack, Place(span.stack))
            joined = bool(visits) and span.start - visits[-1].end < _JOIN_INTERVALS / max(rate_hz, visits[-1].rate_hz)
            if joined and visits[-1].place is place:
                last = visits.pop()
                if span.end - last.start > LONGEST_S:
                    visits.clear()
                visits.append(last._replace(start=max(last.start, span.end - LONGEST_S), end=span.end))
            else:
                visits.append(Visit(span.start, span.end, place, rate_hz, not joined))

    def expire(self, now: float) -> None:
        while self.visits and now - self.visits[0].end > LONGEST_S:
            self.visits.popleft()
