"""The CPU stacks were captured from PyTorch 2.13 and shortened. Those with CUDA's names are made up from its API."""

import importlib.util
import json
import re
from datetime import datetime, timezone
from pathlib import Path

import pytest

from mltop.analysis.profile.attribution import Attributor
from mltop.analysis.profile.native.profile import native_profile
from mltop.analysis.profile.native.symbols import is_native, without_overload
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.stacks.native_output import parse_recording
from mltop.model.readings import Frame

TORCH = "/venv/lib/python3.11/site-packages/torch"
KEY = (7, datetime.now(timezone.utc))


def native(*names, library=f"{TORCH}/lib/libtorch_cpu.so"):
    return tuple(Frame(name, library, 0) for name in names)


def layer(name, file, line):
    return (Frame("Module._call_impl", f"{TORCH}/nn/modules/module.py", 1789), Frame(name, f"{TORCH}/{file}", line))


def own(line):
    return (*native("0x7fa9bbc4524a", library="/usr/lib/libc.so.6"), Frame("<module>", "/job/train.py", line))


LINEAR = own(12) + layer("Linear.forward", "nn/modules/linear.py", 134)
CONV = own(12) + layer("Conv2d._conv_forward", "nn/modules/conv.py", 560)
BACKWARD = (
    *own(13),
    Frame("Tensor.backward", f"{TORCH}/_tensor.py", 623),
    Frame("_engine_run_backward", f"{TORCH}/autograd/graph.py", 979),
)
LINES = {
    LINEAR[-1]: "return F.linear(input, self.weight, self.bias)",
    CONV[-1]: "return F.conv2d(",
    own(14)[-1]: "total += loss.item()",
}
ENGINE = native("torch::autograd::Engine::thread_main")
QUEUE = ENGINE + native("torch::autograd::ReadyQueue::pop", "std::condition_variable::wait")
DEVICE = native("torch::autograd::python::PythonEngine::thread_init", "torch::autograd::Engine::thread_init")
POOLING = ENGINE + native(
    "torch::autograd::generated::MaxPool2DWithIndicesBackward0::apply",
    "at::_ops::max_pool2d_with_indices_backward::call",
    "at::_ops::max_pool2d_with_indices_backward::redispatch",
)
FILL = POOLING + native("at::_ops::zero_::call", "at::_ops::fill__Scalar::call", "at::native::fill_out")
REDUCER = ENGINE + native("c10d::Reducer::finalize_backward")
GEMM = native("mkl_blas_def_sgemm_kernel_0_zen")
GENERATED = native("0x7f26a642b0dc", library="?")
STREAM_WAIT = native("cudaStreamSynchronize", library="libcudart.so.12") + native("0x7f00", library="libcuda.so.1")


def profile_of(main, *others, skip=0):
    """By way of py-spy's format."""
    indices = {}
    labels = ["thread (7): MainThread", *(f"thread ({8 + number})" for number in range(len(others)))]
    profiles = [
        {"samples": [[indices.setdefault(f, len(indices)) for f in (Frame(label, "", 0), *each)] for each in stacks]}
        for label, stacks in zip(labels, (main, *others), strict=True)
    ]
    data = json.dumps({"profiles": profiles, "shared": {"frames": [frame._asdict() for frame in indices]}})
    window = parse_recording(data.encode(), b"Samples: 9 Errors: 0", KEY, 100, 120, skip)
    return native_profile(window, Attributor(load_ruleset()), LINES, ["pytorch"])


def shares(profile):
    return {op.name: op.pct for op in profile.ops}


@pytest.mark.parametrize(
    ("stack", "phase", "name", "module"),
    [
        (BACKWARD + POOLING, "backward", "max_pool2d_with_indices_backward", "MaxPool2DWithIndicesBackward0"),
        (BACKWARD + FILL, "backward", "fill_", "MaxPool2DWithIndicesBackward0"),
        (BACKWARD + native("torch::autograd::AccumulateGrad::apply"), "backward", "AccumulateGrad", "AccumulateGrad"),
        (BACKWARD + GEMM, "backward", "mm", None),
        (LINEAR + GEMM, "forward", "addmm", "Linear"),
        (LINEAR + native("at::_ops::linear::call", "at::_ops::mm::redispatch") + GEMM, "forward", "mm", "Linear"),
        (BACKWARD + native("0x7f00", library="libcublasLt.so.12"), "backward", "mm", None),
        (BACKWARD + native("0x7f00", library="libcuda.so.1"), "backward", "(CUDA driver)", None),
        (BACKWARD + REDUCER + native("pthread_cond_wait"), "communication", "all_reduce", None),
        (BACKWARD + REDUCER + STREAM_WAIT, "communication", "all_reduce", None),
        (BACKWARD + REDUCER + native("at::_ops::copy_::call"), "backward", "copy_", None),
        (own(14) + native("at::_ops::_local_scalar_dense::call") + STREAM_WAIT, "sync", "_local_scalar_dense", None),
        (LINEAR + native("at::_ops::nonzero::call") + STREAM_WAIT, "sync", "nonzero", "Linear"),
    ],
)
def test_native_frames_name_the_op(stack, phase, name, module):
    (op,) = profile_of([stack]).ops
    assert (op.phase, op.name, op.module, op.source) == (phase, name, module, "native")
    assert op.site == f"/job/train.py:{stack[1].line}"


