"""A job's processes in one round, and what the findings say of them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mltop.model.finding import Finding
from mltop.model.gpu import Gpu
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot

_STANDSTILLS, _PEER_WAITS = ("stalled", "rank_lost"), ("straggler", "communication_bound")
# These take the place of a wait for peers that they explain.
_SLOWERS = ("gpu_throttled", "gpu_differs", "link_degraded", "tcp_fallback")
STANDING_S = 3


class Placed(NamedTuple):
    """A process, with the snapshot that it is in."""

    snapshot: Snapshot
    process: Process

    @property
    def host(self) -> str | None:
        return self.snapshot.host.name if self.snapshot.remote else None

    @property
    def key(self) -> Hashable:
        return self.host, self.process.key

    @property
    def gpus(self) -> list[Gpu]:
        """Those that answer."""
        used = {use.index for use in self.process.gpus}
        return [gpu for gpu in self.snapshot.gpus if gpu.index in used and gpu.state == "ok"]


def stalled_s(members: Sequence[Placed], findings: Sequence[Finding]) -> float | None:
    """Return for how long the job has stood still, if a finding says that it does."""
    snapshots, pids = dict[str | None, Snapshot](), defaultdict[str | None, set[int]](set)
    for member in members:
        snapshots[member.host] = member.snapshot
        pids[member.host].add(member.process.pid)
    standing = [each.profile.unchanged_s for _, each in members if each.profile and each.profile_state == "ok"]
    lacks_ranks = len(members) < (members[0].process.world_size or 0)

    def stops_it(finding: Finding) -> bool:
        if finding.severity == "info":
            return False
        host = finding.host if members[0].host else None
        own, jobs = pids[host], snapshots[host].jobs if host in snapshots else ()
        named = not own.isdisjoint(finding.pids)
        if finding.kind in _STANDSTILLS:
            bereft = any(job.missing_ranks and not own.isdisjoint(job.pids) for job in jobs)
            return named or (not finding.pids and (bereft or bool(finding.hosts and lacks_ranks)))
        # A fault of the hardware takes the place of the stall that it explains.
        fatal = finding.severity == "critical" and named
        near = bool(own) and finding.kind in ("gpu_fault", "link_down")
        return near and bool(standing and (finding.symptoms or fatal))

    found = next(filter(stops_it, findings), None)
    if found is None or min(standing, default=STANDING_S) < STANDING_S:
        return None
    return min(standing, default=(members[0].snapshot.time - found.since).total_seconds())


def stopped_s(processes: Sequence[Process], interval_s: float) -> float | None:
    """Return for how much of the interval the job has stood still, if a signal or a debugger has stopped a rank."""
    if not any(each.halted for each in processes):
        return None
    profiles = (each.profile for each in processes if each.profile and each.profile_state == "ok")
    return min([interval_s, *(each.unchanged_s + each.age_s for each in profiles)])


def held_up_s(members: Sequence[Placed], findings: Sequence[Finding]) -> float | None:
    """Return for how long a finding has had the job's ranks wait for their peers, if one does."""
    if (members[0].process.world_size or len(members)) < 2:
        return None
    for finding in findings:
        waits = finding.kind in _PEER_WAITS or (finding.kind in _SLOWERS and finding.symptoms)
        if waits and finding.severity != "info" and _concerns(finding, members):
            return (members[0].snapshot.time - finding.since).total_seconds()
    return None


def is_called_stuck(members: Sequence[Placed], findings: Sequence[Finding]) -> bool:
    """Return whether a finding of any severity says that the job stands still."""
    return any(each.kind in _STANDSTILLS and each.pids and _concerns(each, members) for each in findings)


def _concerns(finding: Finding, members: Sequence[Placed]) -> bool:
    """Return whether it names one of them, or no process at all on one of their hosts."""
    here = (each.process.pid for each in members if each.host in (None, finding.host))
    return any(pid in finding.pids or not finding.pids for pid in here)
