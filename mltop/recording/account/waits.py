"""How long a job has stood still or waited for its peers, according to one round's findings."""

from collections.abc import Sequence

from mltop.model.finding import Finding
from mltop.model.process import Process
from mltop.model.profile import Profile
from mltop.model.rank_groups import Member

_STALL_KINDS, _PEER_WAIT_KINDS = ("stalled", "rank_lost"), ("straggler", "communication_bound")
# A finding of these kinds replaces the wait for peers that it explains.
_SLOW_HARDWARE_KINDS = ("gpu_throttled", "gpu_differs", "link_degraded", "tcp_fallback")
STANDING_S = 3


def stalled_s(members: Sequence[Member], findings: Sequence[Finding]) -> float | None:
    """Return for how long the job has stood still, if a finding says that it does."""
    unchanged = [each.unchanged_s for each in _current_profiles([process for _, process in members])]
    lacks_ranks = len(members) < (members[0].process.world_size or 0)

    def stops_job(finding: Finding) -> bool:
        local = _on_host_of(finding, members)
        pids = {each.process.pid for each in local}
        named = not pids.isdisjoint(finding.pids)
        if finding.kind in _STALL_KINDS:
            jobs = local[0].snapshot.jobs if local else ()
            lost_local_rank = any(job.missing_ranks and not pids.isdisjoint(job.pids) for job in jobs)
            return named or (not finding.pids and (lost_local_rank or bool(finding.hosts and lacks_ranks)))
        # A hardware fault replaces the stall that it explains.
        fatal = finding.severity == "critical" and named
        return finding.kind in ("gpu_fault", "link_down") and bool(local and unchanged and (finding.symptoms or fatal))

    found = next((each for each in findings if each.severity != "info" and stops_job(each)), None)
    if found is None or min(unchanged, default=STANDING_S) < STANDING_S:
        return None
    return min(unchanged, default=(members[0].snapshot.time - found.since).total_seconds())


def stopped_s(processes: Sequence[Process], interval_s: float) -> float | None:
    """Return for how much of the interval the job has stood still, if a signal or a debugger has stopped a rank."""
    if not any(each.halted for each in processes):
        return None
    return min([interval_s, *(each.unchanged_s + each.age_s for each in _current_profiles(processes))])


def held_up_s(members: Sequence[Member], findings: Sequence[Finding]) -> float | None:
    """Return the age of a finding that says that the job's ranks wait for their peers, if there is one."""
    if (members[0].process.world_size or len(members)) < 2:
        return None
    for finding in findings:
        waits = finding.kind in _PEER_WAIT_KINDS or (finding.kind in _SLOW_HARDWARE_KINDS and finding.symptoms)
        if waits and finding.severity != "info" and _concerns(finding, members):
            return (members[0].snapshot.time - finding.since).total_seconds()
    return None


def is_called_stuck(members: Sequence[Member], findings: Sequence[Finding]) -> bool:
    """Return whether a finding of any severity says that the job stands still."""
    return any(each.kind in _STALL_KINDS and each.pids and _concerns(each, members) for each in findings)


def _concerns(finding: Finding, members: Sequence[Member]) -> bool:
    """Return whether the finding names one of the members, or is about the whole host of one."""
    return any(each.process.pid in finding.pids or not finding.pids for each in _on_host_of(finding, members))


def _on_host_of(finding: Finding, members: Sequence[Member]) -> list[Member]:
    return [each for each in members if each.host == finding.host or not each.snapshot.remote]


def _current_profiles(processes: Sequence[Process]) -> list[Profile]:
    return [each.profile for each in processes if each.profile and each.profile_state == "ok"]
