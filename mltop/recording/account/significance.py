"""Tests of whether two runs differ by more than each varies. Each value is the mean over one part of a run."""

import math
from collections.abc import Sequence
from statistics import variance

LEAST_SHARE = 0.05  # for what is sampled or estimated, whose bias the noise does not show
_FAR = 1.5


def margin_of(before: Sequence[float], after: Sequence[float], overlap: float) -> float | None:
    """Return the difference of means that noise could explain. `overlap` parts share one estimate.

    This is Welch's test at about 99.9%, since many figures are compared at once. A long run would make any difference
    significant, so the margin is at least the standard deviation of one part.
    """
    if min(len(before), len(after)) < 2:
        return None
    variances = [variance(each) for each in (before, after)]
    errors = [
        spread * min(overlap, len(each)) / len(each) for spread, each in zip(variances, (before, after), strict=True)
    ]
    if not (error := sum(errors)):
        return 0
    freedom = 1 / sum((part / error) ** 2 / (len(each) - 1) for part, each in zip(errors, (before, after), strict=True))
    return max((3.3 + 14 / freedom) * math.sqrt(error), math.sqrt(max(variances)))


def is_only_in_one(before: Sequence[float], after: Sequence[float]) -> bool:
    """Return whether a cost recurs in one run and is absent from the other. Bursts vary too much for a margin."""
    for present, absent in ((before, after), (after, before)):
        level = sum(present) / max(len(present), 1)
        seen = sum(each > level / 5 for each in present)
        if absent and max(absent) <= level / 5 and _is_unlikely_by_chance(seen, present, absent):
            return True
    return False


def is_far_above(higher: Sequence[float], lower: Sequence[float], overlap: float) -> bool:
    """Return whether much of one run lies far above all of the other, or much of that far below all of the first.

    A run whose speed changes has a wide margin, though that change is no noise.
    """
    if min(len(higher), len(lower)) < 2:
        return False
    above = sum(each > _FAR * max(lower) for each in higher) / overlap
    below = sum(_FAR * each < min(higher) for each in lower) / overlap
    return _is_unlikely_by_chance(above, higher, lower) or _is_unlikely_by_chance(below, lower, higher)


def _is_unlikely_by_chance(count: float, own: Sequence[float], other: Sequence[float]) -> bool:
    """Return whether that many unusual parts would seldom all fall into the one run by chance."""
    return math.pow(len(own) / max(len(own) + len(other), 1), count) < 0.07
