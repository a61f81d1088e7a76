"""Joins the fault in a running job's collectives with what its stacks, GPUs and links show."""

from collections.abc import Sequence
from typing import Any

from mltop.diagnosis.hangs.advice import advise
from mltop.diagnosis.hangs.columns import describe_hang
from mltop.diagnosis.hangs.ranks import StillRank, unpack_ranks
from mltop.diagnosis.hangs.roots import Fault, find_fault
from mltop.diagnosis.hangs.words import find_line, list_ranks, name_ranks, summarize
from mltop.diagnosis.job import JobContext, Rank
from mltop.diagnosis.signals import stuck_ranks as stuck
from mltop.diagnosis.signals.progress import SHORTEST_STALL_S
from mltop.diagnosis.words import inside
from mltop.model.gpu import BUSY_PCT, IDLE_PCT
from mltop.model.hosts import host_ranges

_MOST_NAMED = 64
_MOST_LINKS = 3
_OVERDUE_GAPS = 3
_ENDLESS_KERNEL = (
    "The other GPUs wait for a kernel that comes before the collective, and takes far longer than in earlier steps. "
    "It may never end, as a custom kernel's loop can on NaN. Look at the input of that rank's step."
)


class LiveHang:
    def __init__(self, job: JobContext, fault: Fault) -> None:
        self._job, self.fault = job, fault
        self._ranks = {each.process.rank: each for each in job.ranks}
        self.odd = self._of(sorted(fault.odd, key=lambda each: each.number))
        self.causes = self.odd or self._of(list(fault.wait.calls))
        self._busy: list[Rank] = []

    def is_overdue(self, least_s: float) -> bool:
        """Return whether the wait has lasted that long, and far longer than any between the recent collectives."""
        wait = self.fault.wait
        gaps = [each.longest_gap_s for each in wait.waiting if each.longest_gap_s is not None]
        return bool(gaps) and wait.waited_s >= max(least_s, _OVERDUE_GAPS * max(gaps))

    def blame_busy_gpus(self) -> bool:
        """Blame the few ranks whose GPUs compute on while all stacks stand in the same collective, if there are any."""
        ranks = self._job.ranks
        busy = [each for each in ranks if each.gpu and each.facts.moving]
        stand = all(each.profile and each.profile.unchanged_s >= SHORTEST_STALL_S for each in ranks)
        if self.fault.cause == "transport" and stand and 0 < len(busy) <= len(ranks) / 2:
            self.causes = self._busy = busy
        return bool(self._busy)

    def summary(self) -> str:
        first = self.causes[0]
        stands = inside(first.op) if first.op and len(stuck.group_by_op(self.odd)) == 1 else ""
        busy = f" {self._job.subject(self._busy, 'has', 'have')} a GPU that computes on." if self._busy else ""
        return summarize(self.fault, self._name, stands) + busy

    def advice(self) -> str:
        if self._busy:
            return _ENDLESS_KERNEL
        hardware = self._describe_hardware() if self.fault.cause == "transport" else ""
        return hardware + advise(self.fault)

    def fields(self) -> dict[str, Any]:
        """Return the finding's `hang`, and its line if that is a call's."""
        line = find_line(self.fault)
        return {"hang": describe_hang(self.fault)} | ({"site": line.site, "code": line.code} if line else {})

    def _of(self, ranks: Sequence[StillRank]) -> list[Rank]:
        return [self._ranks[each.number] for each in ranks]

    def _name(self, ranks: Sequence[StillRank]) -> str:
        return self._job.name(self._of(ranks)) if len(ranks) <= _MOST_NAMED else name_ranks(ranks)

    def _describe_hardware(self) -> str:
        """Return sentences on the GPUs and links of the group's members, each with a space after it."""
        members, said = self.causes, []
        hosts = {each.host: each.snapshot for each in members}
        idle = [each for each in members if each.gpu and each.facts.gpu_util_now_pct < IDLE_PCT]
        if idle and any(each.facts.gpu_util_now_pct >= BUSY_PCT for each in members):
            said.append(
                f"The GPU of {list_ranks([each.process.rank or 0 for each in idle])} is idle while others spin."
            )
        troubles = [
            f"{link.name}{f' on {host}' if self._job.across_hosts else ''}: {trouble.summary.partition('. ')[0]}"
            for host, snapshot in hosts.items()
            for link in snapshot.links
            for trouble in link.troubles[:1]
        ]
        if len(hosts) == 1:
            said.append("The group is all on one host, so the network between hosts is not the cause.")
        elif troubles:
            said += (f"{each.rstrip('.')}." for each in troubles[:_MOST_LINKS])
        else:
            said.append(f"The group spans {host_ranges(hosts)}, where no link that mltop can read shows a trouble.")
        return "".join(f"{each} " for each in said)


def find_live_hang(job: JobContext) -> LiveHang | None:
    """Return the fault in the job's collectives, or None unless some rank has waited in one for a while."""
    reports = [
        (facts.last_calls, {each.process.pid: each.process for each in job.ranks_by_host[host]})
        for host, facts in job.hosts.items()
        if facts.last_calls
    ]
    ranks = {each.process.rank: each for each in job.ranks} if reports else {}
    fault = find_fault(unpack_ranks(reports), lambda each: stuck.is_outside_waits(ranks[each.number]))
    return LiveHang(job, fault) if fault else None
