"""The traces of PyTorch's, JAX's and TensorFlow's profilers."""

import contextlib
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.analysis.capture.flops import count_work
from mltop.analysis.capture.summary import summarize
from mltop.collectors.traces.kineto import read_kineto
from mltop.collectors.traces.reader import LARGEST_BYTES, read_trace
from mltop.model.capture import CapturedProcess
from mltop.model.codec import encode
from mltop.model.spans import DeviceSpan, Inputs, TraceError
from tests.capture.xspace import jax_space, plane, space
from tests.properties.generators import altered, costly, damaged, pieces

names = pieces("aten::mm", "é", '"', "\\", '}, {"', "]}", '"traceEvents": [', most=3)
spans = st.lists(st.tuples(names, st.integers(0, 2**61), st.integers(0, 10**10)), min_size=1, max_size=5)
_SHAPES = {"External id": 1, "Input Dims": [[2, 3], [3, 4]], "Input type": ["float", "float"]}
TRACE = {
    "deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}],
    "distributedInfo": {"rank": 1},
    "traceEvents": [
        {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 1, "ts": start, "dur": length, "args": args}
        for category, name, start, length, args in [
            ("Trace", "PyTorch Profiler (0)", 0, 100, {}),
            ("cpu_op", "aten::mm", 10, 20, _SHAPES),
            ("cuda_runtime", "cudaLaunchKernel", 12, 5, {"correlation": 2}),
            ("kernel", "gemm", 20, 50, {"correlation": 2, "External id": 1, "device": 0}),
        ]
    ],
}


def kineto(found, gap=",\n"):
    events = (
        f'{{"ph": "X", "cat": "cpu_op", "name": {json.dumps(name)}, "pid": 1, "tid": 1,'
        ' "args": {"a": [{}, {"b": 1}]},'
        f' "ts": {start // 1000}.{start % 1000:03}, "dur": {length // 1000}.{length % 1000:03}}}'
        for name, start, length in found
    )
    return f'{{"traceEvents": [{gap.join(events)}], "host_name": "n1"}}'.encode()


def in_chunks(content, size):
    return read_kineto(content[at : at + size] for at in range(0, len(content), size))


@given(spans, st.integers(1, 300), st.sampled_from([",", ",\n", " ,\r\n\t"]))
def test_events_come_back_to_the_nanosecond_in_chunks_of_any_size(found, size, gap):
    trace = in_chunks(kineto(found, gap), size)
    assert [(each.name, each.start_ns, each.length_ns) for each in trace.spans] == found
    assert trace.host == "n1"


@given(spans, st.booleans(), st.data())
def test_a_trace_cut_anywhere_never_passes_for_whole(found, packed, data):
    content = gzip.compress(kineto(found), mtime=0) if packed else kineto(found)
    with pytest.raises(TraceError):
        list(read_trace(io.BytesIO(content[: data.draw(st.integers(0, len(content) - 1))])).spans)


@costly
@given(st.lists(st.tuples(names, st.integers(0, 10**9), st.integers(0, 10**9)), max_size=4), st.integers(0, 10**12))
def test_an_xspace_gives_back_its_kernels(kernels, line_start):
    content = space(plane("/device:GPU:3", [("Stream #1", line_start, *((*each, {}) for each in kernels))]))
    found = [each for each in read_trace(io.BytesIO(content)).spans if isinstance(each, DeviceSpan)]
    assert found == [DeviceSpan(False, name, 3, (line_start + at) * 1000, us * 1000) for name, at, us in kernels]


@pytest.mark.parametrize(
    "contents",
    [altered(TRACE).map(encode), damaged(encode(TRACE)), damaged(jax_space())],
    ids=["edited", "json", "xspace"],
)
@given(data=st.data())
def test_a_damaged_trace_is_refused_or_gives_times_that_are_not_negative(contents, data):
    with contextlib.suppress(TraceError):
        summary = summarize(read_trace(io.BytesIO(data.draw(contents))), CapturedProcess())
        figures = (figure for op in json.loads(encode(summary))["ops"] for figure in op.values())
        assert all(figure >= 0 for figure in figures if isinstance(figure, float))


@given(*[st.integers(1, 4096)] * 4)
def test_a_batched_product_has_two_operations_for_each_term(batch, rows, inner, columns):
    inputs = Inputs(encode([[batch, rows, inner], [batch, inner, columns]]), b'["float", "float"]', b"", b"")
    work = count_work("aten::bmm", inputs)
    assert work.flops == 2 * batch * rows * inner * columns
    assert work.moved_bytes == 4 * batch * (rows * inner + inner * columns + rows * columns)


@pytest.mark.parametrize("start", [jax_space(), kineto([("a", 1, 1)])], ids=["xspace", "json"])
def test_a_file_past_the_limit_is_refused_before_it_is_read(tmp_path, start):
    with (tmp_path / "sparse").open("w+b") as file:
        file.write(start)
        file.truncate(LARGEST_BYTES + 1)
        file.seek(0)
        with pytest.raises(TraceError, match="more than 4 GB"):
            read_trace(file)
