"""`straggler`: the rank that waits least."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median_high

from mltop.diagnosis.device import Device, figure, together
from mltop.diagnosis.peers import NOTABLE_POINTS, Rank, Reaches, Verdict, is_peer_wait, one_wait, ranks_of
from mltop.diagnosis.slower_gpu import find_slower_gpu
from mltop.diagnosis.team import SHORTEST_WINDOW_S, Suspect, Team
from mltop.diagnosis.words import PHASE_WORDS, WITH_STACKS, at, others_wait, subject, their
from mltop.model.profile import PAUSES, Op, Profile
from mltop.model.shares import MODEL, by_site, margin, recurring_share, share, top_hook

_GAP_POINTS, _UTIL_GAP_POINTS, _PAUSE_POINTS = 17, 20, 10
_UNSEEN_GAP_POINTS = 30  # where it is unknown whether the GPU runs dry
UP_THE_JOB = "up the job"
_MOST_COMPARED = 64
_HOST_PHASES = ("data", "logging", "other", "idle")
_ADVICE = {
    "logging": "The other ranks do not log that much. Log less often, or from a background thread.",
    "other": "The other ranks spend less time on that line. Find what differs, or spread that work.",
}
_WAITS = "It uses little CPU on that line. Find what it waits for there, and the other ranks do not."
_MORE_WORK = (
    "It has more to compute, or a slower core. Check that batches are equal in size and length across ranks, and that "
    "nothing else uses its CPUs."
)


def check_straggler(team: Team) -> Iterator[Suspect]:
    if len(team.members) < 2 or team.watched_s < SHORTEST_WINDOW_S or team.is_pipeline:
        return
    past, window_s = team.scene.past.processes, team.scene.window_s
    if any(moment.stopped for each in team.members for moment in past[each.key].last(window_s)):
        return  # its samples from that time show only where it happened to stop
    if found := find_straggler(ranks_of(team), functools.partial(team.reaches, "straggler"), window_s):
        causes = [each for each in team.members if any(each is rank.process for rank in found.causes)]
        summary = holds_up(subject(causes, "holds", "hold"), found, len(team.members))
        yield team.suspect("straggler", found.severity, summary, found.advice, found.evidence, causes, found.op)


def find_straggler(ranks: Sequence[Rank], reaches: Reaches, window_s: float) -> Verdict | None:
    """Takes time in proportion to the number of ranks."""
    if _one_pauses([each.profile for each in ranks if each.profile]):
        return None
    if any(each.process.halted for each in ranks):
        return None
    gaps = _late_hosts(ranks, reaches)
    return _judge_host(ranks, gaps, window_s) if gaps else find_slower_gpu(ranks, reaches)


def holds_up(who: str, found: Verdict, rank_count: int) -> str:
    waiting = others_wait(rank_count - len(found.causes), "them" if found.causes[1:] else "it")
    return f"{who} {UP_THE_JOB}{found.reason}. {waiting}"


def _one_pauses(profiles: Sequence[Profile]) -> bool:
    """As when rank 0 evaluates or saves."""
    shares = [share(each, *PAUSES) for each in profiles]
    return bool(shares) and max(shares) - min(shares) >= _PAUSE_POINTS


def _late_hosts(ranks: Sequence[Rank], reaches: Reaches) -> dict[int, float]:
    """By place in `ranks`, the share of the time that the others wait for it."""

    def below_usual(value: Callable[[Rank], float | None]) -> dict[int, float]:
        known = {place: found for place, rank in enumerate(ranks) if (found := value(rank)) is not None}
        usual = median_high(known.values()) if known else 0
        return {place: usual - found for place, found in known.items()}

    if on_cpu := all(rank.device is None for rank in ranks):
        host = below_usual(lambda rank: rank.peer_wait_pct if rank.profile else None)
        # Backward is work too. CPU time tells how much of it, where that is known.
        asleep = below_usual(
            lambda rank: share(rank.profile, "communication") + rank.blocked_pct if rank.profile else None
        )
        host = {place: max(gap, asleep[place]) if gap > 0 else gap for place, gap in host.items()}
    else:
        host = below_usual(lambda rank: 100 - _host_work_pct(rank.profile) if rank.profile else None)
    # The GPU of a rank that is late runs dry, while those of the others spin in the collective.
    util = below_usual(lambda rank: rank.device and rank.device.util_pct)
    gaps = {}
    for place, rank in enumerate(ranks):
        if reaches(util.get(place, 0), _UTIL_GAP_POINTS):
            gaps[place] = util[place]
        elif rank.profile and reaches(host[place], _GAP_POINTS):
            gap = host[place] - one_wait(rank, ranks) * on_cpu - math.sqrt(2) * margin(rank.profile, 50)
            if reaches(gap, _least_host_gap(rank.device)):
                gaps[place] = host[place]
    if not 0 < len(gaps) < len(ranks):
        return {}
    held_back = _holds_back([rank for place, rank in enumerate(ranks) if place not in gaps])
    return {place: gap for place, gap in gaps.items() if held_back(ranks[place])}


def _host_work_pct(profile: Profile) -> float:
    """Returns the share of time that cannot be a wait for the GPU: host phases, and the slowest backward hook."""
    hook = top_hook(profile)
    return share(profile, *_HOST_PHASES) + (hook.pct if hook else 0)


def _least_host_gap(device: Device | None) -> float:
    """Returns how much more host work than its peers makes a rank late: infinity while its GPU stays busy."""
    if device is None or device.hollow:
        return _GAP_POINTS
    if device.idle_pct is None:
        return _UNSEEN_GAP_POINTS
    # An assumed device is the mean of all ranks' GPUs, in which the idle time of one is spread over all.
    idle_pct = device.idle_pct * (len(device.gpus) if device.assumed else 1)
    return _GAP_POINTS if idle_pct >= _GAP_POINTS else math.inf


def _holds_back(peers: Sequence[Rank]) -> Callable[[Rank], bool]:
    """Ranks that step together get the same work done. Independent ones do not wait for the slowest."""

    def own_work(rank: Rank, profile: Profile) -> float:
        return share(profile, *MODEL, "communication") - rank.peer_wait_pct

    theirs = _their_device(_some(peers))
    theirs_pct = min((own_work(each, each.profile) for each in peers if each.profile), default=0)

    def held_back(rank: Rank) -> bool:
        if rank.device:
            own, other = rank.device.memory_pct, theirs.memory_pct
            return theirs.hollow or own is None or other is None or other <= 1.2 * own + 3
        profile = rank.profile
        return profile is not None and theirs_pct <= 1.2 * own_work(rank, profile) + 3 + profile.margin_pct

    return held_back


def _some(peers: Sequence[Rank]) -> Sequence[Rank]:
    """Enough to stand for them all."""
    return peers[:: len(peers) // _MOST_COMPARED + 1]


def _their_device(peers: Sequence[Rank]) -> Device:
    return together([each.device for each in peers if each.device] or [Device(())])


def _judge_host(ranks: Sequence[Rank], gaps: dict[int, float], window_s: float) -> Verdict | None:
    causes = [ranks[place] for place in sorted(gaps, key=lambda place: -gaps[place])]
    worst, gap, whose = causes[0], max(gaps.values()), their([each.process for each in causes])
    peers = _some([rank for place, rank in enumerate(ranks) if place not in gaps])
    theirs = [rank.profile for rank in peers if rank.profile]
    evidence = [*figure("time that the others wait", gap, "pct")]
    op = _excess(worst.profile, theirs, on_cpu=worst.device is None) if worst.profile else None
    severity, advice, reason = "warning", _MORE_WORK, ""
    if worst.profile and op:
        pct, what = share(worst.profile, op.phase), PHASE_WORDS.get(op.phase, op.phase)
        if op.phase == "logging" and worst.process.rank == 0:
            return None  # rank 0 logs by design, and `logging_bound` says when that is too much
        if op.phase in _HOST_PHASES and recurring_share(worst.profile, op.phase) < _GAP_POINTS / 2:
            # No step has come since, or it was one pause. Rank 0 often prepares data while the others wait.
            waited_s = min((each.unchanged_s for each in theirs), default=0)
            if waited_s < 0.75 * window_s:
                return None
            severity = "info" if worst.process.rank == 0 else "warning"
            evidence += figure("the others' stacks unchanged for", waited_s, "s")
        evidence += figure(f"its time in {what}", pct, "pct")
        evidence += figure(
            f"theirs in {what}", sum(share(each, op.phase) for each in theirs) / max(len(theirs), 1), "pct"
        )
        evidence += figure("margin of error", worst.profile.margin_pct, "pct")
        usual_cpu_pct = median_high([rank.cpu_pct or 0 for rank in peers])
        asleep = (worst.cpu_pct or 100) < min(100 - gap / 2, usual_cpu_pct + gap / 2)
        advice = _ADVICE.get(op.phase, _WAITS if asleep else advice)
        if op.phase == "data" and (loading := worst.loading):
            op = loading.op
            advice = f"Check whether {whose} data or storage differs from the others'. {loading.advice}"
            evidence += loading.evidence
        reason = f": {pct:.0f}% of {whose} time goes to {what}{at(op)}"
    elif worst.device and worst.device.idle_pct and not worst.device.assumed:
        reason = f": {'their GPUs run' if causes[1:] else 'its GPU runs'} dry {worst.device.idle_pct:.0f}% of the time"
        if worst.profile is None:
            severity = "info" if worst.process.rank == 0 else severity  # it may be evaluating or saving
            advice = f"Its host falls behind. {WITH_STACKS}"
    if worst.device and worst.device.idle_pct is None:
        advice += " This assumes that the GPU is idle meanwhile, which cannot be seen here." * worst.process.on_gpu
    elif worst.device and worst.device.assumed:
        evidence += worst.device.evidence()
    elif worst.device:
        evidence += worst.device.evidence("its GPU's")
        evidence += [*_their_device(peers).evidence("their GPUs'")][:2]
    return Verdict(causes, severity, reason, advice, evidence, op)


def _excess(profile: Profile, peers: Sequence[Profile], *, on_cpu: bool) -> Op | None:
    """The line on which it spends most beyond what its peers do, within the phase for which that holds."""
    usual = {(op.phase, op.site or op.name): op.pct for op in by_site(peers)}
    ops = [
        op for op in by_site([profile]) if not (is_peer_wait(op) and on_cpu) and op.phase not in ("sync", "transfer")
    ]
    more = {op: op.pct - usual.get((op.phase, op.site or op.name), 0) for op in ops}
    by_phase = {op.phase: sum(pct for each, pct in more.items() if each.phase == op.phase) for op in ops}
    phase = max(by_phase, key=by_phase.__getitem__, default=None)
    if phase is None or by_phase[phase] < max(margin(profile, by_phase[phase]), NOTABLE_POINTS):
        return None
    return max((op for op in ops if op.phase == phase), key=more.__getitem__)
