"""Finds the ranks that belong on this host and are not running. In doubt, a rank is not missing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from mltop.analysis.jobs.environment import Membership, Memberships
from mltop.model.process import SERVERS, Process, ProcessKey
from mltop.model.readings import ProcessReading

_MAX_MISSING = 64


class _Rank(NamedTuple):
    """A rank, and the process that last had it."""

    membership: Membership
    process: ProcessKey
    container: str | None
    # Its wrappers and helpers have its variables, and can outlive it without being a replacement.
    helpers: frozenset[ProcessKey]


class RankHistory:
    """Remembers the ranks of each job for as long as one of them runs."""

    def __init__(self) -> None:
        self._jobs: dict[str, dict[int, _Rank]] = {}
        self._multi_node: set[str] = set()

    def keep_inferred_ranks(
        self, readings: Mapping[int, ProcessReading], memberships: Memberships
    ) -> dict[int, Membership | None]:
        """Return the memberships, with inferred ranks kept as they were. They would shift down when a rank ends."""
        kept: dict[int, Membership] = {}
        for records in self._jobs.values():
            running = _running(records, readings)
            if len(running) < len(records) and any(record.membership.inferred for record in records.values()):
                kept |= {record.process[0]: record.membership for record in running.values()}
        changed: dict[int, Membership] = {}
        renumbered = set()
        for pid, membership in memberships.items() if kept else ():
            rank_pid = next((each for each in (pid, *readings[pid].ancestors) if each in kept), None)
            if rank_pid is not None and membership == memberships[rank_pid]:
                changed[pid] = kept[rank_pid]
            elif membership and membership.inferred:
                renumbered.add(membership.job)  # a new rank has started, so numbering starts afresh
        return dict(memberships) | {pid: each for pid, each in changed.items() if each.job not in renumbered}

    def find_missing(
        self,
        readings: Mapping[int, ProcessReading],
        memberships: Memberships,
        processes: Iterable[Process],
        multi_node: Iterable[str],
    ) -> dict[str, tuple[int, ...]]:
        """Return each job's missing ranks. `multi_node` names the jobs whose master other hosts connect to."""
        self._jobs, claimed = self._record_ranks(readings, memberships, processes)
        self._multi_node = self._multi_node.union(multi_node).intersection(self._jobs)
        running = {job: _running(records, readings) for job, records in self._jobs.items()}
        missing = {}
        for job, records in self._jobs.items():
            here = running[job]
            expected = _local_ranges([record.membership for record in here.values()])
            gone = (rank for rank in records if rank not in here and rank not in claimed[job])
            if expected is None:
                expected = [] if job in self._multi_node else _whole_job(here, readings)
                if expected and len(here) < len(expected[0]):
                    claimed[job] |= _in_other_containers(here, running.values())
            unseen = (rank for rank in chain(*expected) if rank not in records and rank not in claimed[job])
            missing[job] = tuple(sorted({*gone, *islice(unseen, _MAX_MISSING)})[:_MAX_MISSING])
        return missing

    def _record_ranks(
        self, readings: Mapping[int, ProcessReading], memberships: Memberships, processes: Iterable[Process]
    ) -> tuple[dict[str, dict[int, _Rank]], defaultdict[str, set[int]]]:
        """Return each job's records, and the ranks whose variables some process has, even one that still imports."""
        ranked = {
            pid: (each, each.rank)
            for pid, each in memberships.items()
            if each and each.rank is not None and each.role not in SERVERS
        }
        claimants: defaultdict[tuple[str, int], set[ProcessKey]] = defaultdict(set)
        for pid, (membership, rank) in ranked.items():
            claimants[membership.job, rank].add(readings[pid].process.key)

        # A running rank is recorded anew, unless it has lost its variables, as to `setproctitle`.
        jobs = {}
        for job, records in self._jobs.items():
            if running := _running(records, readings):
                renewed = {rank for rank, record in running.items() if memberships[record.process[0]]}
                jobs[job] = {rank: record for rank, record in records.items() if rank not in renewed}
        working = {each.key: each for each in processes if each.role != "loader" and each.pid in ranked}
        for key, process in working.items():
            membership, rank = ranked[process.pid]
            records = jobs.setdefault(membership.job, {})
            if rank not in records or key not in records[rank].helpers:
                helpers = frozenset(each for each in claimants[membership.job, rank] if each not in working)
                records[rank] = _Rank(membership, key, process.owner.container, helpers)

        claimed: defaultdict[str, set[int]] = defaultdict(set)
        for (job, rank), keys in claimants.items():
            record = jobs.get(job, {}).get(rank)
            if not record or not keys <= record.helpers:
                claimed[job].add(rank)
        return {job: _of_current_size(records, readings) for job, records in jobs.items()}, claimed


def _running(records: Mapping[int, _Rank], readings: Mapping[int, ProcessReading]) -> dict[int, _Rank]:
    return {
        rank: record
        for rank, record in records.items()
        if (reading := readings.get(record.process[0])) and reading.process.key == record.process
    }


def _of_current_size(records: dict[int, _Rank], readings: Mapping[int, ProcessReading]) -> dict[int, _Rank]:
    """Return the records without those of an earlier world size, as from before an elastic restart."""
    sizes = {record.membership.world_size for record in _running(records, readings).values()}
    return {rank: record for rank, record in records.items() if record.membership.world_size in sizes}


def _local_ranges(memberships: Sequence[Membership]) -> list[range] | None:
    """Return the ranks that the launcher put on this host, or None if it does not say how many those are."""
    declared = [each.local_ranks for each in memberships if each.local_ranks and not each.inferred]
    if not declared:
        return None
    ranges = sorted({each.ranks for each in declared}, key=lambda ranks: ranks.start)
    # Ranks can be dealt to hosts in turn. Two ranks that agree on where the range starts rule that out.
    agreed = len(ranges) == 1 and len(declared) > 1
    return ranges if agreed or all(each.certain for each in declared) else []


def _whole_job(here: Mapping[int, _Rank], readings: Mapping[int, ProcessReading]) -> list[range]:
    """Return all of the job's ranks if they meet on loopback, and so must all run on this host."""
    declared = [record for record in here.values() if not record.membership.inferred]
    sizes = {record.membership.world_size for record in declared}
    if len(sizes) != 1 or not all(record.membership.one_host for record in declared):
        return []
    # Kubeflow can give a job's first pod `localhost` as the master's address, while the others run elsewhere.
    if readings[declared[0].process[0]].environment.get("HOSTNAME", "").endswith("-master-0"):
        return []
    return [range(sizes.pop() or 0)]


def _in_other_containers(here: Mapping[int, _Rank], jobs: Collection[Mapping[int, _Rank]]) -> set[int]:
    """Return the ranks that may run in other containers. Those that share a network each seem a job of their own."""
    own = next(iter(here.values()))
    return {
        rank
        for records in jobs
        if records.keys().isdisjoint(here)
        for rank, record in records.items()
        if record.container != own.container
        and record.membership.one_host
        and record.membership.world_size == own.membership.world_size
    }
