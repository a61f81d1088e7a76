"""On synthetic XSpaces."""

import gzip

import pytest

from mltop.feeds.capture.local import read_file
from mltop.model.spans import TraceError
from tests.capture.synthetic import ALL_REDUCE, H100, summary_of
from tests.capture.xspace import jax_space, plane, space


def test_a_gpus_streams_are_read_and_the_lines_that_repeat_them_are_not():
    summary = summary_of(jax_space())
    (gpu,) = summary.devices
    assert (summary.host, summary.window_s, gpu.index, gpu.name) == ("synthetic", 1e-3, 1, H100)
    assert (gpu.compute_s, gpu.nccl_s, gpu.copy_s, gpu.idle_s, gpu.overlap_pct) == (300e-6, 300e-6, 50e-6, 100e-6, 25)
    assert {each.name: each.op for each in summary.kernels} == {
        "gemm": "dot.1",
        ALL_REDUCE: "all-reduce.2",
        "MemcpyD2H": None,
    }


def test_a_launch_is_a_runtime_call_although_it_has_its_kernels_name_and_op():
    assert [(op.name, op.kind, op.calls, op.self_s, op.total_device_s) for op in summary_of(jax_space()).ops] == [
        ("all-reduce.2", "op", 1, None, 400e-6),
        ("dot.1", "op", 1, None, 300e-6),
        ("PjitFunction(step)", "annotation", 1, 40e-6, 700e-6),
        ("KernelLaunch", "runtime", 2, 10e-6, 0),
    ]


def test_tensorflows_op_has_its_host_time_and_its_kernels_in_one_row():
    stats = {"correlation_id": 7, "tf_op": "model/dense/MatMul:MatMul"}
    host = plane("/host:CPU", [("tf", 0, ("model/dense/MatMul:MatMul", 0, 30, {}), ("gemm", 10, 5, stats))])
    op = summary_of(space(host, plane("/device:GPU:0", [("Stream #7", 0, ("gemm", 20, 200, stats))]))).ops[0]
    assert (op.name, op.calls, op.self_s, op.device_s) == ("MatMul", 1, 25e-6, 200e-6)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_read_gzipped_or_not(tmp_path, pack):
    (path := tmp_path / "trace").write_bytes(pack(jax_space()))
    assert read_file(path) == summary_of(jax_space(), trace=str(path))


def test_no_room_to_unpack_it_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(TraceError, match=r"cannot be copied to a temporary file: No such file.*TMPDIR"):
        summary_of(gzip.compress(jax_space()))
