"""Builds a Profile from one process's samples."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from mltop.analysis.profile.attribution import Attribution
from mltop.analysis.profile.origins import Origins
from mltop.analysis.profile.samples import StackTimes, Thread, TrailingSamples
from mltop.model.profile import PHASES, Op, Profile, Stack, StackFrame, ThreadSummary, TimedStack
from mltop.model.readings import Frame, SourceLines, Span, shown, without_columns

_MAX_OPS = 100
_MAX_STACKS = 300
_MAX_THREADS = 50
# Helper threads load, copy and log. Only the thread that drives the model does these.
MODEL_PHASES = ("forward", "backward", "optimizer", "compute", "sync", "compile", "evaluation", "rollout")
# A main thread that is starved of input, or waits for its peers, is still the loop.
_LOOP_PHASES = ("data", "transfer", "communication", "checkpoint")
# On CUDA, autograd's threads recompute while the main one waits for them, so it keeps the benefit of the doubt.
_MAIN_THREAD_WEIGHT = 4
_MAX_TIMED_THREADS = 8

Attribute = Callable[[tuple[Frame, ...]], Attribution]


def find_working_thread(samples: TrailingSamples, attribute: Attribute) -> Thread | None:
    """Return the thread that drives the model, or else the one that seems to do the work."""

    def time_in(thread: Thread, phases: Sequence[str]) -> int:
        return sum(time for stack, time in samples.times[thread].items() if attribute(stack).phase in phases)

    def model_time(thread: Thread) -> tuple[int, bool]:
        if thread.main:
            return time_in(thread, (*MODEL_PHASES, *_LOOP_PHASES)) * _MAIN_THREAD_WEIGHT, True
        return time_in(thread, MODEL_PHASES), False

    def moving_time(thread: Thread) -> int:
        """Return the busy time outside the thread's top stack. A helper that waits stays on one line."""
        busy: StackTimes = Counter()
        for stack, time in samples.times[thread].items():
            busy[without_columns(stack)] += time if attribute(stack).phase != "idle" else 0
        return busy.total() - max(busy.values(), default=0)

    def task_time(thread: Thread) -> int:
        return sum(time for stack, time in samples.times[thread].items() if attribute(stack).in_task)

    threads = [thread for thread, times in samples.times.items() if times.total()]
    chosen = max(threads, key=model_time, default=None)
    if chosen is None or model_time(chosen)[0]:
        return chosen
    # No rule knows the work. If the main thread only waits, it is wherever the stacks keep changing.
    total, moving = samples.times[chosen].total(), max(threads, key=moving_time)
    times = samples.times[chosen].items()  # it has no line of the user's once the program has ended
    waiting = sum(time for stack, time in times if attribute(stack).phase == "idle" or not attribute(stack).site)
    if waiting <= total / 2:
        return chosen
    if moving_time(moving) > total / 20:
        return moving
    # A threaded or async actor that is stuck in a call is not idle, although its main thread is.
    in_task = max(threads, key=task_time)
    return in_task if task_time(in_task) > total / 2 else chosen


