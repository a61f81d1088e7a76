"""Sampled time by call stack."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mltop.model.process import Process
from mltop.model.profile import PHASES, Op, StackFrame, TimedStack

_MOST_STACKS, _MOST_OPS = 4000, 100


class CallStack(NamedTuple):
    phase: str
    op: str
    frames: tuple[StackFrame, ...]

    @property
    def site(self) -> str | None:
        """The innermost line of the user's own code."""
        own = next((frame for frame in reversed(self.frames) if not frame.library), None)
        return f"{own.file}:{own.line}" if own else None


def time_spent(process: Process, interval_s: float) -> list[tuple[CallStack, float]]:
    """Return the seconds that this snapshot adds to each stack. Without a timeline, the window's shares are used."""
    if (profile := process.profile) is None:
        return []
    seconds: defaultdict[tuple[str, str, tuple[int, ...]], float] = defaultdict(float)
    summarized: list[tuple[CallStack, float]] = []
    for span in profile.working_timeline:
        seconds[span.phase, span.op, span.frames] += span.duration_s
    if profile.timeline is None and process.profile_state == "ok":
        left = dict(profile.phases)
        for stack in profile.stacks:
            seconds[stack.phase, stack.op, stack.frames] += interval_s * stack.pct / 100
            left[stack.phase] = left.get(stack.phase, 0) - stack.pct
        for op in () if profile.stacks else profile.ops:  # a remote host's summary
            summarized.append((CallStack(op.phase, op.name, _frames_at(op.site)), interval_s * op.pct / 100))
            left[op.phase] = left.get(op.phase, 0) - op.pct
        for phase, pct in left.items():  # `stacks` has only the largest
            if pct > 0.2:
                seconds[phase, "(other stacks)", ()] += interval_s * pct / 100
    frame = profile.frames.__getitem__
    sampled = [(CallStack(phase, op, tuple(map(frame, frames))), time) for (phase, op, frames), time in seconds.items()]
    return [(stack, time) for stack, time in (*sampled, *summarized) if time]


def ops_between(timeline: Iterable[TimedStack], start_s: float, end_s: float) -> dict[tuple[str, str], float]:
    """Return the seconds by (phase, op) that a timeline has between two times, which count from its snapshot."""
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    for span in timeline:
        if (overlap_s := min(span.start_s + span.duration_s, end_s) - max(span.start_s, start_s)) > 0:
            seconds[span.phase, span.op] += overlap_s
    return seconds


def coarsened(stack_seconds: Counter[Any]) -> Counter[Any]:
    """Return the seconds by CallStack, with the smallest stacks merged by phase once there are too many."""
    if len(stack_seconds) <= 2 * _MOST_STACKS:
        return stack_seconds
    kept: Counter[Any] = Counter(dict(stack_seconds.most_common(_MOST_STACKS)))
    for stack, seconds in stack_seconds.most_common()[_MOST_STACKS:]:
        kept[CallStack(stack.phase if stack.phase in PHASES else "other", "(other stacks)", ())] += seconds
    return kept


def largest_ops(stack_seconds: Counter[Any], codes: Mapping[str, str]) -> tuple[Op, ...]:
    """Return the largest ops in the seconds by CallStack. `codes` has the text of each site."""
    seconds: Counter[tuple[str, str, str | None]] = Counter()
    for stack, time in stack_seconds.items():
        seconds[stack.phase, stack.op, stack.site] += time
    whole_s = seconds.total()
    return tuple(
        Op(name=op, phase=phase, pct=pct, site=site, code=codes.get(site or ""), source="run")
        for (phase, op, site), time in seconds.most_common(_MOST_OPS)
        if (pct := round(100 * time / whole_s, 2))
    )


def _frames_at(site: str | None) -> tuple[StackFrame, ...]:
    file, _, line = (site or "").rpartition(":")
    known = file and line.isdecimal() and len(line) < 10
    return (StackFrame(name="?", file=file, line=int(line), library=False),) if known else ()
