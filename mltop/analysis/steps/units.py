"""Whether a pass through forward and backward is an optimizer step, or one of several that accumulate gradients."""

from collections.abc import Mapping, Sequence

from mltop.analysis.attribution import Attribution
from mltop.analysis.steps.trail import Place, Visit


def find_unit(visits: Sequence[Visit], phases: Mapping[Place, Attribution], step_s: float) -> str:
    """A short update is seen in only some of the steps that have one."""
    updates = {place for place, found in phases.items() if found.phase == "optimizer" and "zero_grad" not in found.op}
    gaps: list[int] = []
    seen_at: float | None = None
    watched_s = 0.0
    for visit in visits:
        watched_s += visit.end - visit.start
        if visit.after_gap:
            seen_at = None
        if visit.place in updates and (seen_at is None or visit.start - seen_at > step_s / 2):
            gaps += [] if seen_at is None else [round((visit.start - seen_at) / step_s)]
            seen_at = visit.start
    in_a_row = gaps.count(1)
    expected = len(gaps) * min((len(gaps) + 1) * step_s / watched_s, 1)  # if every step had an update
    if in_a_row >= max(2, expected / 2):
        return "optimizer"
    steady = len(gaps) >= 3 and max(gaps) - min(gaps) <= min(gaps) / 8
    multiples = len(gaps) >= 5 and sum(gap % min(gaps) == 0 for gap in gaps) >= 0.85 * len(gaps) and not in_a_row
    return "microbatch" if in_a_row <= expected / 8 and (steady or multiples or expected >= 4) else "unknown"
