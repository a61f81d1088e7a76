"""Decides when an unattended watch may look less closely: while every rank keeps its pace, and nothing is found."""

from collections.abc import Iterator
from statistics import median

from mltop.diagnosis.checks import kind_named
from mltop.diagnosis.kind import Need
from mltop.diagnosis.series import Series
from mltop.model.process import Process, ProcessKey
from mltop.model.snapshot import Snapshot

SETTLED_S = 30  # without a doubt, before the watch goes quiet
_OVERDUE_STEPS, _OVERDUE_S = 1.5, 1.0
_OTHER_PACE_FACTOR = 1.2


class QuietMode:
    def __init__(self) -> None:
        self.active = False
        self._settled_s = 0.0
        self._now = 0.0
        self._step_times: dict[ProcessKey, Series[float]] = {}  # from the latest time at the full rate
        self._findings: set[tuple[str, str]] = set()

    def interrupt(self) -> None:
        """Go back to the full rate."""
        self.active, self._settled_s = False, 0

    def update(self, snapshot: Snapshot) -> None:
        """Take the latest snapshot, with its findings."""
        self._now += snapshot.interval_s
        self._settled_s += snapshot.interval_s
        ranks = list(_ranks(snapshot))
        same_ranks = bool(ranks) and self._step_times.keys() == {each.key for each in ranks}
        self._step_times = {each.key: self._step_times.get(each.key) or Series(SETTLED_S) for each in ranks}
        before, self._findings = self._findings, {(each.id, each.severity) for each in snapshot.findings}
        # With few samples, a finding that rests on stacks could seem to end.
        needs_stacks = any(Need.STACKS in kind_named(each.kind).needs for each in snapshot.findings)
        if snapshot.unseen_s or needs_stacks or self._findings - before:
            self.interrupt()
        if not (same_ranks and all(map(self._keeps_pace, ranks))):
            self.interrupt()
        for rank in () if self.active else ranks:
            if rank.profile and rank.profile.step_s:
                self._step_times[rank.key].add(self._now, rank.profile.step_s)
        self.active = self._settled_s >= SETTLED_S

    def _keeps_pace(self, rank: Process) -> bool:
        """Return whether its own counter moves as fast as it did. Timing steps by stacks takes the full rate."""
        profile, progress = rank.profile, rank.progress
        if not (profile and profile.step_s and profile.step_source == "counter") or rank.exception:
            return False
        if not progress or (progress.unchanged_s or 0) > _OVERDUE_STEPS * profile.step_s + _OVERDUE_S:
            return False
        usual_s = median(self._step_times[rank.key].last(SETTLED_S) or [profile.step_s])
        return max(profile.step_s / usual_s, usual_s / profile.step_s) < _OTHER_PACE_FACTOR


def _ranks(snapshot: Snapshot) -> Iterator[Process]:
    """Yield the processes that should be taking steps."""
    for each in snapshot.processes:
        if each.role != "launcher" and (each.rank is not None or each.on_gpu or each.progress):
            yield each
