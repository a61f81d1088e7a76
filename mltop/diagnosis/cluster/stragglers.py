"""`straggler` across hosts, and `communication_bound` where all wait and none is late."""

import functools
from collections.abc import Callable, Iterator
from statistics import median_low

from mltop.diagnosis.cluster.crew import Crew, subject
from mltop.diagnosis.cluster.facts import RankFacts
from mltop.diagnosis.device import figure
from mltop.diagnosis.peers import Verdict
from mltop.diagnosis.stragglers import find_straggler, holds_up
from mltop.diagnosis.team import SHORTEST_WINDOW_S, Suspect
from mltop.diagnosis.words import WITH_STACKS
from mltop.model.units import plural

# Without stacks there is one look at a thread for each interval, so only large gaps count.
_READY_GAP_POINTS, _ASLEEP_GAP_POINTS, _BLIND_WATCH_S = 30, 45, 7.5
_NETWORK = "The network is slow, or the collectives are too many and too small to fill it. Test it between these hosts"


def check_straggler(crew: Crew) -> Iterator[Suspect]:
    members, watched_s = crew.members, min(each.facts.watched_s for each in crew.members)
    if len(crew.by_host) < 2 or watched_s < SHORTEST_WINDOW_S or any(each.facts.pipeline for each in members):
        return
    found = find_straggler(crew.ranks, functools.partial(crew.reaches, "straggler"), crew.window_s)
    found = found or _find_without_stacks(crew, watched_s)
    if found:
        seated = {id(each.process): each for each in members}
        causes = [seated[id(rank.process)] for rank in found.causes]
        summary = holds_up(subject(causes, "holds", "hold"), found, len(members))
        yield crew.suspect(
            "straggler", found.severity, summary, found.advice, found.evidence, causes, found.op, watched_s
        )
        return
    waiting = list(crew.waiting_hosts.values())
    if len(waiting) == len(crew.by_host) and not crew.unseen:
        everyone = f"All {len(members)} ranks on {plural(len(crew.by_host), 'host')}"
        summary = f"{everyone} wait alike while the network carries little. None is later than the others."
        tool = "nccl-tests" if any(each.process.on_gpu for each in members) else "iperf3"
        advice = f"{_NETWORK}, as with {tool} or ib_write_bw."
        yield crew.suspect(
            "communication_bound", "warning", summary, advice, waiting[0].evidence, members, None, watched_s
        )


def _find_without_stacks(crew: Crew, watched_s: float) -> Verdict | None:
    """On CPUs, a rank that waits for its peers sleeps on a lock. The late one computes, or sleeps on something else."""
    if all(each.profile for each in crew.ranks) or any(each.device for each in crew.ranks):
        return None
    signs: tuple[tuple[Callable[[RankFacts], float | None], float, str, str], ...] = (
        (
            lambda facts: facts.asleep_pct,
            _ASLEEP_GAP_POINTS,
            "asleep on something other than a lock",
            "It waits for a timer, a file or a server.",
        ),
        (lambda facts: facts.ready_pct, _READY_GAP_POINTS, "computing", "It has more to compute, or a slower core."),
    )
    for sign, points, doing, meaning in signs if watched_s >= _BLIND_WATCH_S else signs[1:]:
        known = [
            (pct, rank)
            for member, rank in zip(crew.members, crew.ranks, strict=True)
            if (pct := sign(member.facts)) is not None
        ]
        usual = median_low(pct for pct, _ in known) if known else 0
        if late := [(pct, rank) for pct, rank in known if crew.reaches("straggler", pct - usual, points)]:
            late.sort(key=lambda each: -each[0])
            pct, worst = min(late[0][0], 100), late[0][1]
            evidence = [*figure(f"its time {doing}", pct, "pct"), *figure("theirs", usual, "pct")]
            severity = "info" if worst.process.rank == 0 else "warning"  # it may be evaluating or saving
            threads = "their main threads are" if late[1:] else "its main thread is"
            reason = f": {threads} {doing} about {pct:.0f}% of the time"
            return Verdict([rank for _, rank in late], severity, reason, f"{meaning} {WITH_STACKS}", evidence)
    return None
