"""Finds each process's job and rank. /proc shows an environment as of exec, so some follow only from the tree."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from mltop.analysis.jobs import environment
from mltop.analysis.jobs.environment import Membership, declared_membership, job_id, parse_number, rendezvous_membership
from mltop.model.process import Process
from mltop.model.readings import ProcessReading

# A process group's threads. A fork does not copy threads, so they tell a rank from a pool's or a loader's worker.
GROUP_THREADS = ("pt_gloo_runloop", "gloo_tcp_loop", "pt_nccl_watchdg", "pt_nccl_heartbt")
# mltop keeps only these variables of any environment.
VARIABLES = environment.NAMES | {"NODE_RANK", "RAY_JOB_ID", "SLURMD_NODENAME", "SLURM_TASK_PID"}
_RAY_TITLES = ("ray::RayTrainWorker", "ray::_RayTrainWorker")
_RAY_NO_JOB = ("", "ffffffff")  # a worker that was started ahead of its job


class _Candidate(NamedTuple):
    process: Process
    variables: Mapping[str, str]
    host: str
    declared: Membership | None
    in_group: bool  # it has the threads of a process group


def start_order(process: Process) -> tuple[datetime, int]:
    return process.start_time, process.pid


def host_of(process: Process, hostname: str) -> str:
    """Return what tells apart jobs that meet at the same loopback port: the host and the container."""
    return f"{hostname}/{process.owner.container or ''}"


def find_memberships(
    readings: Mapping[int, ProcessReading], listed: Mapping[int, Process], loader_names: Collection[str], hostname: str
) -> dict[int, Membership | None]:
    """Return each process's membership by PID: inferred from the process tree, or else as its environment says."""
    candidates: dict[int, _Candidate] = {}
    children: defaultdict[int, list[_Candidate]] = defaultdict(list)
    for pid in sorted(readings, key=lambda pid: len(readings[pid].ancestors)):
        process, variables = listed.get(pid, readings[pid].process), readings[pid].environment
        host = host_of(process, hostname)
        declared = _name_after_parent(declared_membership(variables, host), process, candidates.get(process.ppid))
        candidates[pid] = _Candidate(process, variables, host, declared, readings[pid].has_group_thread)
        if pid in listed and process.name not in loader_names and not readings[pid].has_loader_signals:
            children[process.ppid].append(candidates[pid])

    inferred = _infer_ray_train(candidates[pid] for pid in listed)
    for pid, candidate in candidates.items():
        if pid in inferred:
            continue
        # A rank's children inherit the variables that it set for itself. That does not make them ranks.
        if above := next(filter(None, map(inferred.get, readings[pid].ancestors)), None):
            inferred[pid] = above
        elif readings[pid].python and (own_children := children.get(pid)):
            own_children.sort(key=lambda each: start_order(each.process))
            inferred |= (
                _infer_relaunched(candidate, own_children)
                or _infer_spawned(candidate, own_children)
                or _infer_from_helpers(candidate, own_children)
            )
    return {pid: inferred.get(pid, candidate.declared) for pid, candidate in candidates.items()}


def _name_after_parent(membership: Membership | None, process: Process, parent: _Candidate | None) -> Membership | None:
    """Return the membership, with a job id made from the parent process if the environment names no job."""
    if membership is None or membership.named:
        return membership
    if parent and parent.declared and parent.declared._replace(job=membership.job) == membership:
        return parent.declared
    return membership._replace(job=job_id(membership.job, process.ppid))


def _infer_ray_train(candidates: Iterable[_Candidate]) -> dict[int, Membership]:
    """Return the ranks of Ray Train's workers, which are known by their process titles."""
    jobs: defaultdict[str, list[Process]] = defaultdict(list)
    for process, variables, host, _, _ in candidates:
        if process.command and process.command[0].startswith(_RAY_TITLES) and "RANK" not in variables:
            ray_job = variables.get("RAY_JOB_ID", "")
            jobs[job_id(host, process.ppid) if ray_job in _RAY_NO_JOB else job_id("ray", ray_job)].append(process)
    memberships: dict[int, Membership] = {}
    for job, processes in jobs.items():
        pids = {each.pid for each in processes}
        ranks = [each for each in processes if each.ppid not in pids]  # a fork keeps the title
        # Ray numbers a node's workers in the order of their GPUs.
        ranks.sort(key=lambda each: ([use.index for use in each.gpus], start_order(each)))
        memberships |= {each.pid: Membership(job, rank, inferred=True) for rank, each in enumerate(ranks)}
    return memberships


