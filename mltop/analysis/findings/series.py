"""A figure's recent values."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile
from statistics import median
from typing import Generic, TypeVar

T = TypeVar("T")


class Series(Generic[T]):
    """Moments, each of which stands for the time since the one before."""

    def __init__(self, kept_s: float) -> None:
        self._kept_s = kept_s
        self._moments: deque[tuple[float, T]] = deque()

    @property
    def span_s(self) -> float:
        return self._moments[-1][0] - self._moments[0][0] if self._moments else 0

    def add(self, time: float, moment: T) -> None:
        self._moments.append((time, moment))
        while len(self._moments) > 2 and self._moments[1][0] <= time - self._kept_s:
            self._moments.popleft()

    def last(self, seconds: float) -> Iterator[T]:
        """Newest first, and at least that one."""
        start = self._moments[-1][0] - max(seconds, 1e-6) if self._moments else 0
        return (moment for _, moment in takewhile(lambda each: each[0] > start, reversed(self._moments)))

    def known(self, figure: Callable[[T], float | None], seconds: float) -> list[float]:
        return [value for moment in self.last(seconds) if (value := figure(moment)) is not None]

    def mean(self, figure: Callable[[T], float | None], seconds: float) -> float | None:
        values = self.known(figure, seconds)
        return sum(values) / len(values) if values else None

    def median(self, figure: Callable[[T], float | None], seconds: float) -> float | None:
        values = self.known(figure, seconds)
        return median(values) if values else None

    def held_for_s(self, test: Callable[[T], bool]) -> float:
        times = [time for time, _ in takewhile(lambda each: test(each[1]), reversed(self._moments))]
        return times[0] - times[-1] if times else 0
