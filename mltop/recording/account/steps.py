"""Counts a run's steps from the estimates of its step time, for a job whose counter was not read."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from mltop.model.process import Process
from mltop.model.profile import PAUSES, Profile
from mltop.model.shares import share
from mltop.recording.account.buckets import Bucket
from mltop.recording.account.waits import STANDING_S

ESTIMATED = "steps_per_s"  # the buckets' key
_LEAST_CHANGE = 1.1  # the delay of a smaller one makes no difference
_MOST_INTERVALS = 64
# An estimate looks a second further back than its profile, and is on average a second old.
_EXTRA_WINDOW_S = _ESTIMATE_AGE_S = 1


def mean_step_s(bucket: Bucket, key: Hashable) -> float | None:
    """Return the bucket's time divided by its steps. `key` is ESTIMATED, or the kind of counted steps."""
    rate = bucket.mean(key)
    return 1 / rate if rate else None


def is_paused(process: Process) -> bool:
    """Return whether the process takes no steps now, which explains a missing step time."""
    profile = process.profile
    return profile is None or profile.unchanged_s >= STANDING_S or share(profile, "idle", *PAUSES) >= 50


@dataclass
class _Interval:
    seconds: float
    timed_s: float = 0  # the part of it that has an estimate
    steps: float = 0


class EstimatedSteps:
    """Counts steps into buckets. It backdates a change of speed, which the estimate, a trailing median, shows late."""

    def __init__(self) -> None:
        self._intervals: deque[_Interval] = deque(maxlen=_MOST_INTERVALS)  # the newest first
        self._step_s: float | None = None
        self._untimed_s = 0.0  # of steps without an estimate, since the last estimate or pause

    def add(self, processes: Sequence[Process], seconds: float, buckets: Iterable[Bucket]) -> None:
        """Add one snapshot's steps. `buckets` has the bucket of each snapshot so far, the newest first."""
        self._intervals.appendleft(_Interval(seconds))
        timed = [each.profile for each in processes if each.profile and (each.profile.step_s or 0) > 0]
        if not timed:
            self._untimed_s = 0 if all(map(is_paused, processes)) else self._untimed_s + seconds
            return
        step_s, left_s = sum(each.step_s or 0 for each in timed) / len(timed), seconds
        if self._step_s and max(step_s / self._step_s, self._step_s / step_s) >= _LEAST_CHANGE:
            left_s = max(self._delay_s(timed[0], step_s / (step_s + self._step_s)), seconds)
        self._step_s, self._untimed_s = step_s, 0
        for interval, bucket in zip(self._intervals, buckets, strict=False):
            if left_s <= 0:
                break
            part = min(left_s / interval.seconds, 1) if interval.seconds else 0
            steps, timed_s = interval.seconds / step_s - interval.steps, interval.seconds - interval.timed_s
            bucket.add_total(ESTIMATED, part * steps, part * timed_s)
            interval.steps += part * steps
            interval.timed_s += part * timed_s
            left_s -= interval.seconds

    def _delay_s(self, profile: Profile, part: float) -> float:
        """Return how long ago the speed changed. With `part` of the window, new steps are as many as old ones."""
        window_s = profile.window_s + _EXTRA_WINDOW_S
        # A window that is half old steps and half new ones can be too irregular for any estimate.
        ceased_s = self._untimed_s and self._untimed_s + window_s / 2
        return max(window_s * part, ceased_s) + profile.age_s + _ESTIMATE_AGE_S
