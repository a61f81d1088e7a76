"""Whether two runs differ by more than each varies within itself. The measurements are means over parts of a run."""

import math
from collections.abc import Sequence
from statistics import variance

LEAST_SHARE = 0.05


def margin_of(before: Sequence[float], after: Sequence[float], overlap: float = 1) -> float | None:
    """Welch's test at about 99.9%, since many figures are compared at once. `overlap` parts share one estimate.

    A long run makes any difference certain. So the margin is never less than the usual swing of one part.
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
    """A cost that comes in lumps swings too much for a margin, yet its absence from a whole run is no chance."""
    for present, absent in ((before, after), (after, before)):
        level = sum(present) / max(len(present), 1)
        seen = sum(each > level / 5 for each in present)
        # The chance that all of those parts fall into the one run
        chance = (len(present) / max(len(present) + len(absent), 1)) ** seen
        if absent and max(absent) <= level / 5 and chance < 0.07:
            return True
    return False
