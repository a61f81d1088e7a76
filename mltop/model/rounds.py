"""When a round was, and for how long. Its hosts differ a little in both."""

from datetime import datetime
from statistics import median_low

from mltop.model.snapshot import Round


def time_of(snapshots: Round) -> datetime:
    return max(each.time for each in snapshots)


def interval_of(snapshots: Round) -> float:
    """0 where no host has new figures. One that missed a round covers two."""
    return median_low([each.interval_s for each in snapshots if each.interval_s and each.reached] or [0])
