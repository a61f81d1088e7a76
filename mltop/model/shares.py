"""Shares of a profile's time: by phase, by line, and their margins of error."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from mltop.model.profile import Op, Profile

MODEL = ("forward", "backward", "optimizer", "compute", "rollout")
DEVICE_WAITS = ("sync", "transfer")
CALLS = ("ray.get", "ray.wait", "remote rollout")  # as the rules name these ops


def share(profile: Profile, *phases: str) -> float:
    """Return the percentage of time in these phases together."""
    return sum([profile.phases.get(phase, 0) for phase in phases])


def is_call(op: Op | None) -> bool:
    """Return whether the op waits for the result of a Ray actor or an inference engine."""
    return op is not None and op.name in CALLS


def call_share(profile: Profile) -> float:
    return sum(op.pct for op in profile.ops if is_call(op))


def margin(profile: Profile, pct: float) -> float:
    """Return the 95% margin of error of a share of that size."""
    part = min(max(pct / 100, 0.05), 0.95)
    return 2 * profile.margin_pct * math.sqrt(part * (1 - part))


def lower_bound(profile: Profile, pct: float) -> float:
    return pct - margin(profile, pct)


def recurring_share(profile: Profile, phase: str) -> float:
    """Return the phase's share without its longest occurrence, so that one long pause counts for nothing."""
    return recurrence.steady_pct if (recurrence := profile.recurring.get(phase)) else 0


def by_site(profiles: Sequence[Profile], phases: Collection[str] | None = None) -> list[Op]:
    """Return an op for each phase and line, with its mean share over the profiles, largest first."""
    ops = (op for each in profiles for op in each.ops if phases is None or op.phase in phases)
    return merge_by_site(ops, len(profiles))


def merge_by_site(ops: Iterable[Op], profile_count: int = 1) -> list[Op]:
    """Merge the ops of each phase and line under the name of the largest, and return them largest first."""
    groups: defaultdict[tuple[str, str], list[Op]] = defaultdict(list)
    for op in ops:
        groups[op.phase, op.site or op.name].append(op)
    sums = (
        replace(max(group, key=lambda op: op.pct), pct=sum(op.pct for op in group) / profile_count)
        for group in groups.values()
    )
    return sorted(sums, key=lambda op: -op.pct)


def top_op(profiles: Sequence[Profile], *phases: str) -> Op | None:
    return next(iter(by_site(profiles, phases)), None)


def is_hook(op: Op) -> bool:
    """Return whether the op is Python that backward calls, such as a gradient hook or a custom function."""
    return op.phase == "backward" and op.source != "rule"


def top_hook(profile: Profile) -> Op | None:
    hooks = [op for op in profile.ops if is_hook(op)]
    return merge_by_site(hooks)[0] if hooks else None


def asleep_in_backward(profile: Profile, runnable_pct: float) -> float:
    """Return a CPU job's wait in DDP: the time in backward for which its thread neither runs nor waits for a core."""
    waiting = sum(op.pct for op in profile.ops if op.phase == "backward" and op.source == "rule")
    return max(waiting - max(runnable_pct - share(profile, "forward", "optimizer"), 0), 0)
