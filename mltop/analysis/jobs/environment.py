"""Reads a process's job, rank and role from its launcher's environment variables. See docs/reference/ranks.md."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from mltop.model.job import Master
from mltop.model.text import valid


class LocalRanks(NamedTuple):
    """The ranks on one host, provided that they are numbered consecutively."""

    ranks: range
    certain: bool  # False if the launcher may have dealt ranks to the hosts in turn


class Membership(NamedTuple):
    """A process's job, and its rank and role in that job."""

    job: str
    rank: int | None = None
    world_size: int | None = None
    role: str | None = None
    local_rank: str | None = None  # tells rank 0 from a torchrun that was itself given RANK=0
    one_host: bool = False  # its ranks meet at a loopback address
    named: bool = True  # False if nothing in the environment tells this job from another
    inferred: bool = False  # guessed from the process tree
    read: bool = False  # from the process's memory, where the environment says less or otherwise
    local_ranks: LocalRanks | None = None
    master: Master | None = None


Memberships = Mapping[int, Membership | None]  # by PID


class _Convention(NamedTuple):
    """One launcher's variables. In `rank`, `size` and `job_keys`, the first entry that is set counts."""

    rank: tuple[str, ...]
    size: tuple[str, ...]
    job_keys: tuple[tuple[str, ...], ...]
    condition: tuple[str, str] | None = None  # a variable and a pattern that it must match
    role: str | None = None
    per_host: tuple[str, str] | None = None  # local rank and size, where `rank` and `size` count hosts
    local: tuple[tuple[str, str], ...] = ()  # local rank and size, where `rank` and `size` count processes
    rank_optional: bool = False
    # Every process in a one-task step, such as an interactive shell, would be rank 0 of the same job.
    needs_peers: bool = False


_MASTER = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_COORDINATOR = ("JAX_COORDINATOR_ADDRESS",)
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_PMI = (("PMI_KVSNAME",), _SLURM_STEP, ("PMI_JOBID",), ("PBS_JOBID",), ("LSB_JOBID",), _MASTER, _COORDINATOR)
_DMLC = (("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"), ("DMLC_TRACKER_URI", "DMLC_TRACKER_PORT"))
_WITH_ADDRESS = (_MASTER, _COORDINATOR, *_DMLC)  # job keys whose first variable is an address
_TF_CONFIG = _Convention(("TF_CONFIG",), (), ())

