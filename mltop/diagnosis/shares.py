"""Questions to a profile."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from mltop.model.profile import Op, Profile

MODEL = ("forward", "backward", "optimizer", "compute")
DEVICE_WAITS = ("sync", "transfer")


def share(profile: Profile, *phases: str) -> float:
    return sum(profile.phases.get(phase, 0) for phase in phases)


def margin(profile: Profile, pct: float) -> float:
    """The 95% margin of error of that share."""
    part = min(max(pct / 100, 0.05), 0.95)
    return 2 * profile.margin_pct * math.sqrt(part * (1 - part))


def at_least(profile: Profile, pct: float) -> float:
    return pct - margin(profile, pct)


def steady(profile: Profile, phase: str) -> float:
    return recurrence.steady_pct if (recurrence := profile.recurring.get(phase)) else 0


def by_site(profiles: Sequence[Profile], phases: Collection[str] | None = None) -> list[Op]:
    """The mean share of each phase and line, under the name of its largest op. The largest first."""
    return merged((op for each in profiles for op in each.ops if phases is None or op.phase in phases), len(profiles))


def merged(ops: Iterable[Op], count: int) -> list[Op]:
    groups: defaultdict[tuple[str, str], list[Op]] = defaultdict(list)
    for op in ops:
        groups[op.phase, op.site or op.name].append(op)
    sums = (
        replace(max(group, key=lambda op: op.pct), pct=sum(op.pct for op in group) / count) for group in groups.values()
    )
    return sorted(sums, key=lambda op: -op.pct)


def top_op(profiles: Sequence[Profile], *phases: str) -> Op | None:
    return next(iter(by_site(profiles, phases)), None)


def is_hook(op: Op) -> bool:
    """Whether it is Python that backward calls, such as a gradient hook or a custom function."""
    return op.phase == "backward" and op.source != "rule"


def top_hook(profile: Profile) -> Op | None:
    return next(iter(merged(filter(is_hook, profile.ops), 1)), None)
