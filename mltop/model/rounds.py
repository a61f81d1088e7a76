"""A round's time, interval and gaps. Its hosts differ a little in each."""

from collections import deque
from datetime import datetime, timedelta
from statistics import median_low

from mltop.model.snapshot import Round

# A shorter delay happens on a busy host, and the samplers cover it.
LEAST_GAP_S = 4


def time_of(snapshots: Round) -> datetime:
    return max(each.time for each in snapshots)


def interval_of(snapshots: Round) -> float:
    """Return the hosts' median interval, since one that missed a round covers two. It is 0 without new figures."""
    return median_low([each.interval_s for each in snapshots if each.interval_s and each.reached] or [0])


def unseen_of(snapshots: Round) -> float:
    """Return the part of the round's interval that mltop did not see."""
    return median_low([each.unseen_s for each in snapshots if each.interval_s and each.reached] or [0])


def gap_in(snapshots: Round) -> dict[datetime, float]:
    """Return the length of the round's unseen time by its start, or nothing if it has none."""
    if not (unseen_s := unseen_of(snapshots)):
        return {}
    return {(time_of(snapshots) - timedelta(seconds=interval_of(snapshots))).replace(microsecond=0): unseen_s}


class GapDetector:
    """Tells a gap from a long interval, by the usual time between two snapshots."""

    def __init__(self, usual_s: float, *, fixed: bool) -> None:
        """Start with `usual_s`, which then follows the recent intervals unless it is `fixed`."""
        self._recent_s, self._fixed = deque([usual_s] * 5, maxlen=5), fixed

    def expect(self, usual_s: float) -> None:
        """Take this as the usual time from now on."""
        self._recent_s.extend([usual_s] * 5)

    def unseen_in(self, interval_s: float) -> float:
        """Return the part of the next snapshot's interval that is a gap. That is 0 for one on time."""
        usual_s = median_low(self._recent_s)
        if interval_s and not self._fixed:
            self._recent_s.append(interval_s)
        late_s = interval_s - usual_s
        return round(late_s, 3) if late_s > max(LEAST_GAP_S, usual_s / 4) else 0.0
