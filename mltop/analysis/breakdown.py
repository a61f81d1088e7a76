"""One process's samples as a Profile."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mltop.analysis.attribution import Attribution, Attributor
from mltop.analysis.samples import StackTimes, Thread, TrailingSamples
from mltop.model.profile import PHASES, Op, Profile, Stack, StackFrame, TimedStack
from mltop.model.readings import Frame, SourceLines, Span

MOST_OPS = 100
MOST_STACKS = 300
# Helper threads load, copy and log. Only the thread that drives the model does these.
_MODEL_PHASES = ("forward", "backward", "optimizer", "compute", "sync", "compile", "evaluation")


def build_profile(
    samples: TrailingSamples,
    lines: SourceLines,
    attributor: Attributor,
    new_spans: Mapping[Thread, Sequence[Span]] | None,
    now: float,
) -> Profile | None:
    def attribute(stack: tuple[Frame, ...]) -> Attribution:
        return attributor.attribute(stack, lines.get(stack[-1], "") if stack else "")

    def model_time(times: StackTimes) -> int:
        return sum(time for stack, time in times.items() if attribute(stack).phase in _MODEL_PHASES)

    threads = [thread for thread, times in samples.times.items() if times.total()]
    if not threads:
        return None
    # The main thread keeps the benefit of the doubt: on CUDA, autograd's threads recompute while it waits for them.
    thread = max(threads, key=lambda each: (model_time(samples.times[each]) * (4 if each.main else 1), each.main))
    times = samples.times[thread]
    total = times.total()

    by_op: Counter[Attribution] = Counter()
    by_phase = dict.fromkeys(PHASES, 0)
    for stack, time in times.items():
        found = attribute(stack)
        by_op[found] += time
        by_phase[found.phase] += time

    indices: dict[Frame, int] = {}

    def index(stack: tuple[Frame, ...]) -> tuple[int, ...]:
        return tuple(indices.setdefault(frame, len(indices)) for frame in stack)

    stacks = tuple(
        Stack(
            frames=index(stack), phase=attribute(stack).phase, op=attribute(stack).op, pct=round(100 * time / total, 2)
        )
        for stack, time in times.most_common(MOST_STACKS)
    )
    timeline = None
    if new_spans is not None:
        timeline = tuple(
            TimedStack(
                thread=thread.name,
                start_s=round(span.start - now, 6),
                duration_s=round(span.end - span.start, 6),
                frames=index(span.stack),
                phase=attribute(span.stack).phase,
                op=attribute(span.stack).op,
            )
            for span in new_spans.get(thread, ())
        )
    quality = samples.quality(thread)
    return Profile(
        window_s=round(samples.end - samples.start, 2),
        thread=thread.name,
        samples=quality.samples,
        lost_pct=quality.lost_pct,
        margin_pct=quality.margin_pct,
        phases=_percentages(by_phase),
        ops=_ops(by_op, total),
        frames=tuple(
            StackFrame(name=frame.name, file=frame.file, line=frame.line, library=attributor.is_library(frame.file))
            for frame in indices
        ),
        stacks=stacks,
        timeline=timeline,
    )


def _ops(by_op: Counter[Attribution], total: int) -> tuple[Op, ...]:
    """An op that several rules lead to is one row, under the rule with the most time."""
    merged: Counter[Attribution] = Counter()
    first: dict[tuple[str, str, str | None], Attribution] = {}
    for found, time in by_op.most_common():
        merged[first.setdefault((found.phase, found.op, found.site), found)] += time
    return tuple(
        Op(
            name=found.op,
            phase=found.phase,
            pct=round(100 * time / total, 2),
            site=found.site,
            source=found.source,
            rule=found.rule,
        )
        for found, time in merged.most_common(MOST_OPS)
    )


def _percentages(times: dict[str, int]) -> dict[str, float]:
    """To a tenth, with the rounding error given to the largest, so that they sum to 100."""
    total = sum(times.values())
    tenths = {phase: round(1000 * time / total) for phase, time in times.items()}
    tenths[max(times, key=times.__getitem__)] += 1000 - sum(tenths.values())
    return {phase: count / 10 for phase, count in tenths.items()}
