"""Each process's place in its job. /proc shows an environment as it was at exec, so some follow only from the tree."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from mltop.analysis.jobs import environment as launchers
from mltop.analysis.jobs.environment import Membership, declared_membership, job_name, number, rendezvous
from mltop.model.process import Process
from mltop.model.readings import ProcessReading

# A process group's threads. A fork does not copy threads, so they tell a rank from a pool's or a loader's worker.
GROUP_THREADS = ("pt_gloo_runloop", "gloo_tcp_loop", "pt_nccl_watchdg", "pt_nccl_heartbt")
# The only part of any environment that is kept.
VARIABLES = launchers.NAMES | {"NODE_RANK", "RAY_JOB_ID", "SLURMD_NODENAME", "SLURM_TASK_PID"}
_RAY_TITLES = ("ray::RayTrainWorker", "ray::_RayTrainWorker")
_RAY_NO_JOB = ("", "ffffffff")  # a worker that was started ahead of its job


class _Member(NamedTuple):
    process: Process
    variables: Mapping[str, str]
    host: str
    declared: Membership | None
    in_group: bool


def start_order(process: Process) -> tuple[datetime, int]:
    return process.start_time, process.pid


def find_memberships(
    readings: Mapping[int, ProcessReading], listed: Mapping[int, Process], loader_names: Collection[str], hostname: str
) -> dict[int, Membership | None]:
    members: dict[int, _Member] = {}
    children: defaultdict[int, list[_Member]] = defaultdict(list)
    for pid in sorted(readings, key=lambda pid: len(readings[pid].ancestors)):
        process, variables = listed.get(pid, readings[pid].process), readings[pid].environment
        host = f"{hostname}/{process.owner.container or ''}"
        declared = _with_origin(declared_membership(variables, host), process, members.get(process.ppid))
        members[pid] = _Member(process, variables, host, declared, readings[pid].has_group_thread)
        if pid in listed and process.name not in loader_names:
            children[process.ppid].append(members[pid])

    guessed = _ray_train(members[pid] for pid in listed)
    for pid, member in members.items():
        if pid in guessed:
            continue
        # What a rank starts inherits the variables that the rank gave itself, and is no rank for that.
        if above := next((guessed[each] for each in readings[pid].ancestors if each in guessed), None):
            guessed[pid] = above
        elif readings[pid].python and (family := children.get(pid)):
            family.sort(key=lambda each: start_order(each.process))
            guessed |= _led_by_parent(member, family) or _spawned(member, family) or _set_by_parent(member, family)
    return {pid: guessed.get(pid, member.declared) for pid, member in members.items()}


def _with_origin(membership: Membership | None, process: Process, parent: _Member | None) -> Membership | None:
    """Where nothing names a job, the process that started its ranks does."""
    if membership is None or membership.named:
        return membership
    if parent and parent.declared and parent.declared._replace(job=membership.job) == membership:
        return parent.declared
    return membership._replace(job=job_name(membership.job, process.ppid))


def _ray_train(members: Iterable[_Member]) -> dict[int, Membership]:
    jobs: defaultdict[str, list[Process]] = defaultdict(list)
    for process, variables, host, *_ in members:
        if process.command and process.command[0].startswith(_RAY_TITLES) and "RANK" not in variables:
            ray_job = variables.get("RAY_JOB_ID", "")
            jobs[job_name(host, process.ppid) if ray_job in _RAY_NO_JOB else job_name("ray", ray_job)].append(process)
    memberships: dict[int, Membership] = {}
    for job, processes in jobs.items():
        pids = {each.pid for each in processes}
        ranks = [each for each in processes if each.ppid not in pids]  # a fork keeps the title
        # Ray numbers a node's workers in the order of their GPUs.
        ranks.sort(key=lambda each: ([use.index for use in each.gpus], start_order(each)))
        memberships |= {each.pid: Membership(job, rank, inferred=True) for rank, each in enumerate(ranks)}
    return memberships


def _led_by_parent(parent: _Member, children: Sequence[_Member]) -> dict[int, Membership]:
    """As in Lightning: the script runs itself again for local ranks 1 and up, and goes on as local rank 0."""
    if not parent.process.framework or "LOCAL_RANK" in parent.variables:
        return {}
    by_rank: dict[int, _Member] = {}
    for child in children:
        local = number(child.variables.get("LOCAL_RANK"))
        own_rank = child.variables.get("RANK") != parent.variables.get("RANK")
        if local and (parent.in_group if own_rank else "NODE_RANK" in child.variables):
            by_rank.setdefault(local, child)
    if not by_rank:
        return {}
    first = by_rank[min(by_rank)]
    # The parent's helpers have LOCAL_RANK=0 too, but run something else.
    if any(
        each.variables.get("LOCAL_RANK") == "0" and each.process.command == first.process.command for each in children
    ):
        return {}

    if first.declared and first.variables.get("RANK") != parent.variables.get("RANK"):
        base, offset, sure = first.declared, max((first.declared.rank or 0) - min(by_rank), 0), True
    else:
        base = rendezvous(first.variables, first.host)._replace(world_size=number(first.variables.get("WORLD_SIZE")))
        node = number(first.variables.get("NODE_RANK")) or 0
        offset, sure = node * (max(by_rank) + 1), node == 0
    memberships = {
        each.process.pid: base._replace(rank=offset + local, inferred=not sure) for local, each in by_rank.items()
    }
    return memberships | {parent.process.pid: base._replace(rank=offset, inferred=True)}


def _spawned(parent: _Member, children: Sequence[_Member]) -> dict[int, Membership]:
    """As with `mp.spawn`, which starts its ranks in order."""
    offspring = [each for each in children if each.declared == parent.declared and _is_offspring(each, parent)]
    ranks = [each for each in offspring if each.in_group] or _one_per_gpu(offspring)
    if parent.in_group and ranks:
        if parent.declared:
            return {}  # a rank's helper can have a group of its own, as for saving checkpoints
        ranks.insert(0, parent)
    if len(ranks) < (1 if parent.declared and not parent.process.on_gpu else 2):
        return {}

    count, variables = len(ranks), ranks[-1].variables
    if parent.declared:
        # The launcher outside started one process on each node.
        base, node = parent.declared, parent.declared.rank or 0
        size = base.world_size and base.world_size * count
    else:
        base, node = rendezvous(variables, parent.host), number(variables.get("NODE_RANK")) or 0
        elsewhere = "MASTER_ADDR" in variables and not base.one_host
        size = max(number(variables.get("WORLD_SIZE")) or 0, 0 if elsewhere or node else count)
        size = size if size >= (node + 1) * count else None
        if not elsewhere:
            base = base._replace(job=job_name(parent.host, *parent.process.key))
    return {
        each.process.pid: base._replace(rank=node * count + local, world_size=size, inferred=True)
        for local, each in enumerate(ranks)
    }


def _one_per_gpu(offspring: Sequence[_Member]) -> list[_Member]:
    """For groups whose threads have no names. A sweep has a process on each GPU too, but no port to meet at."""
    ranks = [each for each in offspring if each.process.gpus and "MASTER_PORT" in each.variables]
    devices = {tuple((use.index, use.instance) for use in each.process.gpus) for each in ranks}
    return ranks if len(devices) == len(ranks) > 1 else []


def _set_by_parent(parent: _Member, children: Sequence[_Member]) -> dict[int, Membership]:
    """A script that sets its own variables shows them only in the helpers that it starts afterwards."""
    helpers = [each for each in children if each.declared]
    memberships = {each.declared for each in helpers if each.declared}
    if parent.declared or not parent.process.framework or len(memberships) != 1:
        return {}
    if any(each.in_group or each.process.on_gpu for each in helpers):
        return {}
    if parent.in_group or all(_is_offspring(each, parent) for each in helpers):
        return {parent.process.pid: memberships.pop()._replace(inferred=True)}
    return {}


def _is_offspring(child: _Member, parent: _Member) -> bool:
    """Forked or started by `multiprocessing`. Inference servers retitle theirs, as in `sglang::scheduler`."""
    command = child.process.command
    spawned = "--multiprocessing-fork" in command
    return spawned or command == parent.process.command or (bool(command) and "::" in command[0])
