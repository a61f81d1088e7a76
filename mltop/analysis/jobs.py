"""Which processes are ranks of one job, which launched them, and which only work for another."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.process import Process
from mltop.model.readings import ProcessReading


class _Convention(NamedTuple):
    rank: str
    size: str
    job: tuple[str, ...]


# In order of precedence: the ranks of `srun torchrun` inherit their launcher's Slurm variables.
_CONVENTIONS = (
    _Convention("RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    _Convention("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    _Convention("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)
# The only part of any environment that is kept.
VARIABLES = frozenset({"LOCAL_RANK"}.union(*({each.rank, each.size, *each.job} for each in _CONVENTIONS)))
_THIS_HOST = ("localhost", "127.", "::1", "0.0.0.0")


class _Rank(NamedTuple):
    job: str
    rank: int
    world_size: int | None
    local_rank: str | None  # tells rank 0 from a torchrun that was itself given RANK=0


def arrange(
    readings: Mapping[int, ProcessReading],
    listed: Mapping[int, Process],
    pinned: Collection[int],
    loader_names: Collection[str],
    hostname: str,
) -> tuple[Process, ...]:
    """Gives the `listed` processes their ranks, adds their launchers, and folds workers that are not `pinned`."""
    ranks = {pid: _find_rank(reading, hostname) for pid, reading in readings.items()}

    trainers: dict[int, Process] = {}
    workers: defaultdict[int, list[Process]] = defaultdict(list)
    for pid in sorted(listed, key=lambda pid: len(readings[pid].ancestors)):
        process = listed[pid]
        parent = next((trainers[above] for above in readings[pid].ancestors if above in trainers), None)
        loader = process.name in loader_names
        inherits = parent and ranks[pid] == ranks[parent.pid] and (ranks[pid] or parent.gpus)
        if parent and not process.gpus and pid not in pinned and (loader or inherits):
            workers[parent.pid].append(replace(process, role="loader" if loader else "subprocess"))
        else:
            trainers[pid] = replace(process, role="loader") if loader else process

    jobs_by_parent: defaultdict[int, set[str]] = defaultdict(set)
    for pid, process in trainers.items():
        if (rank := ranks[pid]) and process.ppid in readings and ranks[process.ppid] != rank and not process.role:
            jobs_by_parent[process.ppid].add(rank.job)

    arranged = {}
    for pid, process in trainers.items():
        if rank := ranks[pid]:
            process = replace(process, job=rank.job, rank=rank.rank, world_size=rank.world_size)
        arranged[pid] = replace(process, workers=tuple(sorted(workers[pid], key=lambda worker: worker.pid)))
    for pid, jobs in jobs_by_parent.items():
        launcher = arranged.get(pid, readings[pid].process)
        children = [child for child in trainers.values() if child.ppid == pid and child.pid not in jobs_by_parent]
        if len(jobs) == 1 and children and not launcher.gpus and (pid != 1 or pid in listed):
            arranged[pid] = replace(launcher, role="launcher", job=jobs.pop(), rank=None, world_size=None)
    return tuple(arranged[pid] for pid in sorted(arranged))


def _find_rank(reading: ProcessReading, hostname: str) -> _Rank | None:
    variables = reading.environment
    for convention in _CONVENTIONS:
        rank, size = _number(variables.get(convention.rank)), _number(variables.get(convention.size))
        # Every process in a one-task Slurm step, such as an interactive shell, would be rank 0 of the same job.
        if rank is None or (convention.rank != "RANK" and (size or 1) == 1):
            continue
        parts = [variables.get(name, "") for name in convention.job]
        if not any(parts) or parts[0].startswith(_THIS_HOST):
            parts += [hostname, reading.process.owner.container or ""]
        job = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]
        return _Rank(job, rank, size, variables.get("LOCAL_RANK"))
    return None


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 10 else None