def test_without_a_known_symbol_the_python_frames_do():
    (op,) = profile_of([LINEAR + native("torch::PythonArgParser::raw_parse")]).ops
    assert (op.name, op.source) == ("linear", "line")


def test_generated_kernels_are_told_by_what_the_model_calls():
    with_conv = profile_of([CONV + GENERATED, BACKWARD + GENERATED])
    assert shares(with_conv) == {"mkldnn_convolution": 50, "convolution_backward": 50}
    assert shares(profile_of([LINEAR + GENERATED, BACKWARD + GENERATED])) == {"addmm": 50, "mm": 50}


def test_device_threads_refine_the_wait_in_backward_and_nothing_else():
    profile = profile_of(
        [LINEAR + GEMM, BACKWARD + QUEUE, BACKWARD + QUEUE, BACKWARD + QUEUE],
        [DEVICE + FILL, DEVICE + FILL, GEMM, DEVICE + QUEUE],
    )
    assert (profile.thread, profile.samples, profile.phases["backward"]) == ("MainThread", 4, 75)
    assert shares(profile) == {"addmm": 25, "fill_": 25, "mm": 25, "Tensor.backward": 25}
    assert {op.site for op in profile.ops if op.phase == "backward"} == {"/job/train.py:13"}


def test_several_devices_share_the_time():
    profile = profile_of([BACKWARD + QUEUE] * 4, [DEVICE + FILL] * 4, [GEMM] * 4)
    assert shares(profile) == {"fill_": 50, "mm": 50}


def test_a_device_thread_that_starts_late_lines_up():
    assert shares(profile_of([LINEAR + GEMM, BACKWARD + QUEUE], [DEVICE + FILL])) == {"addmm": 50, "fill_": 50}


def test_recomputation_on_a_device_thread_is_backward():
    recomputed = DEVICE + ENGINE + LINEAR[2:] + GEMM
    profile = profile_of([BACKWARD + QUEUE] * 2, [recomputed] * 2)
    assert (profile.thread, profile.phases["backward"], shares(profile)) == ("MainThread", 100, {"addmm": 100})


def test_the_burst_after_the_first_pause_is_left_out():
    profile = profile_of([BACKWARD + FILL] * 10 + [BACKWARD + GEMM] * 100, skip=10)
    assert (shares(profile), profile.samples, profile.margin_pct) == ({"mm": 100}, 100, 9.8)


def test_native_frames_are_never_the_users_code():
    profile = profile_of([BACKWARD + native("at::_ops::mm::call", library="/home/me/pytorch/build/libtorch_cpu.so")])
    assert [frame.name for frame in profile.frames if not frame.library] == ["<module>"]
    assert is_native(Frame("at::native::mm", "/src/Blas.cpp", 12))
    assert not is_native(Frame("<module>", "/usr/bin/train", 12))


def test_every_op_of_pytorch_loses_its_overload_and_no_more():
    table = (
        Path(importlib.util.find_spec("torchgen").origin).with_name("packaged") / "ATen/native/native_functions.yaml"
    )
    ops = re.findall(r"^- func: (\w+)(?:\.(\w+))?\(", table.read_text(encoding="utf-8"), re.MULTILINE)
    symbols = {f"{name}_{overload}".removesuffix("_" * (not overload)): name for name, overload in ops}
    wrong = {symbol for symbol, name in symbols.items() if without_overload(symbol) != name}
    assert len(ops) > 2000
    assert wrong <= {"scatter_reduce", "scatter_reduce_out"}  # `scatter.reduce` is spelled as another op is
