"""Which ranks belong on this host and are not running. In doubt, a rank is not missing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from mltop.analysis.jobs.environment import Membership
from mltop.model.process import SERVERS, Process, ProcessKey
from mltop.model.readings import ProcessReading

MOST_MISSING = 64


class _Seat(NamedTuple):
    """A rank, and the process that held it last."""

    membership: Membership
    holder: ProcessKey
    container: str | None
    # Its wrappers and helpers have its variables, and can outlive it without being a replacement.
    company: frozenset[ProcessKey]


class RankHistory:
    """Remembers the ranks of each job for as long as one of them runs."""

    def __init__(self) -> None:
        self._jobs: dict[str, dict[int, _Seat]] = {}
        self._visited: set[str] = set()

    def keep_guesses(
        self, readings: Mapping[int, ProcessReading], memberships: Mapping[int, Membership | None]
    ) -> dict[int, Membership | None]:
        """Ranks that are counted by their start would move down when one ends. They keep their numbers instead."""
        kept = {
            seat.holder[0]: seat.membership
            for seats in self._jobs.values()
            if any(seat.membership.inferred for seat in seats.values())
            and not all(_runs(seat, readings) for seat in seats.values())
            for seat in seats.values()
            if _runs(seat, readings)
        }
        changed: dict[int, Membership] = {}
        renewed = set()
        for pid, membership in memberships.items() if kept else ():
            holder = next((each for each in (pid, *readings[pid].ancestors) if each in kept), None)
            if holder is not None and membership == memberships[holder]:
                changed[pid] = kept[holder]
            elif membership and membership.inferred:
                renewed.add(membership.job)  # with a newcomer, the count starts afresh
        return {
            **memberships,
            **{pid: membership for pid, membership in changed.items() if membership.job not in renewed},
        }

    def find_missing(
        self,
        readings: Mapping[int, ProcessReading],
        memberships: Mapping[int, Membership | None],
        processes: Iterable[Process],
        visited: Iterable[str],
    ) -> dict[str, tuple[int, ...]]:
        """By job. `processes` are the arranged ones, and `visited` the jobs whose master other hosts connect to."""
        self._jobs, claimed = self._take_seats(readings, memberships, processes)
        self._visited = self._visited.union(visited).intersection(self._jobs)
        running = {
            job: {rank: seat for rank, seat in seats.items() if _runs(seat, readings)}
            for job, seats in self._jobs.items()
        }
        missing = {}
        for job, seats in self._jobs.items():
            here = running[job]
            blocks = _blocks([seat.membership for seat in here.values()])
            gone = (rank for rank in seats if rank not in here and rank not in claimed[job])
            if blocks is None:
                blocks = [] if job in self._visited else _whole_job(here, readings)
                if blocks and len(here) < len(blocks[0]):
                    claimed[job] |= _in_other_containers(here, running.values())
            unseen = (rank for rank in chain(*blocks) if rank not in seats and rank not in claimed[job])
            missing[job] = tuple(sorted({*gone, *islice(unseen, MOST_MISSING)})[:MOST_MISSING])
        return missing

    def _take_seats(
        self,
        readings: Mapping[int, ProcessReading],
        memberships: Mapping[int, Membership | None],
        processes: Iterable[Process],
    ) -> tuple[dict[str, dict[int, _Seat]], defaultdict[str, set[int]]]:
        """Also the ranks that some process has the variables of, though it may not have loaded its framework yet."""
        claimants: defaultdict[tuple[str, int], set[ProcessKey]] = defaultdict(set)
        for pid, membership in memberships.items():
            if membership and membership.rank is not None and membership.role not in SERVERS:
                claimants[membership.job, membership.rank].add(readings[pid].process.key)

        # A running process takes its seat anew, unless it has lost its variables, as to `setproctitle`.
        jobs = {
            job: {
                rank: seat
                for rank, seat in seats.items()
                if not (_runs(seat, readings) and memberships[seat.holder[0]])
            }
            for job, seats in self._jobs.items()
            if any(_runs(seat, readings) for seat in seats.values())
        }
        working = {each.key: each for each in processes if each.role not in ("launcher", "loader")}
        for key, process in working.items():
            if (
                (membership := memberships[process.pid])
                and membership.rank is not None
                and membership.role not in SERVERS
            ):
                seats = jobs.setdefault(membership.job, {})
                if membership.rank not in seats or key not in seats[membership.rank].company:
                    company = frozenset(
                        each for each in claimants[membership.job, membership.rank] if each not in working
                    )
                    seats[membership.rank] = _Seat(membership, key, process.owner.container, company)

        claimed: defaultdict[str, set[int]] = defaultdict(set)
        for (job, rank), keys in claimants.items():
            seat = jobs.get(job, {}).get(rank)
            if not seat or not keys <= seat.company:
                claimed[job].add(rank)
        return {job: _still_meant(seats, readings) for job, seats in jobs.items()}, claimed


def _runs(seat: _Seat, readings: Mapping[int, ProcessReading]) -> bool:
    reading = readings.get(seat.holder[0])
    return reading is not None and reading.process.key == seat.holder


def _still_meant(seats: dict[int, _Seat], readings: Mapping[int, ProcessReading]) -> dict[int, _Seat]:
    """Without the ranks of an earlier shape of the job, as before an elastic restart or a new count."""
    sizes = {seat.membership.world_size for seat in seats.values() if _runs(seat, readings)}
    return {rank: seat for rank, seat in seats.items() if seat.membership.world_size in sizes}


def _blocks(memberships: Sequence[Membership]) -> list[range] | None:
    """The ranks that the launcher put on this host. None where it does not say how many those are."""
    told = [
        (membership, membership.block) for membership in memberships if membership.block and not membership.inferred
    ]
    if not told:
        return None
    blocks = sorted({block.ranks for _, block in told}, key=lambda ranks: ranks.start)
    if all(block.certain for _, block in told):
        return blocks
    # Ranks can be dealt to hosts in turn. Two that agree on where the block starts show that they were not.
    return blocks if len(blocks) == 1 and len(told) > 1 else []


def _whole_job(here: Mapping[int, _Seat], readings: Mapping[int, ProcessReading]) -> list[range]:
    declared = [seat for seat in here.values() if not seat.membership.inferred]
    sizes = {seat.membership.world_size for seat in declared}
    if len(sizes) != 1 or not all(seat.membership.one_host for seat in declared):
        return []
    # Kubeflow can give a job's first pod `localhost` as the master's address, while the others run elsewhere.
    if readings[declared[0].holder[0]].environment.get("HOSTNAME", "").endswith("-master-0"):
        return []
    return [range(sizes.pop() or 0)]


def _in_other_containers(here: Mapping[int, _Seat], jobs: Collection[Mapping[int, _Seat]]) -> set[int]:
    """Containers that share a network meet at a loopback address too, and then each seems a job of its own."""
    own = next(iter(here.values()))
    return {
        rank
        for seats in jobs
        if seats.keys().isdisjoint(here)
        for rank, seat in seats.items()
        if seat.container != own.container
        and seat.membership.one_host
        and seat.membership.world_size == own.membership.world_size
    }