def _infer_relaunched(parent: _Candidate, children: Sequence[_Candidate]) -> dict[int, Membership]:
    """Return the ranks of a script that, as in Lightning, is local rank 0 and runs itself again for the others."""
    if not parent.process.framework or "LOCAL_RANK" in parent.variables:
        return {}
    by_rank: dict[int, _Candidate] = {}
    for child in children:
        local = parse_number(child.variables.get("LOCAL_RANK"))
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
        base, offset, certain = first.declared, max((first.declared.rank or 0) - min(by_rank), 0), True
    else:
        size = parse_number(first.variables.get("WORLD_SIZE"))
        base = rendezvous_membership(first.variables, first.host)._replace(world_size=size)
        node = parse_number(first.variables.get("NODE_RANK")) or 0
        offset, certain = node * (max(by_rank) + 1), node == 0
    memberships = {
        each.process.pid: base._replace(rank=offset + local, inferred=not certain) for local, each in by_rank.items()
    }
    return memberships | {parent.process.pid: base._replace(rank=offset, inferred=True)}


def _infer_spawned(parent: _Candidate, children: Sequence[_Candidate]) -> dict[int, Membership]:
    """Return the ranks of children that were started in rank order, as `mp.spawn` does."""
    spawned = [each for each in children if each.declared == parent.declared and _is_fork_or_spawn(each, parent)]
    ranks = [each for each in spawned if each.in_group] or _one_per_gpu(spawned)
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
        base, node = rendezvous_membership(variables, parent.host), parse_number(variables.get("NODE_RANK")) or 0
        remote_master = "MASTER_ADDR" in variables and not base.one_host
        size = max(parse_number(variables.get("WORLD_SIZE")) or 0, 0 if remote_master or node else count)
        size = size if size >= (node + 1) * count else None
        if not remote_master:
            base = base._replace(job=job_id(parent.host, *parent.process.key))
    return {
        each.process.pid: base._replace(rank=node * count + local, world_size=size, inferred=True)
        for local, each in enumerate(ranks)
    }


def _one_per_gpu(spawned: Sequence[_Candidate]) -> list[_Candidate]:
    """Return the children if each has its own GPU and a MASTER_PORT, which a sweep's processes lack.

    This finds process groups whose threads have no names.
    """
    ranks = [each for each in spawned if each.process.gpus and "MASTER_PORT" in each.variables]
    devices = {tuple((use.index, use.instance) for use in each.process.gpus) for each in ranks}
    return ranks if len(devices) == len(ranks) > 1 else []


def _infer_from_helpers(parent: _Candidate, children: Sequence[_Candidate]) -> dict[int, Membership]:
    """Return the rank of a script that sets its own variables. They show only in helpers that it starts afterwards."""
    helpers = [each for each in children if each.declared]
    memberships = {each.declared for each in helpers if each.declared}
    if parent.declared or not parent.process.framework or len(memberships) != 1:
        return {}
    if any(each.in_group or each.process.on_gpu for each in helpers):
        return {}
    if parent.in_group or all(_is_fork_or_spawn(each, parent) for each in helpers):
        return {parent.process.pid: memberships.pop()._replace(inferred=True)}
    return {}


def _is_fork_or_spawn(child: _Candidate, parent: _Candidate) -> bool:
    """Return True for a fork or a `multiprocessing` child. Some give theirs a title, such as `name::worker`."""
    command = child.process.command
    spawned = "--multiprocessing-fork" in command
    return spawned or command == parent.process.command or (bool(command) and "::" in command[0])
