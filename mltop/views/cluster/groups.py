"""The cluster's table of ranks: a row for each job and role, and under it the ranks by where they are in the code."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mltop.model.arithmetic import rounded
from mltop.model.hosts import host_ranges
from mltop.model.process import SERVERS, Process, ProcessKey
from mltop.model.rank_groups import is_rank, rank_order
from mltop.model.record import Record
from mltop.model.snapshot import Snapshot
from mltop.model.step_time import median_step_s, step_time
from mltop.model.units import duration, numbered, percent, plural, ranges, short_site
from mltop.views.bars import labelled_phase_bar
from mltop.views.cluster.heat_cells import Cell, CellGroup, rank_cell, silenced
from mltop.views.cluster.places import STILL_S, Location, Place, find_places, merge_ranks
from mltop.views.columns import Column
from mltop.views.figures import show
from mltop.views.lines import Line, clipped, dim, join, plain, width_of
from mltop.views.process_rows import short_command
from mltop.views.progress import job_parts
from mltop.views.serving import server_name

_MOST_RANKS = 100_000  # a process chooses its own WORLD_SIZE
_OFFER = "open it for its metrics"
_MOST_NAMED_HOSTS, _SHORTEST_OP = 16, 10
_NO_ANSWER = Location("no answer from the host", "warning")


class HostGroup(Record, frozen=True):
    """One host's ranks of a job and role, or its processes of no job. A chief is apart from its workers."""

    job: str | None
    role: str | None
    places: tuple[Place, ...]
    cells: tuple[Cell, ...]


class _HostPlace(NamedTuple):
    host: str
    reached: bool
    place: Place


class Group(NamedTuple):
    """The same on all hosts."""

    job: str | None
    role: str | None
    places: list[_HostPlace]
    blocks: list[tuple[Cell, ...]]  # one for each host

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def first(self) -> Process:
        return self.places[0].place.process


@dataclass
class GroupRow:
    key: tuple[str | None, str | None, Location | None]  # a group's own row has no location
    who: str
    where: Line
    time: str = ""
    hosts: tuple[str, ...] = ()
    first: tuple[str, ProcessKey] | None = None
    places: Sequence[Place] = ()  # on the hosts that answer

    @property
    def location(self) -> Location | None:
        return self.key[2]

    @cached_property
    def merged(self) -> Process | None:
        """One process with the figures of all. Like `progress`, it is worked out only for a row that is shown."""
        weights = [len(each.ranks) for each in self.places]
        return merge_ranks([each.process for each in self.places], weights) if weights else None

    @property
    def cpu_pct(self) -> float | None:
        return rounded(self.merged.cpu_pct) if self.merged else None

    @property
    def phases(self) -> dict[str, float]:
        return self.merged.profile.phases if self.merged and self.merged.profile else {}

    @cached_property
    def progress(self) -> dict[int, Line]:
        """The parts of its summary, if it is of one job."""
        count = sum(len(each.ranks) for each in self.places)
        if not (self.merged and (self.key[0] or count == 1)):
            return {}
        # The words differ only between one rank and several, but a server's figures come from all of its processes.
        processes = [each.process for each in self.places] if self.merged.server else [self.merged] * min(count, 2)
        return job_parts(processes, offer=_OFFER)


def find_host_groups(snapshot: Snapshot) -> tuple[HostGroup, ...]:
    members: defaultdict[tuple[str | None, str | None], list[Process]] = defaultdict(list)
    for process in sorted(filter(is_rank, snapshot.processes), key=rank_order):
        members[process.job, process.role if process.job and not process.server else None].append(process)
    return tuple(
        HostGroup(job, role, find_places(processes), tuple(rank_cell(snapshot.host.name, each) for each in processes))
        for (job, role), processes in members.items()
    )