def build_profile(
    samples: TrailingSamples,
    thread: Thread,
    attribute: Attribute,
    lines: SourceLines,
    origins: Origins,
    new_spans: Mapping[Thread, Sequence[Span]] | None,
    now: float,
) -> Profile:
    times = samples.times[thread]
    total = times.total()
    indices: dict[Frame, int] = {}

    def describe(stack: tuple[Frame, ...]) -> tuple[tuple[int, ...], str, str]:
        found = attribute(stack)
        return tuple(indices.setdefault(frame, len(indices)) for frame in without_columns(stack)), found.phase, found.op

    merged: Counter[tuple[tuple[int, ...], str, str]] = Counter()  # without columns, some stacks are the same
    for stack, time in times.most_common(_MAX_STACKS):
        merged[describe(stack)] += time
    stacks = [
        Stack(frames=frames, phase=phase, op=op, pct=round(100 * time / total, 2))
        for (frames, phase, op), time in merged.most_common()
    ]
    timeline = []
    for name, timed in _timed_threads(samples, thread, attribute).items() if new_spans else ():
        for span in (new_spans or {}).get(timed, ()):
            frames, phase, op = describe(span.stack)
            start_s, duration_s = round(span.start - now, 6), round(span.end - span.start, 6)
            timeline.append(
                TimedStack(thread=name, start_s=start_s, duration_s=duration_s, frames=frames, phase=phase, op=op)
            )
    by_op, quality = _by_op(times, attribute), samples.quality(thread)
    others = sorted((each for each in samples.times if each != thread), key=lambda each: -len(samples.times[each]))
    return Profile(
        window_s=round(samples.end - samples.start, 2),
        thread=samples.names[thread],
        sampler=quality.sampler,
        samples=quality.samples,
        lost_pct=quality.lost_pct,
        margin_pct=quality.margin_pct,
        phases=_percentages(by_op),
        ops=tuple(describe_op(found, time / total, lines) for found, time in by_op.most_common(_MAX_OPS)),
        frames=tuple(
            StackFrame(name=frame.name, file=frame.file, line=frame.line, library=origins.is_library(frame.file))
            for frame in indices
        ),
        stacks=tuple(stacks),
        unread_files=_unread_files((found.site for found in by_op if found.site), lines),
        threads=tuple(
            _summarize(samples.names[each], _by_op(samples.times[each], attribute), lines)
            for each in [thread, *others][:_MAX_THREADS]
            if samples.times[each].total()
        ),
        timeline=None if new_spans is None else tuple(timeline),
    )


def _timed_threads(samples: TrailingSamples, working: Thread, attribute: Attribute) -> dict[str, Thread]:
    """Return the timeline's threads by unique name: the working thread, and the busiest of the others."""

    def busy_time(thread: Thread) -> int:
        return sum(time for stack, time in samples.times[thread].items() if stack and attribute(stack).phase != "idle")

    busy = {each: time for each in samples.times if each != working and (time := busy_time(each))}
    ordered = sorted(busy, key=lambda each: (len(samples.times[each]) == 1, -busy[each]))
    named = {samples.names[working]: working}
    for thread in ordered[: _MAX_TIMED_THREADS - 1]:
        name = samples.names[thread]
        named[f"{name} {thread.id}" if name in named else name] = thread
    return named


def _by_op(times: StackTimes, attribute: Attribute) -> Counter[Attribution]:
    """Return the time by op. An op that several rules lead to is one entry, under the rule of its largest stack."""
    merged: Counter[Attribution] = Counter()
    first: dict[object, Attribution] = {}
    for stack, time in times.most_common():
        found = attribute(stack)
        merged[first.setdefault((found.phase, found.op, found.site, found.module, found.owner), found)] += time
    return merged


def describe_op(found: Attribution, share: float, lines: SourceLines) -> Op:
    return Op(
        name=found.op,
        phase=found.phase,
        pct=round(100 * share, 2),
        module=found.module,
        owner=found.owner and found.owner[0],
        owner_site=found.owner and f"{found.owner[1].file}:{found.owner[1].line}",
        site=f"{found.site.file}:{found.site.line}" if found.site else None,
        code=lines.get(shown(found.site)) or None if found.site else None,
        source=found.source,
        rule=found.rule,
    )


def _unread_files(sites: Iterable[Frame], lines: SourceLines) -> tuple[str, ...]:
    # A torn stack can point at a blank line, so one line with text clears its file.
    tried = [site for site in sites if site in lines and not site.file.startswith("<")]
    return tuple(sorted({site.file for site in tried} - {site.file for site in tried if lines[site]}))


def _summarize(name: str, by_op: Counter[Attribution], lines: SourceLines) -> ThreadSummary:
    found, time = by_op.most_common(1)[0]
    phases = {phase: pct for phase, pct in _percentages(by_op).items() if pct}
    return ThreadSummary(name=name, phases=phases, top_op=describe_op(found, time / by_op.total(), lines))


def _percentages(by_op: Counter[Attribution]) -> dict[str, float]:
    """Return each phase's percentage to a tenth. The largest gets the rounding error, so that they sum to 100."""
    times = dict.fromkeys(PHASES, 0)
    for found, time in by_op.items():
        times[found.phase] += time
    total = by_op.total()
    tenths = {phase: round(1000 * time / total) for phase, time in times.items()}
    tenths[max(times, key=times.__getitem__)] += 1000 - sum(tenths.values())
    return {phase: count / 10 for phase, count in tenths.items()}
