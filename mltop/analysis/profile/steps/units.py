"""Tells an optimizer step from a microbatch, one of several passes that accumulate gradients."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise

from mltop.analysis.profile.attribution import Attribution
from mltop.analysis.profile.steps.history import Interval, StackRef
from mltop.model.profile import PAUSES


def find_unit(intervals: Sequence[Interval], attributions: Mapping[StackRef, Attribution], step_s: float) -> str:
    """Return `optimizer`, `microbatch` or `unknown`, allowing for short updates that sampling misses."""
    updates = {ref for ref, found in attributions.items() if _is_update(found)}
    gaps: list[int] = []
    seen_at: float | None = None
    worked_s = samples = seen_count = 0.0
    for interval in intervals:
        if interval.after_gap or attributions[interval.ref].phase in PAUSES:
            seen_at = None
        if attributions[interval.ref].phase not in PAUSES:
            worked_s += interval.end - interval.start
        if interval.ref in updates:
            samples += (interval.end - interval.start) * interval.rate_hz
            if seen_at is None or interval.start - seen_at > step_s / 2:
                if seen_at is not None:
                    gaps.append(round((interval.start - seen_at) / step_s))
                seen_at, seen_count = interval.start, seen_count + 1
    if not gaps:
        return "unknown"
    # This needs no steady step time. With accumulation, at most every second backward pass leads to an update.
    after = after_backward(intervals, attributions)
    if len(after) >= 12 and after.count("update") >= 0.8 * len(after):
        return "optimizer"
    # The chance to see an update if every step had one, from how often and for how long they were seen.
    surplus = max(samples / seen_count - 1 - 1 / math.sqrt(seen_count), 0)
    chance = max(min(seen_count * step_s / worked_s, 1), 1 - math.exp(-1.5 * surplus))
    in_a_row, expected = gaps.count(1), len(gaps) * chance
    if in_a_row >= max(2, expected / 2):
        return "optimizer"
    steady = len(gaps) >= 3 and max(gaps) - min(gaps) <= min(gaps) / 8
    multiples = len(gaps) >= 5 and sum(gap % min(gaps) == 0 for gap in gaps) >= 0.85 * len(gaps) and not in_a_row
    return "microbatch" if in_a_row <= expected / 5 and (steady or multiples or expected >= 4) else "unknown"


def after_backward(intervals: Sequence[Interval], attributions: Mapping[StackRef, Attribution]) -> list[str]:
    """Return what came after each backward pass that was seen: an `update` or a `forward` pass."""
    kinds = ("update" if _is_update(found := attributions[interval.ref]) else found.phase for interval in intervals)
    order = [kind for kind, _ in groupby(kind for kind in kinds if kind in ("forward", "backward", "update"))]
    return [second for first, second in pairwise(order) if first == "backward"]


def _is_update(found: Attribution) -> bool:
    return found.phase == "optimizer" and "zero_grad" not in found.op
