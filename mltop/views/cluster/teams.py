"""The processes of all hosts, by job and role."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mltop.model.process import SERVERS, Process
from mltop.model.snapshot import Round, Snapshot


class Member(NamedTuple):
    host: str
    process: Process
    reached: bool  # or else its figures are old


class Team(NamedTuple):
    job: str | None  # None for all the processes that belong to no job
    role: str | None
    members: list[Member]


def working(snapshot: Snapshot) -> Iterator[Process]:
    return (each for each in snapshot.processes if each.role not in ("launcher", "loader"))


def find_teams(snapshots: Round) -> list[Team]:
    """The largest job first. Within a job, those that serve come last."""
    teams: defaultdict[tuple[str | None, str | None], list[Member]] = defaultdict(list)
    sizes: defaultdict[str | None, int] = defaultdict(int)
    for snapshot in snapshots:
        host, reached = snapshot.host.name, snapshot.reached
        for process in sorted(working(snapshot), key=lambda each: (each.rank or 0, each.pid)):
            teams[process.job, process.role if process.job else None].append(Member(host, process, reached))
            sizes[process.job] += bool(process.job)
    order = sorted(teams, key=lambda key: (-sizes[key[0]], key[0] or "", key[1] in SERVERS, key[1] or ""))
    return [Team(job, role, teams[job, role]) for job, role in order]


def mean_phases(processes: Iterable[Process]) -> dict[str, float]:
    shares = [each.profile.phases for each in processes if each.profile]
    return {phase: sum([each.get(phase, 0) for each in shares]) / len(shares) for phase in shares[0]} if shares else {}