def join_groups(hosts: Iterable[tuple[Snapshot, Sequence[HostGroup]]]) -> list[Group]:
    """Return the groups of all hosts. The largest job comes first, and its servers last."""
    groups: dict[tuple[str | None, str | None], Group] = {}
    sizes = Counter[str]()
    for snapshot, own in hosts:
        host, reached = snapshot.host.name, snapshot.reached
        for each in own:
            key = each.job, each.role
            group = groups.get(key) or groups.setdefault(key, Group(*key, [], []))
            group.places.extend([_HostPlace(host, reached, place) for place in each.places])
            group.blocks.append(each.cells if reached else silenced(each.cells))
            sizes[each.job or ""] += len(each.cells) if each.job else 0
    order = sorted(groups, key=lambda key: (-sizes[key[0] or ""], key[0] or "", key[1] in SERVERS, key[1] or ""))
    return [groups[key] for key in order]


def rank_sections(groups: Sequence[Group]) -> tuple[CellGroup, ...]:
    """Return the heat map's sections. A server has one for each role, since its front end and engine always differ."""
    several_jobs, sections = len({group.job for group in groups if group.job}) > 1, []
    for group in groups:
        parts = {group.role: group.blocks}
        if group.job and group.first.server:
            parts = _split_by_role(group.blocks)
        for role, blocks in parts.items():
            sections.append(CellGroup(_label(group, role, several_jobs=several_jobs), tuple(blocks)))
    return tuple(sections)


def _split_by_role(blocks: list[tuple[Cell, ...]]) -> dict[str | None, list[tuple[Cell, ...]]]:
    parts: defaultdict[str | None, list[tuple[Cell, ...]]] = defaultdict(list)
    for block in blocks:
        for role in dict.fromkeys([cell.role for cell in block]):
            parts[role].append(tuple([cell for cell in block if cell.role == role]))
    return parts


def _label(group: Group, role: str | None, *, several_jobs: bool) -> str:
    if group.job is None:
        return "no job"
    if not several_jobs:
        return role or "ranks"
    words = (server_name([group.first]) or short_command(group.first)).split() or [""]
    return f"{role or ''} {next((each for each in words if each.endswith('.py')), words[0])}".strip()


def group_rows(groups: Sequence[Group]) -> list[GroupRow]:
    """Return the table's rows. Under each group, the location with the fewest ranks comes first, as the odd one."""
    rows, last_workers = [], {group.job: group for group in groups if group.job and group.role not in SERVERS}
    for group in groups:
        rows.append(_group_row(group))
        rows += _location_rows(group)
        if group.job and last_workers.get(group.job) is group and (unseen := _unseen_ranks(group.job, groups)):
            location = Location("not seen on these hosts", "warning")
            rows.append(GroupRow((group.job, group.role, location), numbered("rank", unseen), _describe(location)))
    return rows


def _group_row(group: Group) -> GroupRow:
    command, size, processes = (
        plain(short_command(group.first)),
        group.size,
        [each.place.process for each in group.places],
    )
    if group.job is None:
        return _row(group, None, group.places, plural(size, "process"), dim("of no job"), "")
    if name := server_name(processes):
        return _row(group, None, group.places, f"{name} server", command, "")
    who = f"{size:,} {group.role}" if group.role == "ps" else plural(size, group.role or "rank")
    step = f"step {step_time(step_s)}" if (step_s := median_step_s(processes)) else ""
    return _row(group, None, group.places, who, command, step)


def _location_rows(group: Group) -> Iterator[GroupRow]:
    counts = Counter[Location]()
    for _, _, place in group.places:
        if place.location.role.startswith("phase.") and not place.location.still:
            counts[place.location] += len(place.ranks)
    usual = counts.most_common(1)[0][0] if counts else None
    places, amounts = defaultdict[Location, list[_HostPlace]](list), defaultdict[Location, list[float]](list)
    for each in group.places:
        place = each.place
        location, amount = (place.location, place.amount) if each.reached else (_NO_ANSWER, 0)
        if each.reached and place.near:
            location, amount = next((near for near in place.near if near[0] == usual), (location, amount))
        places[location].append(each)
        amounts[location] += [amount] * len(place.ranks)
    for location, found in sorted(amounts.items(), key=lambda each: len(each[1])):
        if location.still:
            time = f"for {duration(round(min(found)))}"
        else:
            time = percent(sum(found) / len(found)) if any(found) else ""
        yield _row(group, location, places[location], _name(group, places[location]), _describe(location), time)