# In order of precedence, the innermost launcher first: the ranks of `srun torchrun` inherit Slurm's variables.
_CONVENTIONS = (
    _Convention(
        ("RANK",),
        ("WORLD_SIZE",),
        (_MASTER, _SLURM_STEP),
        local=(("LOCAL_RANK", "LOCAL_WORLD_SIZE"), ("LOCAL_RANK", "LOCAL_SIZE")),
    ),
    _TF_CONFIG,
    _Convention((), (), _DMLC, condition=("DMLC_ROLE", "scheduler"), role="scheduler", rank_optional=True),
    _Convention(
        ("DMLC_SERVER_ID",),
        ("DMLC_NUM_SERVER",),
        _DMLC,
        condition=("DMLC_ROLE", "server"),
        role="server",
        rank_optional=True,
    ),
    _Convention(
        ("DMLC_WORKER_ID", "DMLC_TASK_ID"),
        ("DMLC_NUM_WORKER",),
        _DMLC,
        condition=("DMLC_ROLE", "worker|joint"),
        role="worker",
        per_host=("BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE"),
        rank_optional=True,
    ),
    _Convention(
        ("DMLC_TASK_ID",), ("DMLC_NUM_WORKER",), _DMLC, condition=("DMLC_TRACKER_URI", ".+"), rank_optional=True
    ),
    _Convention(
        ("OMPI_COMM_WORLD_RANK",),
        ("OMPI_COMM_WORLD_SIZE",),
        (("PMIX_NAMESPACE",), ("OMPI_MCA_ess_base_jobid",), _MASTER, _COORDINATOR),
        local=(("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),),
        needs_peers=True,
    ),
    _Convention(
        ("MV2_COMM_WORLD_RANK", "PMI_RANK"),
        ("MV2_COMM_WORLD_SIZE", "PMI_SIZE"),
        _PMI,
        local=(("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"), ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")),
        needs_peers=True,
    ),
    # A batch script has SLURM_PROCID=0 too. It has no step, and salloc's shell has one near 2**32.
    _Convention(
        ("SLURM_PROCID",),
        ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        (_SLURM_STEP,),
        condition=("SLURM_STEP_ID", r"\d{1,9}"),
        needs_peers=True,
    ),
    _Convention(("TPU_WORKER_ID",), ("TPU_WORKER_HOSTNAMES",), (("TPU_WORKER_HOSTNAMES",),), needs_peers=True),
    _Convention(("JOB_COMPLETION_INDEX",), ("WORLD_SIZE", "PET_NNODES"), (_MASTER, _COORDINATOR, ("HOSTNAME",))),
    _Convention((), (), (_COORDINATOR,), condition=("JAX_COORDINATOR_ADDRESS", ".+"), rank_optional=True),
)
# These functions extract a number, or a job's name, from variables that hold more than that.
_AS_NUMBER: dict[str, Callable[[str], str]] = {"TPU_WORKER_HOSTNAMES": lambda hosts: str(hosts.count(",") + 1)}
_AS_JOB: dict[str, Callable[[str], str]] = {
    "HOSTNAME": lambda pod: re.sub(r"-\d{1,9}(-[a-z0-9]{5})?$", "", pod),  # an indexed pod is JOB-INDEX
}

NAMES = frozenset({"LOCAL_RANK", "ROLE_NAME"}).union(
    *(
        (
            *each.rank,
            *each.size,
            *(each.condition or ())[:1],
            *(each.per_host or ()),
            *sum(each.job_keys + each.local, ()),
        )
        for each in _CONVENTIONS
    )
)
RANK_NAMES = frozenset({"LOCAL_RANK"}).union(*(each.rank for each in _CONVENTIONS))
_LOOPBACK = re.compile(r"((ip6-)?localhost(\.localdomain)?|127(\.\d+){3}|\[?::1?\]?|0\.0\.0\.0)(:\d+)?", re.IGNORECASE)
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d+)")
# torchrun's --role is free text, and must not pass for one of the roles that decide what is sampled.
_CUSTOM_ROLE = re.compile(r"(?!(default|launcher|loader|subprocess)$)[\w-]{1,32}", re.ASCII)
_TF_ROLES = {"chief": "chief", "master": "chief", "worker": "worker", "ps": "ps", "evaluator": "evaluator"}


def declared_membership(variables: Mapping[str, str], host: str) -> Membership | None:
    """Return the membership that the variables declare. `host` tells apart jobs that meet on loopback."""
    return _read_membership(tuple(variables.items()), host) if variables else None


@functools.lru_cache(maxsize=256)  # it is asked in every tick, and an environment does not change
def _read_membership(items: tuple[tuple[str, str], ...], host: str) -> Membership | None:
    variables = dict(items)
    for convention in _CONVENTIONS:
        if convention is _TF_CONFIG:
            membership = _read_tf_config(variables["TF_CONFIG"], host) if "TF_CONFIG" in variables else None
        else:
            membership = _read_convention(convention, variables, host)
        if membership:
            return membership
    return None


def rendezvous_membership(variables: Mapping[str, str], host: str) -> Membership:
    """Return a membership without a rank, in the job that meets at MASTER_ADDR."""
    return _job_membership((_MASTER,), variables, host)


def job_id(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:12]


def parse_number(text: str | None) -> int | None:
    return int(text) if text and len(text) < 10 and text.isdecimal() else None


def _read_convention(convention: _Convention, variables: Mapping[str, str], host: str) -> Membership | None:
    if convention.condition and not re.fullmatch(convention.condition[1], variables.get(convention.condition[0], "")):
        return None
    rank = _first_number(convention.rank, variables)
    if rank is None and not convention.rank_optional:
        return None
    size = _first_number(convention.size, variables)
    if convention.needs_peers and (size or 1) == 1:
        return None
    local_rank, local_size = (parse_number(variables.get(name)) for name in convention.per_host or ("", ""))
    if rank is not None and local_rank is not None and local_size:
        rank, size = rank * local_size + local_rank, size and size * local_size
    custom_role = variables.get("ROLE_NAME", "") if "TORCHELASTIC_RUN_ID" in variables else ""
    membership = _job_membership(convention.job_keys, variables, host)
    return membership._replace(
        rank=rank,
        world_size=size if size and size > (rank or 0) else None,
        role=convention.role or (custom_role if _CUSTOM_ROLE.fullmatch(custom_role) else None),
        local_rank=variables.get("LOCAL_RANK"),
        named=membership.named or not convention.needs_peers,
        local_ranks=None if rank is None else _local_ranks(convention, variables, rank, size),
    )


def _local_ranks(
    convention: _Convention, variables: Mapping[str, str], rank: int, size: int | None
) -> LocalRanks | None:
    for rank_name, size_name in convention.local:
        local_rank, local_size = parse_number(variables.get(rank_name)), parse_number(variables.get(size_name))
        if local_rank is None or not local_size:
            continue
        first = rank - local_rank
        if first < 0 or local_rank >= local_size or (size and first + local_size > size):
            return LocalRanks(range(0), certain=False)
        # torchrun numbers a host's ranks consecutively, even on unequal hosts. Trust its imitators if it adds up.
        consecutive = size_name == "LOCAL_WORLD_SIZE" and (
            "TORCHELASTIC_RUN_ID" in variables or first % local_size == 0
        )
        return LocalRanks(range(first, first + local_size), certain=consecutive or local_size == size)
    return None


def _first_number(names: Sequence[str], variables: Mapping[str, str]) -> int | None:
    texts = (_AS_NUMBER.get(name, str)(variables[name]) for name in names if name in variables)
    return next((found for found in map(parse_number, texts) if found is not None), None)


def _job_membership(keys: Sequence[tuple[str, ...]], variables: Mapping[str, str], host: str) -> Membership:
    key = next((names for names in keys if any(map(variables.get, names))), ())
    parts = [_AS_JOB.get(name, str)(variables.get(name, "")) for name in key]
    one_host = bool(parts and _LOOPBACK.fullmatch(parts[0]))
    shared = parts and parts[0] and not one_host
    master = _master(*parts) if key in _WITH_ADDRESS and parts[0] else None
    return Membership(job_id(*parts, "" if shared else host), one_host=one_host, named=bool(key), master=master)


def _master(address: str, *rest: object) -> Master:
    name, port = _split_port(address)
    known_as = None if _LOOPBACK.fullmatch(address) else valid(name.strip("[].").lower()[:255])
    return Master(known_as, job_id(port, *rest))


def _split_port(address: str) -> tuple[str, str]:
    found = _WITH_PORT.fullmatch(address)
    return (found[1], found[2]) if found else (address, "")


class _Task(msgspec.Struct):
    type: str
    index: int = 0


class _TfConfig(msgspec.Struct):
    cluster: dict[str, list[str] | dict[str, str]]
    task: _Task


@functools.lru_cache(maxsize=256)
def _read_tf_config(text: str, host: str) -> Membership | None:
    try:
        config = msgspec.json.decode(text, type=_TfConfig, strict=False)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    kind, index = config.task.type, config.task.index
    # Often only the evaluator's own copy of the cluster lists it.
    cluster = {name: tasks for name, tasks in config.cluster.items() if name != "evaluator" and tasks}
    tasks, role = config.cluster.get(kind, []), _TF_ROLES.get(kind)
    sparse = any(isinstance(each, dict) for each in config.cluster.values())
    listed = sparse or index < len(tasks) or role == "evaluator"
    if not (cluster and role and listed and 0 <= index < 10**9):
        return None

    size = len(tasks)
    if role in ("chief", "worker"):
        chiefs = len(cluster.get("chief", ())) + len(cluster.get("master", ()))
        index, size = index + (chiefs if role == "worker" else 0), chiefs + len(cluster.get("worker", ()))
    by_role = (each.values() if isinstance(each, dict) else each for _, each in sorted(cluster.items()))
    addresses = [address for each in by_role for address in each]
    one_host = all(map(_LOOPBACK.fullmatch, addresses))
    master = None if sparse else _master(addresses[0], *(_split_port(each)[1] for each in addresses))
    # In a sparse cluster, each worker lists only itself and the servers.
    shared = {name: each for name, each in cluster.items() if isinstance(each, list)} or cluster
    job = job_id(msgspec.json.encode(shared, order="sorted"), host if one_host else "")
    return Membership(job, index, size if size > index and not sparse else None, role, one_host=one_host, master=master)
