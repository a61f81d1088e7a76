"""`straggler`: the rank that waits least."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median_high

from mltop.analysis.findings.device import Device, figure, together
from mltop.analysis.findings.loading import explain_loading
from mltop.analysis.findings.peers import Rank, blocked_in_backward, one_wait
from mltop.analysis.findings.pipelines import is_pipeline
from mltop.analysis.findings.shares import MODEL, PAUSES, by_site, margin, share, steady
from mltop.analysis.findings.slower_gpu import find_slower_gpu
from mltop.analysis.findings.team import SHORTEST_WINDOW_S, Suspect, Team
from mltop.analysis.findings.words import PHASE_WORDS, at, others_wait, subject, their
from mltop.model.profile import Op, Profile

_GAP_POINTS, _UTIL_GAP_POINTS, _PAUSE_POINTS = 17, 20, 10
_HOST_PHASES = ("data", "logging", "other", "idle")
_ADVICE = {
    "logging": "Only this rank logs that much. Log less often, or from a background thread.",
    "other": "The other ranks spend less time on that line. Find what differs for this one, or spread that work.",
}
_WAITS = "It uses little CPU on that line. Find what it waits for there, and the other ranks do not."
_MORE_WORK = (
    "It has more to compute, or a slower core. Check that batches are equal in size and length across ranks, and that "
    "nothing else uses its CPUs."
)


def check_straggler(team: Team) -> Iterator[Suspect]:
    profiles = {process.pid: profile for process, profile in team.sampled}
    ranks = [Rank(each, profiles.get(each.pid), team.device(each)) for each in team.members]
    if (
        len(ranks) < 2
        or team.watched_s < SHORTEST_WINDOW_S
        or is_pipeline(team)
        or _one_pauses(list(profiles.values()))
    ):
        return
    if any(each.state in ("stopped", "tracing-stop") for each in team.members):
        return
    gaps = _late_hosts(team, ranks)
    if found := [*_report_host(team, ranks, gaps)] if gaps else [*find_slower_gpu(team, ranks)]:
        yield found[0]


def _peer_wait(profile: Profile) -> float:
    """On a CPU. DDP waits inside backward, in no code of the user's."""
    return sum(op.pct for op in profile.ops if _is_peer_wait(op))


def _asleep_for_peers(team: Team, rank: Rank) -> float | None:
    if rank.profile is None:
        return None
    return share(rank.profile, "communication") + blocked_in_backward(team, rank.process, rank.profile)


def _is_peer_wait(op: Op) -> bool:
    return op.phase == "communication" or (op.phase == "backward" and op.source == "rule")


def _one_pauses(profiles: Sequence[Profile]) -> bool:
    """As when rank 0 evaluates or saves."""
    shares = [share(each, *PAUSES) for each in profiles]
    return bool(shares) and max(shares) - min(shares) >= _PAUSE_POINTS


def _late_hosts(team: Team, ranks: Sequence[Rank]) -> dict[int, float]:
    """By PID, the share of the time that the others wait for it."""

    def below_usual(value: Callable[[Rank], float | None]) -> dict[int, float]:
        known = {rank.process.pid: found for rank in ranks if (found := value(rank)) is not None}
        return {pid: median_high(known.values()) - found for pid, found in known.items()} if len(known) > 1 else {}

    if on_cpu := all(rank.device is None for rank in ranks):
        host = below_usual(lambda rank: _peer_wait(rank.profile) if rank.profile else None)
        # Backward is work too. CPU time tells how much of it, where that is known.
        asleep = below_usual(lambda rank: _asleep_for_peers(team, rank))
        host = {pid: max(gap, asleep[pid]) if gap > 0 else gap for pid, gap in host.items()}
    else:
        host = below_usual(lambda rank: 100 - share(rank.profile, *_HOST_PHASES) if rank.profile else None)
    # The GPU of a rank that is late runs dry, while those of the others spin in the collective.
    util = below_usual(lambda rank: rank.device and rank.device.util_pct)
    gaps = {}
    for rank in ranks:
        pid, peers = rank.process.pid, [each for each in ranks if each is not rank]
        error = math.sqrt(2) * margin(rank.profile, 50) if rank.profile else 0
        gap = host.get(pid, 0) - one_wait(rank, peers) * on_cpu
        exposed = rank.device is None or (rank.device.idle_pct or 0) >= _GAP_POINTS or rank.device.hollow
        by_host = exposed and team.reaches("straggler", gap - error, _GAP_POINTS)
        by_gpu = team.reaches("straggler", util.get(pid, 0), _UTIL_GAP_POINTS)
        if (by_host or by_gpu) and _held_back(rank, peers):
            gaps[pid] = util[pid] if by_gpu else host[pid]
    return gaps


