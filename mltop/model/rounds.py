"""When a round was. Its hosts' times differ a little."""

from datetime import datetime

from mltop.model.snapshot import Round


def time_of(snapshots: Round) -> datetime:
    return max(each.time for each in snapshots)
