"""A job's ranks on any number of hosts. Whatever shows or judges a job gets its processes from `group_ranks`."""

from typing import NamedTuple

from mltop.model.gpu import Gpu
from mltop.model.process import Process
from mltop.model.snapshot import Round, Snapshot

# A job's id, with the role where it has a group of its own. For a process that belongs to no job, its PID.
GroupKey = str | int


class Member(NamedTuple):
    """A process, with the snapshot of its host."""

    snapshot: Snapshot
    process: Process

    @property
    def host(self) -> str:
        return self.snapshot.host.name

    @property
    def gpus(self) -> list[Gpu]:
        """The GPUs that the process uses, without any that do not answer."""
        used = {use.index for use in self.process.gpus}
        return [gpu for gpu in self.snapshot.gpus if gpu.index in used and gpu.state == "ok"]


class RankGroup(NamedTuple):
    """The ranks of a job that step together, or one process that belongs to no job.

    Parameter servers and evaluators keep their own pace, so each such role is a group of its own.
    """

    job: str | None
    role: str | None  # None for the ranks that train
    members: list[Member]  # by rank

    @property
    def key(self) -> GroupKey:
        if self.job is None:
            return self.members[0].process.pid
        return f"{self.job}/{self.role}" if self.role else self.job

    @property
    def processes(self) -> list[Process]:
        return [each.process for each in self.members]


def group_ranks(snapshots: Round, *, whole_servers: bool = False) -> list[RankGroup]:
    """Return the groups in the order in which they are first listed. Launchers and loader workers are in none.

    With `whole_servers`, an inference server is one group, whatever roles its processes have.
    """
    groups: dict[object, RankGroup] = {}
    for snapshot in snapshots:
        for process in filter(is_rank, snapshot.processes):
            is_apart = process.role not in ("chief", "worker") and not (whole_servers and process.server)
            role = process.role if process.job and is_apart else None
            key = (process.job, role) if process.job else (snapshot.host.name, process.pid)
            group = groups.get(key) or groups.setdefault(key, RankGroup(process.job, role, []))
            group.members.append(Member(snapshot, process))
    for group in groups.values():
        if group.job:
            group.members.sort(key=lambda each: rank_order(each.process))
    return list(groups.values())


def is_rank(process: Process) -> bool:
    """Return whether the process does a job's work, alone or with others."""
    return process.role not in ("launcher", "loader")


def rank_order(process: Process) -> tuple[int, int]:
    return process.rank or 0, process.pid
