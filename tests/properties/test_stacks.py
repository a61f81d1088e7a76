"""py-spy's three outputs, and the shares that come of them."""

import contextlib
import json
from datetime import datetime, timezone
from itertools import accumulate, groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.analysis.profile.attribution import Attribution
from mltop.analysis.profile.breakdown import build_profile
from mltop.analysis.profile.native.symbols import interpret
from mltop.analysis.profile.origins import Origins
from mltop.analysis.profile.ruleset import RuleSet
from mltop.analysis.profile.samples import Thread, TrailingSamples
from mltop.collectors.stacks.chrometrace import parse_window
from mltop.collectors.stacks.native_output import parse_recording
from mltop.model.profile import PHASES
from mltop.model.readings import Frame, SourceError, Span, StackWindow, ThreadTrace
from tests.properties.generators import altered, costly, damaged, pieces

PROCESS = (7, datetime(2026, 1, 15, tzinfo=timezone.utc))
FRAMES = [
    Frame("main", "a.py", 1),
    Frame("f", "a.py", 2),
    Frame('"\n[', "é\\", 0),
    Frame("Samples: 1 Errors: 9", "", 3),
]
stacks = st.lists(st.sampled_from(FRAMES), max_size=4).map(tuple)


def trace_events(number, samples):
    """As py-spy writes them: only the frames that differ from the sample before."""
    label, held = Frame(f"thread ({number}): T{number}", "", 0), ()
    times = accumulate((length for _, length in samples), initial=0)
    for time, stack in zip(times, [*((label, *stack) for stack, _ in samples), ()], strict=True):
        same = next((at for at, pair in enumerate(zip(held, stack)) if pair[0] != pair[1]), min(len(held), len(stack)))  # noqa: B905
        for kind, frame in [*(("E", each) for each in held[same:][::-1]), *(("B", each) for each in stack[same:])]:
            place = {"filename": frame.file, "line": frame.line or None}
            yield {"name": frame.name, "ph": kind, "tid": number, "ts": time, "args": place}
        held = stack


def speedscope(threads):
    frames = [{"name": "thread (7): MainThread"}, *({"name": f.name, "file": f.file, "line": f.line} for f in FRAMES)]
    profiles = [{"samples": [[0, *(1 + FRAMES.index(f) for f in stack)] for stack in thread]} for thread in threads]
    return {"shared": {"frames": frames}, "profiles": profiles}


def json_or_less(document):
    return altered(document).map(lambda each: json.dumps(each).encode()) | damaged(json.dumps(document).encode())


@costly
@given(st.lists(st.lists(st.tuples(stacks, st.integers(1, 10**6)), min_size=1, max_size=6), min_size=1, max_size=3))
def test_a_trace_gives_back_each_threads_stacks_with_their_times(threads):
    events = [event for number, each in enumerate(threads, start=7) for event in trace_events(number, each)]
    trace = json.dumps(sorted(events, key=lambda event: event["ts"]))
    output = f"py-spy> Sampling\n{trace}\npy-spy> Wrote it. Samples: {sum(map(len, threads))} Errors: 2\n"
    window = parse_window(output.encode(), PROCESS, 1000)
    assert (window.errors, [each.main for each in window.threads]) == (2, [True] + [False] * len(threads[1:]))
    for thread, samples in zip(window.threads, threads, strict=True):
        stays = [(stack, sum(us for _, us in run)) for stack, run in groupby(samples, lambda each: each[0])]
        assert [(span.stack, round((span.end - span.start) * 1e6)) for span in thread.spans] == stays
        assert window.samples >= len(stays)


@costly
@given(st.lists(st.lists(stacks, min_size=1, max_size=6), min_size=1, max_size=3), st.integers(0, 9))
def test_a_native_recording_keeps_the_last_samples_and_at_least_half(threads, skip):
    window = parse_recording(json.dumps(speedscope(threads)).encode(), b"", PROCESS, 10, 12, skip)
    assert window.samples >= max(map(len, threads)) / 2
    assert [[span.stack for span in each.spans] for each in window.threads] == [t[-window.samples :] for t in threads]
    assert {each.spans[-1].end for each in window.threads} == {12}


@given(json_or_less(speedscope([[FRAMES[:2], FRAMES], [FRAMES[:1]]])))
def test_a_damaged_native_recording_is_read_or_a_failed_source(data):
    with contextlib.suppress(SourceError):
        window = parse_recording(data, b"", PROCESS, 10, 12, 1)
        assert window is None or all(thread.spans for thread in window.threads)


@given(
    pieces(
        "at::_ops::", "at::native::", "torch::autograd::", "generated::", "mm", "_Tensor", "::call", "::apply", "(", "<"
    )
)
def test_an_op_or_node_is_named_by_part_of_its_symbol(symbol):
    meaning = interpret(Frame(symbol, "libtorch_cpu.so", 0))
    assert (meaning.op or "") in symbol and (meaning.node or "") in symbol


@given(st.lists(st.tuples(st.sampled_from(list(PHASES)), st.integers(10, 10**6)), min_size=1, max_size=15))
def test_phases_sum_to_100_and_each_is_its_share_of_the_time(stays):
    ends = list(accumulate(us / 1e6 for _, us in stays))
    spans = tuple(
        Span(end - us / 1e6, end, (FRAMES[0], Frame(phase, "a.py", 1)))
        for (phase, us), end in zip(stays, ends, strict=True)
    )
    samples, thread = TrailingSamples(60), ThreadTrace(id=0, name="main", main=True, spans=spans)
    samples.add(StackWindow(process=PROCESS, start=0, end=ends[-1], samples=len(spans), errors=0, threads=(thread,)))

    def attribute(stack):
        return Attribution(stack[-1].name, "op", "frame")

    phases = build_profile(samples, Thread(0, True), attribute, {}, Origins(RuleSet([])), None, 0).phases
    assert sum(phases.values()) == pytest.approx(100)
    for phase, pct in phases.items():
        assert pct == pytest.approx(sum(us for each, us in stays if each == phase) / ends[-1] / 1e4, abs=0.7)
