"""The process that the process screen shows, followed from snapshot to snapshot."""

from collections.abc import Collection
from datetime import datetime

from mltop.model.ending import Ending
from mltop.model.finding import Finding
from mltop.model.history import History
from mltop.model.process import EXITED, Process, ProcessKey
from mltop.model.rank_groups import is_rank
from mltop.model.snapshot import Snapshot
from mltop.views.rank_figures import first_to_show


class FollowedProcess:
    def __init__(self, process: Process | None) -> None:
        """Follow this process. With None, choose one of those that `--pid` attaches to."""
        self.process = process
        self.trainer = process  # the process itself, unless that is a worker
        self.peers: list[Process] = []
        self.exited = False
        self.seen: datetime | None = None
        self.ending: Ending | None = None  # of its job
        self.history = History()  # up to when it was last seen, so that its graphs do not scroll away
        self._early = False

    @property
    def missing_reason(self) -> str:
        """The reason why the process is not in the snapshot. Stepping back can lead to before it appeared."""
        return ("not appeared yet" if self._early else "exited") if self.exited else ""

    def follow(self, history: History, attached_pids: Collection[int], asked_pids: Collection[int]) -> None:
        """Find the process, its peers and its job's end. One that has exited keeps its last figures."""
        snapshot, was_gone = history.snapshots[-1], self.exited
        ending = next((each for each in reversed(snapshot.endings) if set(asked_pids) & {each.pid, *each.pids}), None)
        self._find(snapshot, attached_pids)
        if self.process is None and ending:  # it had gone before this screen was first drawn
            self.process = self.trainer = last_seen(history, ending)
            self._find(snapshot, attached_pids)
        if not self.exited:
            self.history = history
        elif self.process and not was_gone:
            moments = reversed(list(enumerate(history.snapshots, 1)))
            count = next((at for at, each in moments if find_process(each, self.process.key)), len(history.snapshots))
            self.history = history.until(count)
            self._find(self.history.snapshots[-1], attached_pids)
            self._find(snapshot, attached_pids)
        if trainer := self.trainer:
            host = snapshot.host.name if snapshot.remote else None
            ending = next((each for each in reversed(snapshot.endings) if each.covers(trainer, host)), None)
        self.ending = ending

    def _find(self, snapshot: Snapshot, attached_pids: Collection[int]) -> None:
        working = [each for each in snapshot.processes if each.role != "launcher" and _is_alive(each)]
        attached = [each for each in working if each.pid in attached_pids]
        shown = self.process or (first_to_show(sorted(attached, key=_by_rank)) if attached else None)
        if shown is None:
            return
        families = {member.key: (member, each) for each in working for member in (each, *each.workers)}
        found = families.get(shown.key)
        if found is None and self.trainer:  # workers come and go with each epoch
            found = families.get(self.trainer.key)
        if found is None and any(each.key == shown.key for each in snapshot.processes):  # a launcher
            first = min((each for each in working if each.ppid == shown.pid), key=_by_rank, default=None)
            found = (first, first) if first else None
        self.exited = found is None
        self.process, self.trainer = found or (shown, self.trainer or shown)
        self.seen = self.seen if self.exited else snapshot.time
        self._early = snapshot.time < (self.seen or shown.start_time)
        job = [each for each in working if each.job and each.job == self.trainer.job]
        others = attached if self.trainer in attached else [] if self.exited else [self.trainer]
        self.peers = sorted({each.pid: each for each in job + others}.values(), key=_by_rank) or self.peers

    def is_own(self, ending: Ending, asked_pids: Collection[int]) -> bool:
        """Return True if it is the end of this job, or of another that `--pid` names."""
        members = [*self.peers, *([self.trainer] if self.trainer else [])]
        return any(map(ending.covers, members)) or not {ending.pid, *ending.pids}.isdisjoint(asked_pids)

    def is_affected_by(self, finding: Finding, snapshot: Snapshot) -> bool:
        """Return True if the finding is about this job, or about a GPU or a port that it uses."""
        if finding.ending and self.ending and finding.ending.id == self.ending.id:
            return True
        members = [*self.peers, *([self.trainer] if self.trainer else [])]
        pids = {each.pid for member in members for each in (member, *member.workers)}
        pids.update(self.ending.pids if self.ending and self.ending.host == snapshot.host.name else ())
        jobs = [job for job in snapshot.jobs if pids.intersection(job.pids)]
        if pids.intersection(finding.pids) or any(rank in finding.ranks for job in jobs for rank in job.missing_ranks):
            return True
        uses_gpu = any(use.index in finding.gpus for member in members for use in member.gpus)
        return not finding.pids and (uses_gpu or any(port in finding.links for job in jobs for port in job.ports))

    def step(self, count: int) -> None:
        """Follow the next or previous peer."""
        if self.peers:
            position = self.peers.index(self.trainer) if self.trainer in self.peers else 0
            self.process = self.trainer = self.peers[(position + count) % len(self.peers)]


def find_process(snapshot: Snapshot, key: ProcessKey) -> Process | None:
    members = (member for each in snapshot.processes for member in (each, *each.workers) if _is_alive(each))
    return next((member for member in members if member.pid == key[0] and member.key == key), None)


def last_seen(history: History, ending: Ending) -> Process | None:
    """Return the process that went first, or else the job's first rank, with its last figures."""
    listed = (each for snapshot in reversed(history.snapshots) for each in snapshot.processes)
    ranks = (each for each in listed if is_rank(each) and _is_alive(each) and ending.covers(each))
    return min(ranks, key=lambda each: each.pid != ending.pid, default=None)


def _is_alive(process: Process) -> bool:
    """Return False also for one that has freed its memory, and has no figures left that are worth keeping."""
    return process.state not in (EXITED, "zombie") and process.rss_bytes != 0


def _by_rank(process: Process) -> tuple[str, int, int]:
    return process.role or "", process.rank or 0, process.pid
