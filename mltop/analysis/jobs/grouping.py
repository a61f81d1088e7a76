"""Folds workers into their trainers, and gives the remaining processes their job, rank and role."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from mltop.analysis.jobs.environment import Membership, Memberships
from mltop.analysis.jobs.memberships import start_order
from mltop.model.process import Process
from mltop.model.readings import ProcessReading


def fold_workers(
    readings: Mapping[int, ProcessReading],
    listed: Mapping[int, Process],
    memberships: Memberships,
    asked_pids: Collection[int],
    loader_names: Collection[str],
) -> dict[int, Process]:
    """Return the top-level processes by PID, each with its `workers`. One that `--pid` asked for is never folded."""
    trainers: dict[int, Process] = {}
    workers: defaultdict[int, list[Process]] = defaultdict(list)
    for pid in sorted(listed, key=lambda pid: len(readings[pid].ancestors)):
        process = listed[pid]
        parent = next((trainers[above] for above in readings[pid].ancestors if above in trainers), None)
        loader = process.name in loader_names
        inherits = parent and memberships[pid] == memberships[parent.pid] and (memberships[pid] or parent.on_gpu)
        if parent and not process.on_gpu and pid not in asked_pids and (loader or inherits):
            workers[parent.pid].append(replace(process, role="loader" if loader else "subprocess"))
        else:
            trainers[pid] = replace(process, role="loader") if loader else process
    for pid, folded in workers.items():
        trainers[pid] = replace(trainers[pid], workers=tuple(sorted(folded, key=lambda worker: worker.pid)))
    return trainers


def assign_ranks(processes: Collection[Process], memberships: Memberships) -> list[Process]:
    """Return the processes with their job, rank and role filled in."""
    numbered = _number_by_start(processes, memberships)
    return [
        replace(
            process,
            job=membership.job,
            rank=membership.rank,
            rank_inferred=membership.inferred,
            world_size=membership.world_size,
            role=process.role or membership.role,
        )
        if (membership := numbered.get(process.pid, memberships[process.pid]))
        else process
        for process in processes
    ]


def _number_by_start(processes: Iterable[Process], memberships: Memberships) -> dict[int, Membership]:
    """Return ranks in order of start for the members of jobs that declare none, if all of them are on this host."""
    peers: defaultdict[tuple[str, str | None], list[tuple[int, Membership]]] = defaultdict(list)
    for process in sorted(processes, key=start_order):
        if (membership := memberships[process.pid]) and not process.role:
            peers[membership.job, membership.role].append((process.pid, membership))
    return {
        pid: membership._replace(rank=rank, inferred=True)
        for members in peers.values()
        if all(membership.rank is None for _, membership in members)
        for rank, (pid, membership) in enumerate(members)
        if len(members) == membership.world_size or (membership.one_host and len(members) > 1)
    }
