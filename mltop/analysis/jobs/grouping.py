"""Which processes are ranks of one job, which launched them, and which only work for another."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from mltop.analysis.jobs.environment import Membership
from mltop.analysis.jobs.memberships import start_order
from mltop.model.process import SERVERS, Process
from mltop.model.readings import ProcessReading

# These start ranks on behalf of their own parent, which only waits.
_GO_BETWEENS = ("deepspeed.launcher.launch", "from multiprocessing.forkserver import")
_BUSY_PCT = 50


def assign_roles(
    readings: Mapping[int, ProcessReading],
    listed: Mapping[int, Process],
    memberships: Mapping[int, Membership | None],
    pinned: Collection[int],
    loader_names: Collection[str],
    earlier: Collection[Process] = (),
) -> tuple[Process, ...]:
    """Gives the `listed` processes their ranks, adds their launchers, and folds workers that are not `pinned`.

    `earlier` is the previous result.
    """
    trainers: dict[int, Process] = {}
    workers: defaultdict[int, list[Process]] = defaultdict(list)
    for pid in sorted(listed, key=lambda pid: len(readings[pid].ancestors)):
        process = listed[pid]
        parent = next((trainers[above] for above in readings[pid].ancestors if above in trainers), None)
        loader = process.name in loader_names
        inherits = parent and memberships[pid] == memberships[parent.pid] and (memberships[pid] or parent.on_gpu)
        if parent and not process.on_gpu and pid not in pinned and (loader or inherits):
            workers[parent.pid].append(replace(process, role="loader" if loader else "subprocess"))
        else:
            trainers[pid] = replace(process, role="loader") if loader else process

    launchers = _bereft(earlier, readings, trainers, memberships) | _find_launchers(readings, trainers, memberships)
    numbered = _number_the_rest((each for pid, each in trainers.items() if pid not in launchers), memberships)
    arranged = {}
    for pid, process in trainers.items():
        if membership := numbered.get(pid, memberships[pid]):
            process = replace(
                process,
                job=membership.job,
                rank=membership.rank,
                rank_inferred=membership.inferred,
                world_size=membership.world_size,
                role=process.role or membership.role,
            )
        arranged[pid] = replace(process, workers=tuple(sorted(workers[pid], key=lambda worker: worker.pid)))
    for pid, job in launchers.items():
        launcher = arranged.get(pid, readings[pid].process)
        arranged[pid] = replace(launcher, role="launcher", job=job, rank=None, rank_inferred=False, world_size=None)
    return tuple(arranged[pid] for pid in sorted(arranged))


def _bereft(
    earlier: Collection[Process],
    readings: Mapping[int, ProcessReading],
    trainers: Mapping[int, Process],
    memberships: Mapping[int, Membership | None],
) -> dict[int, str]:
    """A torchrun that srun started has a rank's variables, and would pass for one once its own ranks have ended."""
    return {
        each.pid: each.job
        for each in earlier
        if each.role == "launcher" and each.job and (now := trainers.get(each.pid)) and now.key == each.key
        if memberships[each.pid] and not (now.on_gpu or readings[each.pid].has_group_thread)
        if (now.cpu_pct or 0) < _BUSY_PCT
    }


def _find_launchers(
    readings: Mapping[int, ProcessReading],
    trainers: Mapping[int, Process],
    memberships: Mapping[int, Membership | None],
) -> dict[int, str]:
    """With their jobs. A launcher is not sampled, so any sign that a process works rules it out."""

    def only_waits(pid: int, job: str) -> bool:
        if pid not in trainers:
            return pid != 1 and not readings[pid].has_group_thread
        membership = memberships[pid]
        takes_part = membership and (membership.inferred or (membership.role and membership.job == job))
        return not (takes_part or trainers[pid].on_gpu or readings[pid].has_group_thread)

    started: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for pid, process in trainers.items():
        if (
            (membership := memberships[pid])
            and process.ppid in readings
            and memberships[process.ppid] != membership
            and not process.role
        ):
            started[process.ppid][pid] = membership.job

    launchers = {}
    for pid, children in started.items():
        job, *others = set(children.values())
        if others or all(child in started for child in children) or not only_waits(pid, job):
            continue
        # A trainer may start its own parameter server.
        if pid in trainers and all(
            membership and membership.role in SERVERS for membership in map(memberships.get, children)
        ):
            continue
        launchers[pid] = job
        process = readings[pid].process
        go_between = any(argument.startswith(_GO_BETWEENS) for argument in process.command[:6])
        if go_between and process.ppid in trainers and only_waits(process.ppid, job):
            launchers[process.ppid] = job
    return launchers


def _number_the_rest(
    trainers: Iterable[Process], memberships: Mapping[int, Membership | None]
) -> dict[int, Membership]:
    """Members without a number get one by their start, where all of them are on this host."""
    peers: defaultdict[tuple[str, str | None], list[tuple[int, Membership]]] = defaultdict(list)
    for process in sorted(trainers, key=start_order):
        if (membership := memberships[process.pid]) and not process.role:
            peers[membership.job, membership.role].append((process.pid, membership))
    return {
        pid: membership._replace(rank=rank, inferred=True)
        for members in peers.values()
        if all(membership.rank is None for _, membership in members)
        for rank, (pid, membership) in enumerate(members)
        if len(members) == membership.world_size or (membership.one_host and len(members) > 1)
    }
