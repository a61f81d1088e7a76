"""Whether a pass through forward and backward is an optimizer step, or one of several that accumulate gradients."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise

from mltop.analysis.profile.attribution import Attribution
from mltop.analysis.profile.steps.trail import Place, Visit
from mltop.model.profile import PAUSES


def find_unit(visits: Sequence[Visit], phases: Mapping[Place, Attribution], step_s: float) -> str:
    """A short update is seen in only some of the steps that have one."""
    updates = {place for place, found in phases.items() if _is_update(found)}
    gaps: list[int] = []
    seen_at: float | None = None
    worked_s = samples = sightings = 0.0
    for visit in visits:
        if visit.after_gap or phases[visit.place].phase in PAUSES:
            seen_at = None
        if phases[visit.place].phase not in PAUSES:
            worked_s += visit.end - visit.start
        if visit.place in updates:
            samples += (visit.end - visit.start) * visit.rate_hz
            if seen_at is None or visit.start - seen_at > step_s / 2:
                gaps += [] if seen_at is None else [round((visit.start - seen_at) / step_s)]
                seen_at, sightings = visit.start, sightings + 1
    if not gaps:
        return "unknown"
    # This needs no steady pace. With accumulation, at most every second backward pass leads to an update.
    after = after_backward(visits, phases)
    if len(after) >= 12 and after.count("update") >= 0.8 * len(after):
        return "optimizer"
    # The chance to see an update if every step had one, from how often and for how long they were seen.
    surplus = max(samples / sightings - 1 - 1 / math.sqrt(sightings), 0)
    chance = max(min(sightings * step_s / worked_s, 1), 1 - math.exp(-1.5 * surplus))
    in_a_row, expected = gaps.count(1), len(gaps) * chance
    if in_a_row >= max(2, expected / 2):
        return "optimizer"
    steady = len(gaps) >= 3 and max(gaps) - min(gaps) <= min(gaps) / 8
    multiples = len(gaps) >= 5 and sum(gap % min(gaps) == 0 for gap in gaps) >= 0.85 * len(gaps) and not in_a_row
    return "microbatch" if in_a_row <= expected / 5 and (steady or multiples or expected >= 4) else "unknown"


def after_backward(visits: Sequence[Visit], phases: Mapping[Place, Attribution]) -> list[str]:
    """For each backward pass that was seen, whether an `update` or a `forward` pass came next."""
    kinds = ("update" if _is_update(found := phases[visit.place]) else found.phase for visit in visits)
    order = [kind for kind, _ in groupby(kind for kind in kinds if kind in ("forward", "backward", "update"))]
    return [second for first, second in pairwise(order) if first == "backward"]


def _is_update(found: Attribution) -> bool:
    return found.phase == "optimizer" and "zero_grad" not in found.op
