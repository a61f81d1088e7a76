"""The findings of a run, each with its beginning and its end."""

from collections import Counter

from msgspec.structs import replace

from mltop.analysis.exits import EXITED
from mltop.model.finding import KINDS, Finding, Unchecked
from mltop.model.snapshot import Snapshot

_MOST = 200
_MOSTLY = 0.8


class Episodes:
    def __init__(self) -> None:
        self._open: dict[str, Finding] = {}
        self._ended: list[Finding] = []
        self._unchecked: Counter[str] = Counter()
        self._reasons: dict[str, Unchecked] = {}
        self._count = 0

    def add(self, snapshot: Snapshot) -> None:
        before, self._open = self._open, {}
        for finding in snapshot.findings[:_MOST]:
            known = before.pop(finding.id, finding)
            # While a finding fades, its figures no longer show what it was. A stall only gets longer.
            settled = (snapshot.time - known.since).total_seconds() > 30 and finding.kind not in (
                "stalled",
                "rank_lost",
            )
            better = finding.seriousness > known.seriousness or (
                finding.seriousness == known.seriousness and not settled
            )
            self._open[finding.id] = replace(finding if better else known, since=known.since, until=snapshot.time)
        self._ended += before.values()
        if len(self._ended) > 2 * _MOST:
            self._ended = _by_importance(self._ended)[:_MOST]
        # Once the job has ended, nothing can be checked.
        running = any(each.state != EXITED for each in snapshot.processes)
        if running and not self._count:
            self._unchecked.clear()
        if running or not self._count:
            self._count += running
            known_kinds = {each.kind: each for each in snapshot.unchecked if each.kind in KINDS}
            self._unchecked.update(known_kinds.keys())
            self._reasons = self._reasons | known_kinds

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(_by_importance([*self._ended, *self._open.values()])[:_MOST])

    @property
    def unchecked(self) -> tuple[Unchecked, ...]:
        mostly = (kind for kind, count in self._unchecked.items() if count >= _MOSTLY * self._count)
        return tuple(self._reasons[kind] for kind in sorted(mostly, key=KINDS.index))


def _by_importance(findings: list[Finding]) -> list[Finding]:
    """The most serious first, and then the longest."""
    return sorted(findings, key=lambda each: (-each.seriousness, each.since - (each.until or each.since)))
