"""Divides a run into periods of clearly different speed, which its mean step time would hide."""

import math
from collections.abc import Hashable, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from mltop.model.run import StepPeriod
from mltop.recording.account.buckets import Bucket

_MOST_PERIODS, _LEAST_RATIO = 5, 1.2
# A shorter period is a hiccup, or the bucket in which the speed changed.
_LEAST_S, _LEAST_STEPS, _LEAST_SHARE = 10, 5, 0.02


class _Part(NamedTuple):
    start: datetime
    steps: float
    seconds: float


def find_periods(buckets: Sequence[Bucket], key: Hashable) -> tuple[StepPeriod, ...]:
    """Return the periods, or none if the speed was steady. `key` names the buckets' steps.

    The neighbours that are most alike are merged, until all that remain are distinct.
    """
    sums = ((each.start, each.sums.get(key, (0, 0))) for each in buckets)
    parts = [_Part(start, *pair) for start, pair in sums if all(1e-18 < each < 1e18 for each in pair)]
    least_s = max(_LEAST_S, _LEAST_SHARE * sum(each.seconds for each in parts))

    def contrast(first: _Part, second: _Part) -> tuple[bool, float]:
        """Return whether the two are distinct, and how much merging them would hide."""
        apart = abs(math.log(first.seconds / first.steps) - math.log(second.seconds / second.steps))
        lasting = min(first.seconds, second.seconds) >= least_s and min(first.steps, second.steps) >= _LEAST_STEPS
        return lasting and apart >= math.log(_LEAST_RATIO), apart**2 / (1 / first.seconds + 1 / second.seconds)

    contrasts = [contrast(*pair) for pair in pairwise(parts)]
    while contrasts and (len(parts) > _MOST_PERIODS or not min(contrasts)[0]):
        at = contrasts.index(min(contrasts))
        first, second = parts[at : at + 2]
        parts[at : at + 2] = [_Part(first.start, first.steps + second.steps, first.seconds + second.seconds)]
        before = max(at - 1, 0)
        contrasts[before : at + 2] = [contrast(*pair) for pair in pairwise(parts[before : at + 2])]
    periods = (StepPeriod(start=each.start, step_s=float(f"{each.seconds / each.steps:.4g}")) for each in parts)
    return tuple(periods) if contrasts else ()
