"""A time series of recent samples."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import takewhile
from statistics import median
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

JITTER_S = 0.1  # a tick that comes this early still counts as on time
_LONGEST_FILLED_S = 9  # the interval of `watch` changes below this


class Series(Generic[T]):
    """Samples of the last `kept_s` seconds. Each stands for the time since the one before."""

    def __init__(self, kept_s: float) -> None:
        self._kept_s = kept_s
        self._times: list[float] = []
        self._samples: list[T] = []
        self._cache: dict[Callable[..., Any], Any] = {}

    @property
    def span_s(self) -> float:
        return self._times[-1] - self._times[0] if self._times else 0

    @property
    def spacing_s(self) -> float:
        return self.span_s / max(len(self._times) - 1, 1)

    @property
    def ends(self) -> tuple[T, T]:
        """The oldest sample and the newest."""
        return self._samples[0], self._samples[-1]

    def add(self, time: float, sample: T) -> None:
        times, samples = self._times, self._samples
        times.append(time)
        samples.append(samples[-1] if samples and samples[-1] == sample else sample)  # equal samples share one object
        while len(times) > 2 and times[1] <= time - self._kept_s:
            del times[0], samples[0]
        self._cache.clear()

    def add_each_second(self, time: float, sample: T) -> None:
        """Add a sample for each second since the last one, so that it weighs as much as those of shorter intervals."""
        gap_s = time - self._times[-1] if self._times else 0
        count = max(round(gap_s), 1) if gap_s < _LONGEST_FILLED_S else 1
        for left in reversed(range(count)):
            self.add(time - left * gap_s / count, sample)

    def cached(self, function: Callable[["Series[T]"], R]) -> R:
        """Return `function(self)`, which is called only once until the next sample."""
        if function not in self._cache:
            self._cache[function] = function(self)
        return self._cache[function]  # type: ignore[no-any-return]

    def last(self, seconds: float) -> list[T]:
        """Return the samples of that time, newest first. The newest is always among them."""
        start = self._times[-1] - max(seconds, 1e-6) if self._times else 0
        return self._samples[bisect_right(self._times, start) :][::-1]

    def known(self, figure: Callable[[T], float | None], seconds: float) -> list[float]:
        return [value for value in map(figure, self.last(seconds)) if value is not None]

    def mean(self, figure: Callable[[T], float | None], seconds: float) -> float | None:
        values = self.known(figure, seconds)
        return sum(values) / len(values) if values else None

    def median(self, figure: Callable[[T], float | None], seconds: float) -> float | None:
        values = self.known(figure, seconds)
        return median(values) if values else None

    def true_for_s(self, test: Callable[[T], bool]) -> float:
        """Return for how long the samples have passed the test without a break, up to now."""
        count = len(list(takewhile(test, reversed(self._samples))))
        return self._times[-1] - self._times[-count] if count else 0
