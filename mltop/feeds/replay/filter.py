"""Applies `--pid`, `--user` and `--gpu` to snapshots that were recorded without them."""

from collections.abc import Collection

from msgspec.structs import replace

from mltop.analysis.selection import select, with_peers
from mltop.feeds.feed import FeedOptions
from mltop.model.ending import Ending
from mltop.model.finding import Finding
from mltop.model.process import Process, ProcessKey
from mltop.model.servers import whole_servers
from mltop.model.snapshot import Snapshot


class SnapshotFilter:
    def __init__(self, options: FeedOptions) -> None:
        self._options = options
        self._members: set[ProcessKey] = set()  # ranks stay attached when their launcher dies
        self._peers: set[int] = set()  # the findings of a job stay when the rank of --pid exits
        self._found_ending = False

    @property
    def found_pids(self) -> bool:
        """True once `--pid` has matched some process, or the end of its job."""
        return bool(self._members) or self._found_ending

    def attached(self, snapshot: Snapshot) -> set[int]:
        if not self._options.pids:
            return set()
        asked = _expand_pids(snapshot, self._options.pids)
        self._members |= {each.key for each in snapshot.processes if each.pid in asked}
        return {each.pid for each in snapshot.processes if each.key in self._members}

    def apply(self, snapshot: Snapshot) -> Snapshot:
        options, attached = self._options, self.attached(snapshot)
        if options.only_attached or any(options.selection):
            kept = select(snapshot, options.selection, attached if options.only_attached else None)
            if kept.processes or not options.pids:
                self._peers = with_peers(snapshot, {each.pid for each in kept.processes})
            snapshot = replace(kept, findings=_findings_left(snapshot, kept, self._peers))
            snapshot = snapshot.without_endings(lambda ending: self._hides(ending, kept))
            self._found_ending |= bool(snapshot.endings)
        return snapshot if options.timeline else replace(snapshot, processes=_without_timelines(snapshot.processes))

    def _hides(self, ending: Ending, kept: Snapshot) -> bool:
        options, pids = self._options, {ending.pid, *ending.pids}
        if any(map(ending.covers, kept.processes)):
            return False
        if options.only_attached and pids.isdisjoint((*options.pids, *(pid for pid, _ in self._members))):
            return True
        if options.gpus and ending.gpus is not None and {gpu.index for gpu in kept.gpus}.isdisjoint(ending.gpus):
            return True
        return bool(options.users and ending.user and ending.user not in options.users)


def _expand_pids(snapshot: Snapshot, pids: Collection[int]) -> set[int]:
    """Return the PIDs with all processes below them. A worker stands for its trainer, and a server's part for all."""
    found = {*pids, *(each.pid for each in snapshot.processes if any(worker.pid in pids for worker in each.workers))}
    while below := {each.pid for each in snapshot.processes if each.ppid in found} - found:
        found |= below
    return found | {each.pid for each in whole_servers(snapshot.processes, found)}


def _findings_left(whole: Snapshot, kept: Snapshot, peers: Collection[int]) -> tuple[Finding, ...]:
    """Return the findings about what is kept, or about its `peers` in a job, which hold it up too."""
    hidden = {member.pid for each in whole.processes if each.pid not in peers for member in (each, *each.workers)}
    hidden_gpus = {gpu.index for gpu in whole.gpus} - {gpu.index for gpu in kept.gpus}

    def is_hidden(finding: Finding) -> bool:
        if finding.pids and not finding.is_ending:
            return hidden.issuperset(finding.pids)
        return bool(finding.gpus) and hidden_gpus.issuperset(finding.gpus)

    return tuple(each for each in whole.findings if not is_hidden(each))


def _without_timelines(processes: tuple[Process, ...]) -> tuple[Process, ...]:
    return tuple(
        replace(
            each,
            profile=each.profile and replace(each.profile, timeline=None),
            workers=_without_timelines(each.workers),
        )
        for each in processes
    )
