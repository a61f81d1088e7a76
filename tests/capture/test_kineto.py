"""Ops and their kernels. The traces are synthetic, except where PyTorch's profiler runs."""

import gzip
import json
import time

import pytest

from mltop.analysis.capture.summary import merge_captures
from mltop.feeds.capture.local import read_file
from tests import needs
from tests.capture.synthetic import ALL_REDUCE, AUTOGRAD, H100, SyntheticTrace, summary_of, training_trace


def origins(trace):
    return {kernel.name: kernel.op for kernel in trace.summary().kernels}


def by_name(summary):
    return {op.name: op for op in summary.ops}


def test_an_op_has_its_own_time_and_that_of_what_it_calls():
    trace = SyntheticTrace()
    linear, mm = trace.op("aten::linear", 0, 100), trace.op("aten::mm", 10, 50)
    trace.kernel("gemm", 200, 700, trace.launch(mm, 20, 15))
    trace.kernel("bias", 900, 30, trace.launch(linear, 70, 5))
    trace.op("aten::mm", 20, 7, thread=AUTOGRAD)
    trace.events.reverse()
    found = {op.name: (op.calls, op.self_s, op.total_s, op.device_s, op.total_device_s) for op in trace.summary().ops}
    assert found == {
        "aten::mm": (2, 42e-6, 57e-6, 700e-6, 700e-6),
        "aten::linear": (1, 45e-6, 100e-6, 30e-6, 730e-6),
        "cudaLaunchKernel": (2, 20e-6, 20e-6, 0, 0),
    }


def test_an_op_that_hands_over_to_itself_is_one_call_and_has_no_device_time_without_a_device():
    trace = SyntheticTrace()
    trace.op("aten::sum", 0, 10)
    trace.op("aten::sum", 1, 8)
    (op,) = trace.summary().ops
    assert (op.calls, op.self_s, op.total_s, op.device_s, op.total_device_s) == (1, 10e-6, 10e-6, None, None)


def test_a_launchs_id_in_place_of_the_ops_is_not_taken_for_another_op():
    trace = SyntheticTrace()
    other, launch = trace.op("aten::view", 0, 5), trace.launch(trace.op("aten::mm", 10, 10), 12)
    launch["args"] = dict.fromkeys(("External id", "correlation"), other["args"]["External id"])
    trace.kernel("gemm", 30, 5, launch)
    assert origins(trace) == {"gemm": "aten::mm"}


@pytest.mark.parametrize(("at", "thread"), [(8, None), (11, None), (25, None), (15, 1234567)])
def test_a_kernel_keeps_its_op_when_the_drivers_clock_or_thread_id_differs(at, thread):
    trace = SyntheticTrace()
    trace.op("aten::linear", 0, 30)
    launch = trace.launch(trace.op("aten::mm", 10, 10), at, 3)
    trace.op("aten::empty", 10.5, 2)
    launch["tid"] = thread or launch["tid"]
    trace.kernel("gemm", 40, 5, launch)
    ops = by_name(trace.summary())
    assert (ops["aten::mm"].device_s, ops["aten::linear"].total_device_s) == (5e-6, 5e-6)
    assert ops["cudaLaunchKernel"].total_device_s == 0


def test_kernels_are_listed_under_the_innermost_thing_that_is_known():
    trace = SyntheticTrace()
    comms = trace.op("record_param_comms", 0, 20)
    trace.op("nccl:all_reduce", 2, 15, category="user_annotation")
    trace.kernel(ALL_REDUCE, 100, 1, trace.launch(comms, 5, name="cuLaunchKernelEx"))
    trace.kernel("triton_poi_0", 101, 1, trace.launch(trace.op("triton_poi_0", 30, 5), 31, name="cuLaunchKernel"))
    trace.op("my region", 40, 10, category="user_annotation")
    trace.kernel("my_triton", 102, 1, trace.launch(None, 42, name="cuLaunchKernel"))
    trace.kernel("Cijk_Alik", 103, 1, trace.launch(trace.op("aten::mm", 60, 5), 61, name="hipExtModuleLaunchKernel"))
    trace.kernel("bare", 104, 1, trace.launch(None, 70))
    trace.kernel("early", 0, 1)
    assert origins(trace) == {
        ALL_REDUCE: "nccl:all_reduce",
        "triton_poi_0": "triton_poi_0",
        "my_triton": "my region",
        "Cijk_Alik": "aten::mm",
        "bare": "cudaLaunchKernel",
        "early": None,
    }


def test_a_graphs_kernels_are_its_launchs_and_are_said_not_to_be_counted():
    trace = SyntheticTrace()
    launch = trace.launch(trace.op("CompiledFunction", 0, 20), 5, name="cudaGraphLaunch")
    trace.kernel("gemm", 30, 5, launch)
    trace.kernel("gelu", 35, 2, launch)
    assert origins(trace) == {"gemm": "cudaGraphLaunch", "gelu": "cudaGraphLaunch"}
    assert by_name(trace.summary())["CompiledFunction"].total_device_s == 7e-6
    assert "CUDA graph" in trace.summary().detail


