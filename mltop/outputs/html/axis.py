"""The time axis that all graphs share, and buckets placed on it."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from mltop.model.run import Run
from mltop.recording.account.buckets import Bucket, grouped

WIDTH = 1000
_POINTS, _MOST_TICKS = 200, 5
_DAY_S = 86400
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, _DAY_S)


class Point(NamedTuple):
    left: float
    right: float
    bucket: Bucket


class Axis:
    def __init__(self, run: Run, buckets: Sequence[Bucket]) -> None:
        # A clock can be set back, so the first and the last need not be the ends.
        self._start = min(run.start, *(each.start for each in buckets)).timestamp()
        self._span_s = max(max(each.end for each in buckets).timestamp() - self._start, 1e-3)
        self._interval_s = run.wall_s / run.snapshot_count

    def x(self, time: datetime, earlier_s: float = 0) -> float:
        return min(max(WIDTH * (time.timestamp() - earlier_s - self._start) / self._span_s, 0), WIDTH)

    def label(self, time: datetime) -> str:
        return f"{time.astimezone():{'%b %d %H:%M' if self._span_s > _DAY_S else '%T'}}"

    def ticks(self) -> Iterator[tuple[float, str]]:
        least_s = self._span_s / _MOST_TICKS
        step_s = next((each for each in _STEPS_S if each >= least_s), math.ceil(least_s / _DAY_S) * _DAY_S)
        form = "%T" if step_s < 60 else "%H:%M" if step_s < 43200 else "%a %H:%M" if step_s < _DAY_S else "%b %d"
        offset = datetime.fromtimestamp(self._start).astimezone().utcoffset()
        first = self._start + -(self._start + (offset.total_seconds() if offset else 0)) % step_s
        for number in range(_MOST_TICKS + 1):
            time = datetime.fromtimestamp(round(first + number * step_s))
            if 0.06 * WIDTH < self.x(time) < 0.94 * WIDTH:
                yield self.x(time), f"{time:{form}}"

    def stretches(self, buckets: Sequence[Bucket]) -> list[list[Point]]:
        """Return the buckets as points, in a list for each stretch of time without a gap in the recording."""
        spacings = [(after.end - before.end).total_seconds() / after.count for before, after in pairwise(buckets)]
        interval_s = min((each for each in (median(spacings or [0]), self._interval_s) if each > 0), default=1)
        slack_s = 2 * interval_s + 2
        unbroken: list[list[Bucket]] = [[]]
        for bucket in buckets:
            # A gap that lies within a bucket takes the bucket with it.
            gapless = 0 <= (bucket.end - bucket.start).total_seconds() <= 1.5 * bucket.count * interval_s + slack_s
            last = unbroken[-1]
            if last and not (gapless and 0 <= (bucket.start - last[-1].end).total_seconds() <= interval_s + slack_s):
                unbroken.append([])
            if gapless:
                unbroken[-1].append(bucket)
        size = math.ceil(len(buckets) / _POINTS)
        return [self._points(grouped(each, math.ceil(len(each) / size)), interval_s) for each in unbroken if each]

    def _points(self, buckets: Sequence[Bucket], interval_s: float) -> list[Point]:
        edges = [self.x(buckets[0].start, interval_s), *(self.x(each.end) for each in buckets)]
        return [Point(*ends, bucket) for ends, bucket in zip(pairwise(edges), buckets, strict=True)]
