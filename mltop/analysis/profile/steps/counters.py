"""Derives the step time from the values of local variables that count steps."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

# A count is off by up to one step, so a mean must cover this many.
_MIN_STEPS = 10
_MIN_READS = 3
_STRIDE_READS = 6
_TOLERANCE = 0.3
_MIN_AGREEMENT = 0.7
_MAX_HZ = 100_000


class CounterValue(NamedTuple):
    time: float
    value: int


class CounterRate(NamedTuple):
    step_s: float
    advanced_at: float


def find_rate(
    counts: Sequence[CounterValue], paused_s: Callable[[float, float], float], *, guessed: bool
) -> CounterRate | None:
    """Return the rate if it is steady. A `guessed` counter is known only by name, and may be an inner loop's."""
    moves = [
        (before, after)
        for before, after in pairwise(_without_garbage(counts))
        if paused_s(before.time, after.time) < 0.05 * (after.time - before.time)
    ]
    rises = [(after.time - before.time, after.value - before.value) for before, after in moves]
    resets = sum(steps < 0 for _, steps in rises)
    rises = [(seconds, steps) for seconds, steps in rises if steps >= 0]
    if len(rises) < _MIN_READS - 1 + (4 * resets if guessed else 0):
        return None
    # `for i in range(0, n, batch_size)` counts samples.
    stride = math.gcd(*(steps for _, steps in rises)) if guessed else 1
    if stride == 0 or (stride > 1 and len({steps for _, steps in rises}) < (3 if stride >= 16 else _STRIDE_READS)):
        return None
    rises = [(seconds, steps // stride) for seconds, steps in rises]
    means = _rolling_means(rises)
    if not means or (step_s := statistics.median(means)) < 1 / _MAX_HZ:
        return None
    # A few reads must each agree closely: an inner loop's counter can rise twice by chance.
    tolerance = min(_TOLERANCE, (0.04 if guessed else 0.1) * len(rises))
    errors = [(abs(steps - seconds / step_s) - 1) * step_s / seconds for seconds, steps in rises]
    # The latest must fit too, or the rate is out of date.
    outdated = min(errors[-1 if guessed else -2 :]) > _TOLERANCE
    if outdated or sum(each <= tolerance for each in errors) < _MIN_AGREEMENT * len(rises):
        return None
    return CounterRate(step_s, max(after.time for before, after in pairwise(counts) if after.value != before.value))


def agrees(counts: Sequence[CounterValue], step_s: float) -> bool:
    """Return True if the counter fits `step_s`. Few steps suffice, since this only has to rule out a multiple."""
    seconds, steps = _total_rise(counts)
    return steps >= 2 and abs(steps - seconds / step_s) <= 1 + _TOLERANCE * steps


def outruns(counts: Sequence[CounterValue], step_s: float) -> bool:
    """Return True if it counted far more steps than `step_s` allows. Resets and pauses can only lower the count."""
    seconds, steps = _total_rise(counts)
    return steps > 2 * (seconds / step_s + 1)


def _total_rise(counts: Sequence[CounterValue]) -> tuple[float, int]:
    rises = [(before, after) for before, after in pairwise(_without_garbage(counts)) if after.value >= before.value]
    seconds = sum(after.time - before.time for before, after in rises)
    return seconds, sum(after.value - before.value for before, after in rises)


def _without_garbage(counts: Sequence[CounterValue]) -> list[CounterValue]:
    """Drop values that fit neither neighbour while those fit each other: memory changed while it was read."""
    if len(counts) < 3:
        return list(counts)
    kept = [counts[0]]
    for count, following in pairwise(counts[1:]):
        if kept[-1].value > following.value or kept[-1].value <= count.value <= following.value:
            kept.append(count)
    # An inner loop's counter would look monotonic without its many outliers.
    return [*kept, counts[-1]] if len(counts) - 1 - len(kept) <= len(counts) / 6 else list(counts)


def _rolling_means(rises: Sequence[tuple[float, int]]) -> list[float]:
    """Return the mean step time over the last few steps before each read. Their median ignores a stall."""
    means = []
    for last in range(len(rises)):
        total_s, total = 0.0, 0
        for seconds, steps in rises[last::-1]:
            total_s, total = total_s + seconds, total + steps
            if total >= _MIN_STEPS:
                means.append(total_s / total)
                break
    return means
