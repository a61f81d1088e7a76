"""What could not be looked for in a run."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from mltop.diagnosis.gathering import gather_unchecked
from mltop.diagnosis.stalls import SHORTEST_S
from mltop.model.exits import EXITED
from mltop.model.finding import KINDS, Unchecked
from mltop.model.rounds import interval_of
from mltop.model.snapshot import Round, Snapshot

# A kind counts if it is unchecked for this share of the run. The first seconds, in which all are, are left out.
_NOTABLE_SHARE, _WARM_UP_S = 0.25, 6


class UncheckedKinds:
    """Counts by the host's number and the kind. A hang that may have begun just before the end always counts."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, str]] = Counter()
        self._reasons: dict[tuple[int, str], Unchecked] = {}
        self._count, self._watched_s = 0, 0.0
        self._may_hang: dict[int, tuple[set[int], Unchecked]] = {}  # the PIDs, as of the last snapshot
        self._hung_at_exit: dict[int, Unchecked] = {}
        self._since_gap_s: dict[int, float] = {}

    def add(self, snapshots: Round) -> None:
        for number, snapshot in enumerate(snapshots):
            if snapshot.reached:
                self._follow_standstill(number, snapshot)
        # Once the job has ended, nothing can be checked.
        silent = not any(each.reached for each in snapshots)
        running = any(map(_running_pids, snapshots)) or (silent and self._count > 0)
        if running and self._watched_s < _WARM_UP_S:
            self._counts.clear()
            self._count, self._watched_s = 0, self._watched_s + interval_of(snapshots)
        if running or not self._count:
            self._count += running
            for number, snapshot in enumerate(snapshots):
                known = {(number, each.kind): each for each in snapshot.unchecked if each.kind in KINDS}
                self._counts.update(known.keys())
                self._reasons |= known

    def result(self, last: Round, found: Collection[str]) -> tuple[Unchecked, ...]:
        """Return one entry for each kind, except those that were `found`."""
        least = max(_NOTABLE_SHARE * self._count, 1)
        at_end = {number: gap for number, (_, gap) in self._may_hang.items()} | self._hung_at_exit

        def of(number: int, snapshot: Snapshot) -> Snapshot:
            gaps = {kind: self._reasons[number, kind] for kind in KINDS if self._counts[number, kind] >= least}
            gaps |= {"stalled": at_end[number]} if number in at_end else {}
            return replace(snapshot, unchecked=tuple(gaps[kind] for kind in KINDS if kind in gaps.keys() - found))

        return gather_unchecked(tuple(of(number, each) for number, each in enumerate(last)))

    def _follow_standstill(self, number: int, snapshot: Snapshot) -> None:
        running = _running_pids(snapshot)
        if (before := self._may_hang.pop(number, None)) and not before[0] <= running:
            self._hung_at_exit[number] = before[1]
        since_s = self._since_gap_s.get(number, float("inf"))
        since_s = self._since_gap_s[number] = snapshot.seen_s + (0 if snapshot.unseen_s else since_s)
        standing = {
            each.pid
            for each in snapshot.processes
            if each.halted or since_s < _WARM_UP_S or (each.profile and each.profile.unchanged_s >= SHORTEST_S)
        }
        if standing & running and (gap := next((each for each in snapshot.unchecked if each.kind == "stalled"), None)):
            self._may_hang[number] = standing & running, gap


def _running_pids(snapshot: Snapshot) -> set[int]:
    return {each.pid for each in snapshot.processes if each.state != EXITED and each.role != "launcher"}
