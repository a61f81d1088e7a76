from datetime import timedelta

from msgspec.structs import replace

from mltop.model.profile import TimedStack
from mltop.outputs.trace import build_trace
from tests.outputs.made import NOW, gpu, rank, snapshot
from tests.outputs.traces import assert_nested


def second(number, *spans):
    timeline = tuple(
        TimedStack(thread="MainThread", start_s=start, duration_s=length, frames=(), phase=phase, op=op)
        for start, length, phase, op in spans
    )
    process = replace(rank(0), profile=replace(rank(0).profile, timeline=timeline))
    return snapshot(time=NOW + timedelta(seconds=number), processes=(process,))


def test_a_phase_runs_on_across_ops_and_snapshots_but_not_across_a_gap():
    first = second(1, (-1, 0.5, "forward", "linear"), (-0.5, 0.5, "forward", "relu"))
    events = build_trace([first, second(2, (-1.001, 0.201, "forward", "relu"), (-0.1, 0.1, "forward", "relu"))])
    assert_nested(events["traceEvents"])
    spans = [(event["name"], event["dur"] // 1000) for event in events["traceEvents"] if event["ph"] == "X"]
    assert spans == [("forward", 1200), ("linear", 500), ("relu", 700), ("forward", 100), ("relu", 100)]


def test_counters_leave_out_unknown_figures_and_those_of_a_stalled_gpu():
    events = build_trace([snapshot(gpus=(gpu(0, util_pct=0), gpu(1, util_pct=99, state="stalled")))])["traceEvents"]
    assert [(event["name"], event["args"]) for event in events if event["ph"] == "C"] == [
        ("GPU 0 util_pct", {"value": 0})
    ]
