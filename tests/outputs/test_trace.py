from datetime import timedelta

from msgspec.structs import replace

from mltop.model.finding import Finding
from mltop.model.link import Link
from mltop.model.profile import TimedStack
from mltop.outputs.export.tracks import Window
from tests.outputs.made import NOW, gpu, rank, snapshot
from tests.outputs.traces import assert_nested, trace_of

BUSY = (-1, 1, "forward", "linear")


def at(seconds):
    return NOW + timedelta(seconds=seconds)


def sampled(process, *spans):
    timeline = tuple(
        TimedStack(thread="MainThread", start_s=start, duration_s=length, frames=(), phase=phase, op=op)
        for start, length, phase, op in spans
    )
    return replace(process, profile=replace(process.profile, timeline=timeline))


def second(number, *spans, **fields):
    return snapshot(time=at(number), processes=(sampled(rank(0), *spans),), **fields)


def spans_of(events):
    """Name, start and duration, in milliseconds."""
    assert_nested(events)
    found = [each for each in events if each["ph"] == "X"]
    found.sort(key=lambda each: (each["ts"], -each["dur"]))
    return [(each["name"], round(each["ts"] / 1e3 - NOW.timestamp() * 1e3), round(each["dur"] / 1e3)) for each in found]


def test_a_phase_runs_on_across_ops_and_snapshots_but_not_across_a_gap():
    first = second(1, (-1, 0.5, "forward", "linear"), (-0.5, 0.5, "forward", "relu"))
    events = trace_of([first, second(2, (-1.001, 0.201, "forward", "relu"), (-0.1, 0.1, "forward", "relu"))])
    assert spans_of(events) == [
        ("forward", 0, 1200),
        ("linear", 0, 500),
        ("relu", 500, 700),
        ("forward", 1900, 100),
        ("relu", 1900, 100),
    ]
    assert all(each["cat"].endswith(",sampled") for each in events if each["ph"] == "X")


def test_spans_are_clipped_to_the_window():
    events = trace_of([second(1, BUSY), second(2, BUSY)], Window(at(0.25), at(1.5)))
    assert spans_of(events) == [("forward", 250, 1250), ("linear", 250, 1250)]


def test_time_runs_on_where_the_clock_went_back():
    events = trace_of([second(1, BUSY), second(-3600, (-1, 1, "data", "next")), second(-3599, BUSY)])
    assert spans_of(events)[::2] == [("forward", 0, 1000), ("data", 1000, 1000), ("forward", 2000, 1000)]


def test_processes_are_sorted_by_rank_and_a_reused_pid_is_kept_apart():
    worker = sampled(replace(rank(0), pid=7, rank=None, role="loader"), BUSY)
    first = snapshot(time=at(1), processes=(sampled(rank(10), BUSY), sampled(rank(2, workers=(worker,)), BUSY)))
    heir = replace(rank(3), pid=110, start_time=at(1))
    events = trace_of([first, snapshot(time=at(2), simulated=True, processes=(sampled(heir, BUSY),))])
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    order = sorted((each["args"]["sort_index"], each["pid"]) for each in events if each["name"] == "process_sort_index")
    assert [names[pid] for _, pid in order] == [
        "node (SIMULATED)",
        "rank 2",
        "loader worker of rank 2",
        "rank 3 (SIMULATED), PID 110",
        "rank 10",
    ]


def test_findings_that_overlap_are_spans_of_their_own():
    def found(*ids):
        facts = {"kind": "straggler", "severity": "warning", "summary": "Slow.", "advice": "Look.", "host": "node"}
        return tuple(Finding(id=str(each), since=at(each), **facts) for each in ids)

    seen = [found(0), found(0, 1), found(1), found(1)]
    events = trace_of(snapshot(time=at(number), findings=each) for number, each in enumerate(seen, 1))
    assert spans_of(events) == [("straggler", 0, 2000), ("straggler", 1000, 3000)]


def test_counters_leave_out_unknown_figures_and_those_of_a_stalled_gpu():
    gpus = gpu(0, util_pct=0), gpu(1, util_pct=99, state="stalled")
    events = trace_of([snapshot(gpus=gpus, links=(Link(name="eth0", kind="ethernet", tx_bytes_per_s=1.5),))])
    assert [(event["name"], event["args"]) for event in events if event["ph"] == "C"] == [
        ("GPU 0 util_pct", {"value": 0}),
        ("eth0 tx_bytes_per_s", {"value": 1.5}),
    ]
