"""Figures over time, at a resolution that halves as the time grows."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import repeat
from typing import Any

_MOST_KEYS = 400


class Bucket:
    """The weighted means and sampled seconds of some consecutive snapshots."""

    def __init__(self, start: datetime) -> None:
        self.start = self.end = start
        self.count = 0
        self.sampled_s = 0.0
        self.sums: dict[Hashable, list[float]] = {}  # the weighted sum, and the weight
        self.seconds: Counter[Any] = Counter()  # typeshed takes every count for an int

    def mean(self, name: Hashable) -> float | None:
        total, weight = self.sums.get(name, (0, 0))
        return total / weight if weight else None

    def share_pct(self, name: Hashable) -> float | None:
        return 100 * self.seconds[name] / self.sampled_s if self.sampled_s else None

    def add_figures(self, figures: Mapping[Any, float | None], weight: float) -> None:
        for name, value in figures.items():
            if value is not None:
                self.add_total(name, value * weight, weight)

    def add_seconds(self, seconds: Mapping[Any, Any], sampled_s: float) -> None:
        self.seconds.update(seconds)
        self.sampled_s += sampled_s
        if len(self.seconds) > 2 * _MOST_KEYS:
            self.seconds = Counter(dict(self.seconds.most_common(_MOST_KEYS)))

    def add_total(self, name: Hashable, total: float, weight: float) -> None:
        """Add to a figure's weighted sum, and to its weight."""
        if sums := self.sums.get(name):
            sums[0] += total
            sums[1] += weight
        elif len(self.sums) < 8 * _MOST_KEYS:
            self.sums[name] = [total, weight]


class Buckets:
    def __init__(self, most: int) -> None:
        self._most, self._width = most, 1
        self.all: list[Bucket] = []

    def next(self, time: datetime) -> Bucket:
        """Count a new snapshot, and return the bucket that it belongs in."""
        if len(self.all) == self._most and self.all[-1].count >= self._width:
            self.all, self._width = grouped(self.all, self._most // 2), 2 * self._width
        if not self.all or self.all[-1].count >= self._width:
            self.all.append(Bucket(time))
        last = self.all[-1]
        last.end, last.count = time, last.count + 1
        return last

    def by_snapshot(self) -> Iterator[Bucket]:
        """Yield the bucket of each snapshot, the newest first."""
        for bucket in reversed(self.all):
            yield from repeat(bucket, bucket.count)

    def back_to(self, earliest_s: float) -> Iterator[tuple[Bucket, float, float]]:
        """Yield the buckets since `earliest_s`, newest first, each with the start and end of the time that it covers.

        Times are seconds from the latest snapshot. The outer ends are open, so that no time is lost.
        """
        now, start_s, end_s = self.all[-1].end, 0.0, math.inf
        at = len(self.all) - 1
        # The walk also ends where the clock was set back.
        while at and earliest_s < (before_s := (self.all[at - 1].end - now).total_seconds()) <= start_s:
            yield self.all[at], before_s, end_s
            at, start_s, end_s = at - 1, before_s, before_s
        yield self.all[at], -math.inf, end_s

    def total(self) -> Bucket:
        return _joined(self.all)


def grouped(buckets: Sequence[Bucket], count: int) -> list[Bucket]:
    """Merge the buckets into at most `count` of about equal length."""
    count = min(count, len(buckets))
    return [_joined(buckets[len(buckets) * at // count : len(buckets) * (at + 1) // count]) for at in range(count)]


def _joined(buckets: Sequence[Bucket]) -> Bucket:
    joined = Bucket(buckets[0].start)
    for each in buckets:
        joined.end, joined.count = each.end, joined.count + each.count
        for name, (total, weight) in each.sums.items():
            joined.add_total(name, total, weight)
        joined.add_seconds(each.seconds, each.sampled_s)
    return joined