def _describe(location: Location) -> Line:
    lead = dim("in") if location.role.startswith("phase.") else []
    return join([lead, [(location.words, location.role)]], " ")


def _row(
    group: Group, location: Location | None, places: list[_HostPlace], who: str, where: Line, time: str
) -> GroupRow:
    return GroupRow(
        (group.job, group.role, location),
        who,
        where,
        time,
        tuple(dict.fromkeys([each.host for each in places])),
        (places[0].host, places[0].place.process.key),
        [each.place for each in places if each.reached],
    )


def _name(group: Group, places: list[_HostPlace]) -> str:
    processes, size = [each.place.process for each in places], sum([len(each.place.ranks) for each in places])
    if group.job and server_name(processes):
        roles = Counter(each.role or "process" for each in processes)
        return ", ".join(plural(count, role) if count > 1 else role for role, count in roles.items())
    numbers = [rank for each in places for rank in each.place.ranks if rank is not None]
    if group.job and len(numbers) == size:
        return f"{group.role} {ranges(numbers)}" if group.role in SERVERS else numbered("rank", numbers)
    return plural(size, "process") if size > 1 else f"PID {processes[0].pid}"


def _unseen_ranks(job: str, groups: Sequence[Group]) -> list[int]:
    workers = [each for each in groups if each.job == job and each.role not in SERVERS]
    seen = {rank for group in workers for each in group.places for rank in each.place.ranks}
    size = min(workers[0].first.world_size or 0, _MOST_RANKS)
    return [] if None in seen else [rank for rank in range(size) if rank not in seen]


def _who(row: GroupRow, _: int) -> Line:
    return plain(f"  {row.who}") if row.location else [("▾ ", "dim"), (row.who, "bold")]


def _where(row: GroupRow, width: int) -> Line:
    """Return the op and the user's own line. If room is short, the op is cut."""
    site = row.location and row.location.site
    line = plain(f" {short_site(site)}") if site else []
    return clipped(row.where, max(width - width_of(line), _SHORTEST_OP)) + line


def _hosts(row: GroupRow, width: int) -> Line:
    named = host_ranges(row.hosts) if len(row.hosts) <= _MOST_NAMED_HOSTS else None
    fits = named is not None and (len(named) <= width or len(row.hosts) < 2)
    return plain(named) if named is not None and fits else dim(plural(len(row.hosts), "host"))


GROUP_COLUMNS: list[Column[GroupRow]] = [
    Column("  WHO", "", _who, 12, 0, right=False, fit_to=22, grow_to=30),
    Column(
        "WHERE",
        f"The op that takes most of their time, or the one that they have been stuck in for {STILL_S} s or more",
        _where,
        20,
        1,
        right=False,
        ideal=40,
        grow_to=60,
    ),
    Column(
        "TIME",
        "Its share of host time, or how long they have been stuck",
        lambda row, _: plain(row.time),
        4,
        2,
        fit_to=12,
    ),
    Column("HOSTS", "", _hosts, 10, 3, right=False, grow_to=20),
    Column("CPU", "", lambda row, _: show(row.cpu_pct, percent) if row.first else [], 5, 10),
    Column(
        "TIME GOES TO",
        "",
        lambda row, width: labelled_phase_bar(row.phases, width),
        26,
        11,
        right=False,
        grow_to=60,
        relevant=lambda row: row.phases,
    ),
]