def _held_back(rank: Rank, peers: Sequence[Rank]) -> bool:
    """Ranks that step together get the same work done. Independent ones do not wait for the slowest."""
    if rank.device:
        theirs = together([each.device for each in peers if each.device] or [rank.device])
        own, other = rank.device.memory_pct, theirs.memory_pct
        return theirs.hollow or own is None or other is None or other <= 1.2 * own + 3

    def own_work(profile: Profile) -> float:
        return share(profile, *MODEL, "communication") - _peer_wait(profile)

    theirs_pct = min((own_work(each.profile) for each in peers if each.profile), default=0)
    return rank.profile is not None and theirs_pct <= 1.2 * own_work(rank.profile) + 3 + rank.profile.margin_pct


def _report_host(team: Team, ranks: Sequence[Rank], gaps: dict[int, float]) -> Iterator[Suspect]:
    worst = max(ranks, key=lambda rank: gaps.get(rank.process.pid, 0))
    causes = [rank.process for rank in ranks if rank.process.pid in gaps]
    peers = [rank for rank in ranks if rank.process.pid not in gaps]
    theirs = [rank.profile for rank in peers if rank.profile]
    evidence = [*figure("time that the others wait", gaps[worst.process.pid], "pct")]
    op = _excess(worst.profile, theirs, on_cpu=worst.device is None) if worst.profile else None
    severity, advice, reason = "warning", _MORE_WORK, ""
    if worst.profile and op:
        pct, what = share(worst.profile, op.phase), PHASE_WORDS[op.phase]
        if op.phase == "logging" and worst.process.rank == 0:
            return  # rank 0 logs by design, and `logging_bound` says when that is too much
        if op.phase in _HOST_PHASES and steady(worst.profile, op.phase) < _GAP_POINTS / 2:
            # No step has come since, or it was one pause. Rank 0 often prepares data while the others wait.
            waited_s = min((each.unchanged_s for each in theirs), default=0)
            if waited_s < 0.75 * team.scene.window_s:
                return
            severity = "info" if worst.process.rank == 0 else "warning"
            evidence += figure("the others' stacks unchanged for", waited_s, "s")
        evidence += figure(f"its time in {what}", pct, "pct")
        evidence += figure(
            f"theirs in {what}", sum(share(each, op.phase) for each in theirs) / max(len(theirs), 1), "pct"
        )
        evidence += figure("margin of error", worst.profile.margin_pct, "pct")
        asleep = (
            worst.device is None and (team.mean(worst.process, "cpu_pct") or 100) < 100 - gaps[worst.process.pid] / 2
        )
        advice = _ADVICE.get(op.phase, _WAITS if asleep else advice)
        if op.phase == "data":
            loading = explain_loading(team, worst.process, worst.profile)
            op, advice = (
                loading.op,
                f"Check whether its shard or its storage differs from the others'. {loading.advice}",
            )
            evidence += loading.evidence
        reason = f": {pct:.0f}% of {their(causes)} time goes to {what}{at(op)}"
    elif worst.device and worst.device.idle_pct:
        reason = f": {their(causes)} GPU runs dry {worst.device.idle_pct:.0f}% of the time"
        if worst.profile is None:
            severity = "info" if worst.process.rank == 0 else severity  # it may be evaluating or saving
            advice = "Its host falls behind. With the right to read its stacks, mltop names the line."
    if worst.device:
        evidence += worst.device.evidence("its GPU's")
        evidence += [*together([rank.device for rank in peers if rank.device] or [Device(())]).evidence("their GPUs'")][
            :2
        ]
    waiting = others_wait(len(peers), "them" if causes[1:] else "it")
    summary = f"{subject(causes, 'holds', 'hold')} up the job{reason}. {waiting}"
    yield team.suspect("straggler", severity, summary, advice, evidence, causes, op)


def _excess(profile: Profile, peers: Sequence[Profile], *, on_cpu: bool) -> Op | None:
    """The line on which it spends most beyond what its peers do, within the phase for which that holds."""
    usual = {(op.phase, op.site or op.name): op.pct for op in by_site(peers)}
    ops = [
        op for op in by_site([profile]) if not (_is_peer_wait(op) and on_cpu) and op.phase not in ("sync", "transfer")
    ]
    more = {op: op.pct - usual.get((op.phase, op.site or op.name), 0) for op in ops}
    by_phase = {op.phase: sum(pct for each, pct in more.items() if each.phase == op.phase) for op in ops}
    phase = max(by_phase, key=by_phase.__getitem__, default=None)
    if phase is None or by_phase[phase] < max(margin(profile, by_phase[phase]), 5):
        return None
    return max((op for op in ops if op.phase == phase), key=more.__getitem__)
