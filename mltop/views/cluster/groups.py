"""Each team, and its ranks grouped by where they are in the code."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from mltop.model.arithmetic import mean
from mltop.model.hosts import host_ranges
from mltop.model.process import SERVERS, Process, ProcessKey
from mltop.model.profile import Op
from mltop.model.shares import margin
from mltop.model.units import duration, estimate, numbered, percent, plural, ranges, short_site
from mltop.views.bars import labelled_phase_bar
from mltop.views.cluster.teams import Member, Team, mean_phases
from mltop.views.columns import Column
from mltop.views.figures import show
from mltop.views.lines import Line, clipped, dim, join, plain, width_of
from mltop.views.process_rows import short_command

_STILL_S = 5  # from here on a rank is where it stands, and not where most of its time went
_MOST_RANKS = 100_000  # a process chooses its own WORLD_SIZE
_MOST_NAMED_HOSTS, _SHORTEST_OP = 16, 10


class Place(NamedTuple):
    words: str
    role: str = ""
    site: str | None = None
    still: bool = False


class GroupRow(NamedTuple):
    key: tuple[str | None, str | None, Place | None]  # a team's own row has no place
    who: str
    where: Line
    time: str = ""
    hosts: tuple[str, ...] = ()
    first: tuple[str, ProcessKey] | None = None
    cpu_pct: float | None = None
    phases: dict[str, float] = {}  # noqa: RUF012 (never changed)


def group_rows(teams: Sequence[Team]) -> list[GroupRow]:
    """Under each team, the smallest group comes first, as it is the odd one."""
    rows, last_workers = [], {team.job: team for team in teams if team.job and team.role not in SERVERS}
    for team in teams:
        rows.append(_team_row(team))
        rows += _groups(team)
        if team.job and last_workers.get(team.job) is team and (unseen := _unseen(team.job, teams)):
            place = Place("not seen on these hosts", "warning")
            rows.append(GroupRow((team.job, team.role, place), numbered("rank", unseen), _describe(place)))
    return rows


def _team_row(team: Team) -> GroupRow:
    processes = [each.process for each in team.members]
    if team.job is None:
        return _row(team, None, team.members, plural(len(processes), "process"), dim("of no job"), "")
    who = f"{len(processes):,} {team.role}" if team.role == "ps" else plural(len(processes), team.role or "rank")
    steps = [each.profile.step_s for each in processes if each.profile and each.profile.step_s]
    step = f"step {estimate(median(steps))}" if steps else ""
    return _row(team, None, team.members, who, plain(short_command(processes[0])), step)


def _groups(team: Team) -> Iterator[GroupRow]:
    profiles = (each.process.profile for each in team.members)
    largest = Counter((each.ops[0].name, each.ops[0].site) for each in profiles if each and each.ops)
    usual = largest.most_common(1)[0][0] if largest else None
    groups: defaultdict[Place, list[tuple[Member, float]]] = defaultdict(list)
    for member in team.members:
        place, amount = _locate(member, usual)
        groups[place].append((member, amount))
    for place, found in sorted(groups.items(), key=lambda each: len(each[1])):
        members, amounts = [each for each, _ in found], [amount for _, amount in found]
        if place.still:
            time = f"for {duration(round(min(amounts)))}"
        else:
            time = percent(sum(amounts) / len(amounts)) if any(amounts) else ""
        yield _row(team, place, members, _name(team, [each.process for each in members]), _describe(place), time)


def _locate(member: Member, usual: tuple[str, str | None] | None) -> tuple[Place, float]:
    """With its share of time there, or for how long it has stood still."""
    process, profile = member.process, member.process.profile
    if not member.reached:
        return Place("no answer from the host", "warning"), 0
    if process.state == "stopped":
        return Place("stopped by a signal", "warning"), 0
    if profile is None or not profile.ops:
        state = "sampling…" if process.profile_state in ("pending", "ok") else "not sampled"
        return Place((process.profile_detail or state).partition(". ")[0], "dim"), 0
    if profile.current_op and profile.unchanged_s >= _STILL_S:
        return _place(profile.current_op)._replace(still=True), profile.unchanged_s
    top = profile.ops[0]
    if (top.name, top.site) != usual:  # sampling error alone must not split a team
        near = (op for op in profile.ops if top.pct - op.pct <= margin(profile, top.pct))
        top = next((op for op in near if (op.name, op.site) == usual), top)
    return _place(top), top.pct


def _place(op: Op) -> Place:
    return Place(op.name, f"phase.{op.phase}", op.site)


def _describe(place: Place) -> Line:
    lead = dim("in") if place.role.startswith("phase.") else []
    return join([lead, [(place.words, place.role)]], " ")


def _row(team: Team, place: Place | None, members: list[Member], who: str, where: Line, time: str) -> GroupRow:
    current = [each.process for each in members if each.reached]
    return GroupRow(
        (team.job, team.role, place),
        who,
        where,
        time,
        tuple(dict.fromkeys([each.host for each in members])),
        (members[0].host, members[0].process.key),
        mean([each.cpu_pct for each in current]),
        mean_phases(current),
    )


def _name(team: Team, processes: list[Process]) -> str:
    numbers = [each.rank for each in processes if each.rank is not None]
    if team.job and len(numbers) == len(processes):
        return f"{team.role} {ranges(numbers)}" if team.role in SERVERS else numbered("rank", numbers)
    return plural(len(processes), "process") if processes[1:] else f"PID {processes[0].pid}"


def _unseen(job: str, teams: Sequence[Team]) -> list[int]:
    processes = [
        each.process for team in teams if team.job == job and team.role not in SERVERS for each in team.members
    ]
    seen = {each.rank for each in processes}
    return [] if None in seen else [n for n in range(min(processes[0].world_size or 0, _MOST_RANKS)) if n not in seen]


def _who(row: GroupRow, _: int) -> Line:
    return plain(f"  {row.who}") if row.key[2] else [("▾ ", "dim"), (row.who, "bold")]


def _where(row: GroupRow, width: int) -> Line:
    """The op gives way to the user's own line."""
    site = row.key[2] and row.key[2].site
    line = plain(f" {short_site(site)}") if site else []
    return clipped(row.where, max(width - width_of(line), _SHORTEST_OP)) + line


def _hosts(row: GroupRow, width: int) -> Line:
    named = host_ranges(row.hosts) if len(row.hosts) <= _MOST_NAMED_HOSTS else None
    fits = named is not None and (len(named) <= width or not row.hosts[1:])
    return plain(named) if named is not None and fits else dim(plural(len(row.hosts), "host"))


GROUP_COLUMNS: list[Column[GroupRow]] = [
    Column("  WHO", "", _who, 12, 0, right=False, fit_to=22, grow_to=30),
    Column(
        "WHERE",
        f"The op that takes most of their time, or the one that they have stood in for {_STILL_S} s or more",
        _where,
        20,
        1,
        right=False,
        ideal=40,
        grow_to=60,
    ),
    Column(
        "TIME", "Its share of host time, or how long they have stood", lambda row, _: plain(row.time), 4, 2, fit_to=12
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