def test_what_a_trace_lacks_is_said():
    trace = SyntheticTrace()
    trace.launch(trace.op("aten::mm", 0, 10), 2)
    assert "record_shapes=True" in trace.summary().detail and "CUPTI" in trace.summary().detail
    assert SyntheticTrace(10).summary().detail == "It holds no ops."
    assert training_trace(steps=1, layers=1).summary().detail is None


def test_the_names_of_early_releases_are_read():
    trace = SyntheticTrace()
    shapes = {"Input dims": [[2, 3], [3, 4]], "Input type": ["float", "float"]}
    trace.event("Operator", "aten::mm", 0, 10, tid="1", **{"External id": 5}, **shapes)
    trace.event("Runtime", "cudaLaunchKernel", 2, 1, tid="2", correlation=9)
    trace.event("Kernel", "gemm", 20, 4, 3, "stream 7", correlation=9, **{"external id": 5})
    summary = trace.summary()
    assert (summary.ops[0].name, summary.ops[0].device_s, summary.ops[0].flops) == ("aten::mm", 4e-6, 48)
    assert summary.devices[0].index == 3


def test_nanoseconds_survive_in_times_since_1970():
    event = '{"ph": "X", "cat": "kernel", "name": "k", "ts": 1712000000000000.%s, "dur": 0.002}'
    (device,) = summary_of(f'{{"traceEvents": [{event % "001"}, {event % "010"}]}}'.encode()).devices
    assert (device.compute_s, device.idle_s) == (4e-9, 7e-9)


@pytest.fixture(scope="module")
def long_trace():
    """Several of the reader's chunks."""
    trace = training_trace(rank=3, steps=8)
    assert len(trace.encode()) > 2 * 2**18
    return trace, trace.summary()


def test_a_long_trace_is_read_whole(long_trace):
    _, summary = long_trace
    assert (summary.rank, summary.host, summary.devices[0].name) == (3, "synthetic", H100)
    assert by_name(summary)["aten::mm"].calls == 8 * 4 * 12


def with_lookalikes(document):
    odd = {"list": [{"a": 1}, {"b": "}, {"}] * 3, "traceEvents": []}
    return document | {"traceEvents": [each | {"args": odd | each["args"]} for each in document["traceEvents"]]}


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda document: json.dumps(document, indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda document: json.dumps(dict(reversed(document.items())), separators=(",", ":")).encode(),
        lambda document: json.dumps(with_lookalikes(document)).encode(),
        lambda document: json.dumps({"notes": "x" * 600_000} | document | {"more": [{"a": 1}] * 60_000}).encode(),
        lambda document: gzip.compress((text := json.dumps(document).encode())[:99], 1) + gzip.compress(text[99:], 1),
    ],
    ids=["for Windows", "events first", "objects in events", "long metadata", "two gzip members"],
)
def test_a_rewritten_trace_gives_the_same(long_trace, rewrite):
    trace, summary = long_trace
    assert summary_of(rewrite(trace.document())) == summary


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (b'say "hi"', 'say "hi"'),
        (b"C:\\lib\\x.py\n(1)", "C:\\lib\\x.py\n(1)"),
        (b"caf\xe9", "caf\ufffd"),
        (b'{"a": "b", "c": 1}(2): run', '{"a": "b", "c": 1}(2): run'),
    ],
)
def test_names_that_kineto_does_not_escape_are_read(written, read):
    trace = SyntheticTrace()
    trace.op("NAME", 0, 9, category="user_annotation")
    trace.op('escaped "well"', 10, 5)["args"]["Process Group Description"] = "NOTHING"
    content = trace.encode().replace(b"NAME", written).replace(b'"NOTHING"', b', "Rank": 0')
    assert [op.name for op in summary_of(content).ops] == [read, 'escaped "well"']


def test_ids_with_a_decimal_point_and_figures_that_are_not_finite_are_read():
    trace = SyntheticTrace(rank=2.0)
    kernel = trace.kernel("gemm", 20, 5, trace.launch(trace.op("aten::mm", 0, 10), 1))
    kernel["args"] = {key: float(value) for key, value in kernel["args"].items()} | {"warps per SM": float("inf")}
    assert (origins(trace), trace.summary().rank) == ({"gemm": "aten::mm"}, 2)


def test_ranks_add_up_in_the_order_of_their_numbers():
    capture = merge_captures(training_trace(rank, steps=1, layers=1).summary() for rank in (1, 0))
    assert [each.rank for each in capture.processes] == [0, 1]
    (kernel,) = by_name(capture)["nccl:all_reduce"].kernels
    assert (kernel.name, kernel.calls, kernel.device_s) == (ALL_REDUCE, 2, 2 * 7400e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_with_a_schedule_the_window_of_a_real_profile_is_its_active_steps(tmp_path):
    needs.package("torch")
    from torch import profiler

    path, times, schedule = tmp_path / "trace.json", [], profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], schedule=schedule) as profile:
        for _ in range(4):
            with profiler.record_function('say "hi"'):
                time.sleep(0.02)
            times.append(time.monotonic())
            profile.step()
        times.append(time.monotonic())
    profile.export_chrome_trace(str(path))
    summary = read_file(path)
    assert by_name(summary)["ProfilerStep*"].calls == by_name(summary)['say "hi"'].calls == 2
    assert 0.039 < summary.window_s < times[-1] - times[1] + 0.005
