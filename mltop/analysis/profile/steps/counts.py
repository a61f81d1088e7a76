"""The step time from the values that a counter had at several moments."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

# A count is off by up to one step, so a stretch needs this many.
_STEPS_A_STRETCH = 10
_LEAST_READS = 3
_STRIDE_READS = 6
_TOLERANCE = 0.3
_LEAST_AGREEMENT = 0.7
_FASTEST_HZ = 100_000


class Count(NamedTuple):
    time: float
    value: int


class Pace(NamedTuple):
    step_s: float
    advanced_at: float


def find_pace(counts: Sequence[Count], paused_s: Callable[[float, float], float], *, guessed: bool) -> Pace | None:
    """`guessed` is for a counter known only by its name, which may as well belong to an inner loop."""
    moves = [
        (before, after)
        for before, after in pairwise(_without_garbage(counts))
        if paused_s(before.time, after.time) < 0.05 * (after.time - before.time)
    ]
    rises = [(after.time - before.time, after.value - before.value) for before, after in moves]
    resets = sum(steps < 0 for _, steps in rises)
    rises = [(seconds, steps) for seconds, steps in rises if steps >= 0]
    if len(rises) < _LEAST_READS - 1 + 4 * resets * guessed:
        return None
    # `for i in range(0, n, batch_size)` counts samples.
    stride = math.gcd(*(steps for _, steps in rises)) if guessed else 1
    if stride == 0 or (stride > 1 and len({steps for _, steps in rises}) < _STRIDE_READS - 3 * (stride >= 16)):
        return None
    rises = [(seconds, steps // stride) for seconds, steps in rises]
    stretches = _stretches(rises)
    if not stretches or (step_s := statistics.median(stretches)) < 1 / _FASTEST_HZ:
        return None
    # With few reads, each must agree closely: an inner loop's counter can rise twice by chance.
    tolerance = min(_TOLERANCE, (0.04 if guessed else 0.1) * len(rises))
    misfits = [(abs(steps - seconds / step_s) - 1) * step_s / seconds for seconds, steps in rises]
    # The latest must fit too, or the pace is a past one.
    outdated = min(misfits[-1 if guessed else -2 :]) > _TOLERANCE
    if outdated or sum(each <= tolerance for each in misfits) < _LEAST_AGREEMENT * len(rises):
        return None
    return Pace(step_s, max(after.time for before, after in pairwise(counts) if after.value != before.value))


def agrees(counts: Sequence[Count], step_s: float) -> bool:
    """It needs fewer steps than a pace does, since it only has to rule out a multiple."""
    seconds, steps = _risen(counts)
    return steps >= 2 and abs(steps - seconds / step_s) <= 1 + _TOLERANCE * steps


def outruns(counts: Sequence[Count], step_s: float) -> bool:
    """It counted far more steps than `step_s` allows. Resets and pauses can only lower the count."""
    seconds, steps = _risen(counts)
    return steps > 2 * (seconds / step_s + 1)


def _risen(counts: Sequence[Count]) -> tuple[float, int]:
    rises = [(before, after) for before, after in pairwise(_without_garbage(counts)) if after.value >= before.value]
    return sum(after.time - before.time for before, after in rises), sum(
        after.value - before.value for before, after in rises
    )


def _without_garbage(counts: Sequence[Count]) -> list[Count]:
    """Memory that is read while it changes gives a value that fits neither neighbour, while they fit each other."""
    kept = list(counts[:1])
    for count, following in pairwise(counts[1:]):
        if kept[-1].value > following.value or kept[-1].value <= count.value <= following.value:
            kept.append(count)
    # An inner loop's counter would look monotonic without its many misfits.
    return [*kept, *counts[1:][-1:]] if len(counts) - 1 - len(kept) <= len(counts) / 6 else list(counts)


def _stretches(rises: Sequence[tuple[float, int]]) -> list[float]:
    """The mean step in the shortest long enough stretch up to each read. Their median passes over a stall."""
    means = []
    for last in range(len(rises)):
        total_s, total = 0.0, 0
        for seconds, steps in rises[last::-1]:
            total_s, total = total_s + seconds, total + steps
            if total >= _STEPS_A_STRETCH:
                means.append(total_s / total)
                break
    return means
