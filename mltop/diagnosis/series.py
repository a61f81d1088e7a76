"""A figure's recent values."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import takewhile
from statistics import median
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Series(Generic[T]):
    """Moments, each of which stands for the time since the one before."""

    def __init__(self, kept_s: float) -> None:
        self._kept_s = kept_s
        self._times: list[float] = []
        self._moments: list[T] = []
        self._derived: dict[Callable[..., Any], Any] = {}

    @property
    def span_s(self) -> float:
        return self._times[-1] - self._times[0] if self._times else 0

    def add(self, time: float, moment: T) -> None:
        times, moments = self._times, self._moments
        times.append(time)
        moments.append(moments[-1] if moments and moments[-1] == moment else moment)  # to hold it only once
        while len(times) > 2 and times[1] <= time - self._kept_s:
            del times[0], moments[0]
        self._derived.clear()

    def derive(self, work: Callable[["Series[T]"], R]) -> R:
        """Worked out only once until the next moment."""
        if work not in self._derived:
            self._derived[work] = work(self)
        return self._derived[work]  # type: ignore[no-any-return]

    def last(self, seconds: float) -> list[T]:
        """Newest first, and at least that one."""
        start = self._times[-1] - max(seconds, 1e-6) if self._times else 0
        return self._moments[bisect_right(self._times, start) :][::-1]

    def known(self, figure: Callable[[T], float | None], seconds: float) -> list[float]:
        return [value for value in map(figure, self.last(seconds)) if value is not None]

    def mean(self, figure: Callable[[T], float | None], seconds: float) -> float | None:
        values = self.known(figure, seconds)
        return sum(values) / len(values) if values else None

    def median(self, figure: Callable[[T], float | None], seconds: float) -> float | None:
        values = self.known(figure, seconds)
        return median(values) if values else None

    def held_for_s(self, test: Callable[[T], bool]) -> float:
        count = len(list(takewhile(test, reversed(self._moments))))
        return self._times[-1] - self._times[-count] if count else 0
