"""`rank_lost` and `stalled` across hosts."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from mltop.diagnosis import standing
from mltop.diagnosis.activity import PEER_WAITS, current_op
from mltop.diagnosis.cluster.crew import Crew, Seated, subject
from mltop.diagnosis.cluster.facts import LOCK_WAIT
from mltop.diagnosis.device import figure
from mltop.diagnosis.stalls import LOST_S, least_stall_s
from mltop.diagnosis.standing import Stand
from mltop.diagnosis.team import Suspect
from mltop.diagnosis.words import WITH_STACKS, inside, others_wait
from mltop.model.finding import Finding
from mltop.model.hosts import host_ranges
from mltop.model.profile import Op
from mltop.model.units import duration, numbered, plural

_PATIENCE = "Nothing, if that work is meant to be done alone. The others go on when it joins them."
_HOST_DOWN = (
    "If that host is down, the job cannot go on, and holds its resources until a timeout. Restart it elsewhere."
)


def check_standstill(crew: Crew) -> Iterator[Suspect]:
    """A job stands still when all of its ranks do."""
    stopped = [each for each in crew.members if each.facts.stopped_s >= min(LOST_S, crew.window_s / 2)]
    rest = [each for each in crew.members if each.facts.stopped_s < min(LOST_S, crew.window_s / 2)]
    if not rest or any(each.facts.still_s is None for each in rest):
        return
    still_s = min(each.facts.still_s or 0 for each in rest)
    if found := _find_lost(crew, stopped, rest, still_s):
        stands = _stands(crew)
        odd = [each for each in stands if each.process.halted]
        places = standing.list_places(stands, odd, found.finding.host)
        yield found._replace(finding=replace(found.finding, places=places))
    elif not crew.serves and (found := _find_stalled(crew, still_s)):
        yield found


def reconsider(crew: Crew, finding: Finding) -> Finding | None:
    """A host whose ranks all wait for peers takes that for a stall, though one elsewhere may be at work."""
    here = crew.by_host.get(finding.host, [])
    ops = [op for each in here if (op := current_op(each.process))]
    if any(op.phase not in PEER_WAITS for op in ops) or any(each.facts.stopped_s for each in here):
        return finding
    if crew.serves or all(each.facts.still_s is None for each in here):  # or that host has moved on since
        return None
    if not crew.at_work:
        return finding
    summary = f"Its ranks wait for their peers. {crew.at_work}"
    return replace(finding, severity="info", summary=summary, advice=_PATIENCE)


def _find_lost(crew: Crew, stopped: Sequence[Seated], rest: Sequence[Seated], still_s: float) -> Suspect | None:
    ops = [op for each in rest if (op := current_op(each.process))]
    if not (standing.may_wait_for_peers(ops) or (crew.serves and crew.whole)):
        return None
    waiting = f"{subject(rest, 'has', 'have')} waited for {duration(still_s)}{f' {inside(ops[0])}' if ops else ''}."
    evidence = [*figure("stacks unchanged for" if ops else "no work for", still_s, "s")]
    if stopped:
        summary = f"{subject(stopped, 'is', 'are')} stopped, by a signal or a debugger. {waiting}"
        pids = " ".join(str(each.process.pid) for each in stopped if each.host == stopped[0].host)
        advice = f"To resume, quit the debugger or run on {stopped[0].host}: kill -CONT {pids}"
        op = current_op(stopped[0].process)
        return crew.suspect("rank_lost", "critical", summary, advice, evidence, stopped, op, still_s)

    silent = crew.silent_hosts
    stalled = any(each.kind == "stalled" for each in crew.local)
    known = (each for each in crew.local if each.kind == "rank_lost" and not each.pids)
    seats = {**crew.seats, **{rank: each.host for each in known for rank in each.ranks}}
    lost = [rank for rank in crew.unseen if rank in seats and crew.hosts[seats[rank]].reached]
    hosts = [seats[rank] for rank in lost]
    # Workers that serve a chief look idle when it has gone.
    abandoned = crew.serves and still_s >= least_stall_s(crew.window_s, 0)
    if not lost and crew.whole and not silent and (stalled or abandoned):
        lost, hosts = crew.unseen, _short_of_ranks(crew)
    if lost:
        where = f" on {host_ranges(hosts)}" if hosts else ""
        summary, advice = (
            f"{numbered('Rank', lost)}{where} {'have' if lost[1:] else 'has'} exited. {waiting}",
            standing.AFTER_EXIT,
        )
    elif crew.unseen and silent and stalled and all(op.phase in PEER_WAITS for op in ops):
        lost = crew.unseen
        hosts = list(dict.fromkeys(crew.seats[rank] for rank in lost if rank in crew.seats)) or silent
        down = f"{host_ranges(hosts)} {'do' if hosts[1:] else 'does'} not answer"
        out_of_sight = f"{numbered('Rank', lost)} cannot be seen, and {down}"
        summary, advice = f"{out_of_sight}. {waiting}", _HOST_DOWN
    else:
        return None
    found = crew.suspect("rank_lost", "critical", summary, advice, evidence, (), seen_s=still_s)
    names = tuple(dict.fromkeys(hosts)) or found.finding.hosts
    return found._replace(finding=replace(found.finding, host=names[0], hosts=names, ranks=tuple(lost)))


def _short_of_ranks(crew: Crew) -> list[str]:
    """The hosts with fewer than the others, if that accounts for all that are missing."""
    most = max(map(len, crew.by_host.values()))
    short = {name: most - len(crew.by_host.get(name, ())) for name in crew.hosts}
    return [name for name, count in short.items() if count] if sum(short.values()) == len(crew.unseen) else []


def _stands(crew: Crew) -> list[Stand]:
    return [
        Stand(each, current_op(each), facts.gpu_util_pct, facts.waits_in, host) for each, facts, host in crew.members
    ]


def _find_stalled(crew: Crew, still_s: float) -> Suspect | None:
    members, stands = crew.members, _stands(crew)
    local = [each for each in crew.local if each.kind == "stalled"]
    odd = standing.find_odd(stands) or _find_odd_in_kernel(stands)
    step_s = max(each.facts.step_s or 0 for each in members)
    # No host calls it a stall without stacks or a spinning GPU, but the difference between ranks gives it away.
    blind = not any(each.op for each in stands)
    if not local and not (odd and blind and still_s >= least_stall_s(crew.window_s, step_s)):
        return None
    seated = {id(each.process): each for each in members}
    causes = [seated[id(each.process)] for each in odd] or members
    first = (odd or stands)[0]
    op = first.op if odd or len(standing.group(stands)) == 1 else None
    own = next((each for each in local if each.host == first.host), None)
    if odd and own and own.severity == "info":
        severity = "info"
    else:
        severity = max(local, key=lambda each: each.seriousness).severity if local else "warning"

    summary = _summary(crew, causes if odd else (), op or first.waits_in, still_s, blind=blind)
    look = WITH_STACKS if blind else f"On {first.host}, `mltop --pid {first.process.pid}` shows its whole stack."
    advice = standing.advise(first, op, look, odd=bool(odd)) or standing.suggest_mismatch(first.process)
    if crew.unseen and not odd:
        advice = (
            f"{numbered('Rank', crew.unseen)} went unseen, on another host or gone. The cause may be there. {advice}"
        )
    if op and op.phase == "data" and (in_worker := causes[0].facts.in_worker):
        summary, op = f"{summary} A loader worker is {inside(in_worker)}.", in_worker
    shown = own or next(iter(local), None)
    evidence = shown.evidence if shown else tuple(figure("no work for", still_s, "s"))
    found = crew.suspect("stalled", severity, summary, advice, evidence, causes, op, still_s)
    return found._replace(finding=replace(found.finding, places=standing.list_places(stands, odd, first.host)))


def _find_odd_in_kernel(stands: Sequence[Stand]) -> list[Stand]:
    """Without stacks. Those that wait for a peer do so on a lock."""
    if any(each.op for each in stands):
        return []
    odd = [
        each for each in stands if each.process.state == "disk-sleep" or LOCK_WAIT not in (each.waits_in or LOCK_WAIT)
    ]
    return odd if len(odd) <= len(stands) / 2 else []


def _summary(crew: Crew, odd: Sequence[Seated], place: Op | str | None, still_s: float, *, blind: bool) -> str:
    lasted, count = duration(still_s), len(crew.members)
    if odd:
        where = f" {inside(place)}" if isinstance(place, Op) else f", in the kernel's {place}" if place else ""
        waiting = others_wait(count - len(odd), "them" if odd[1:] else "it")
        return f"{subject(odd, 'has', 'have')} been stuck for {lasted}{where}. {waiting}"
    everyone = subject(crew.members, "has", "have")
    if not crew.unseen:
        everyone = f"{'Both' if count == 2 else f'All {count}'} ranks on {plural(len(crew.by_host), 'host')} have"
    if isinstance(place, Op):
        return f"{everyone} been stuck for {lasted}{', all alike' * (count > 1)} {inside(place)}."
    if blind:
        return f"{everyone} shown no work for {lasted}, though their GPUs read as utilized."
    return f"{everyone} been stuck for {lasted}, waiting in different places."
