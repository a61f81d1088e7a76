"""Builds synthetic traces in Kineto's format. No GPU made them: every time in them is invented. Times are in µs."""

import contextlib
import gzip
import io
import itertools
import json
from math import prod
from pathlib import Path

from mltop.analysis.capture.summary import summarize
from mltop.collectors.traces.reader import read_trace
from mltop.hook.mltop_capture.protocol import EDGE
from mltop.model.capture import CapturedProcess

H100 = "NVIDIA H100 80GB HBM3"
BF16 = "c10::BFloat16"
MAIN, AUTOGRAD = 4100, 4177
COMPUTE_STREAM, COPY_STREAM, NCCL_STREAM = 7, 13, 20
EPOCH_US = 5_000_000_000_000

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_{}_n_tilesize128x256x64_warpgroupsize2x1x1_execute_segment_k_off_kernel"
_TRAITS = "Flash_{}_kernel_traits<128, 128, 64, 4, false, false, cutlass::bfloat16_t>, false, true, false, true"
FLASH = f"void pytorch_flash::flash_fwd_kernel<{_TRAITS.format('fwd')}>(pytorch_flash::Flash_fwd_params)"
FLASH_BACKWARD = (
    f"void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<{_TRAITS.format('bwd')}>"
    "(pytorch_flash::Flash_bwd_params)"
)
NORM = (
    "void at::native::(anonymous namespace)::vectorized_layer_norm_kernel<c10::BFloat16, float>"
    "(int, float, c10::BFloat16 const*, c10::BFloat16 const*, c10::BFloat16 const*, float*, float*, c10::BFloat16*)"
)
ADAM = (
    "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<at::native::(anonymous namespace)::"
    "FusedOptimizerTensorListMetadata<4>, at::native::(anonymous namespace)::FusedAdamMathFunctor<float, 4> >(float*)"
)
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
TO_DEVICE, TO_HOST, FILL = "Memcpy HtoD (Pinned -> Device)", "Memcpy DtoH (Device -> Pinned)", "Memset (Device)"


def elementwise(functor):
    arguments = f"at::native::{functor}, std::array<char*, 3ul>"
    return f"void at::native::vectorized_elementwise_kernel<4, {arguments} >(int, {arguments})"


ADD = elementwise("CUDAFunctor_add<c10::BFloat16>")
GELU, GELU_BACKWARD = (
    elementwise(
        f"{name}(at::TensorIteratorBase&, at::native::GeluType)::{{lambda()#2}}::operator()() const::"
        "{lambda()#4}::operator()() const::{lambda(c10::BFloat16)#1}"
    )
    for name in ("GeluCUDAKernelImpl", "GeluBackwardCUDAKernelImpl")
)


class SyntheticTrace:
    """Each event goes where it is put. The methods return it, so that a test can still change it."""

    def __init__(self, window_us=None, *, rank=None, devices=(H100,), host="synthetic"):
        self.events, self.rank, self.devices, self.host = [], rank, devices, host
        self._op_ids, self._launch_ids = itertools.count(1), itertools.count(1_000_001)
        if window_us:
            self.window(0, window_us)

    def event(self, category, name, start, length, pid=MAIN, tid=MAIN, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        self.events.append(event := event | {"ts": round(EPOCH_US + start, 3), "dur": round(length, 3), "args": args})
        return event

    def window(self, start, length, *, by_hook=True):
        for edge in (start, start + length) if by_hook else ():
            self.event("user_annotation", EDGE, edge, 0)
        return self.event("Trace", "PyTorch Profiler (0)", start, length, "Spans", "PyTorch Profiler")

    def op(self, name, start, length, *inputs, dtype=BF16, thread=MAIN, category="cpu_op"):
        """An input is a tensor's shape, or the text of any other value."""
        args = {"External id": next(self._op_ids)}
        if inputs:
            args["Concrete Inputs"] = [each if isinstance(each, str) else "" for each in inputs]
            args["Input type"] = ["Scalar" if isinstance(each, str) else dtype for each in inputs]
            args["Input Dims"] = [[] if isinstance(each, str) else list(each) for each in inputs]
        return self.event(category, name, start, length, tid=thread, **args)

    def launch(self, op, start, length=1, name="cudaLaunchKernel"):
        args = {"correlation": next(self._launch_ids)} | ({"External id": op["args"]["External id"]} if op else {})
        category = "cuda_runtime" if name.startswith(("cuda", "hip")) else "cuda_driver"
        return self.event(category, name, start, length, tid=op["tid"] if op else MAIN, **args)

    def kernel(self, name, start, length, launch=None, *, device=0, stream=COMPUTE_STREAM):
        """Or a copy, by its name. Without `launch`, it was launched before the trace began."""
        category = {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}.get(name[:6], "kernel")
        links = launch["args"] if launch else {"correlation": next(self._launch_ids)}
        return self.event(category, name, start, length, device, stream, device=device, stream=stream, **links)

    def document(self):
        about = {} if self.rank is None else {"distributedInfo": {"backend": "nccl", "rank": self.rank}}
        return {
            "schemaVersion": 1,
            "synthetic": True,
            "deviceProperties": [{"id": index, "name": name} for index, name in enumerate(self.devices)],
            **about,
            "host_name": self.host,
            "traceEvents": self.events,
            "traceName": "synthetic",
        }

    def encode(self):
        return json.dumps(self.document()).encode()

    def write(self, path):
        """Gzipped where the name says so."""
        path = Path(path)
        path.write_bytes(gzip.compress(self.encode(), mtime=0) if path.suffix == ".gz" else self.encode())
        return path

    def summary(self, **known):
        return summary_of(self.encode(), **known)


def summary_of(content, **known):
    return summarize(read_trace(io.BytesIO(content)), CapturedProcess(**known))


class _Training:
    """A host that enqueues faster than its device works, and waits for it once a step."""

    TOKENS, WIDTH, HEADS = 16384, 4096, (4, 32, 4096, 128)

    def __init__(self, trace, slowness):
        self.trace, self.slowness, self.now, self.thread = trace, slowness, 200.0, MAIN
        self.free_at = dict.fromkeys((COMPUTE_STREAM, COPY_STREAM, NCCL_STREAM), 0.0)

    @contextlib.contextmanager
    def call(self, name, *inputs, category="cpu_op"):
        start = self.now
        op = self.trace.op(name, start, 0, *inputs, thread=self.thread, category=category)
        self.now += 6
        yield op
        self.now += 3
        op["dur"] = round(self.now - start, 3)
        self.now += 2

    def enqueue(self, op, kernel, length, stream=COMPUTE_STREAM, api="cudaLaunchKernel", after=0.0):
        launch = self.trace.launch(op, self.now, 5, api)
        self.now += 6
        start = max(self.now + 4, self.free_at[stream] + 2, after)
        length = round(length * (self.slowness if stream == COMPUTE_STREAM else 1))
        self.trace.kernel(kernel, start, length, launch, stream=stream)
        self.free_at[stream] = start + length

    def simple(self, name, kernel, length):
        with self.call(name, (self.TOKENS, self.WIDTH)) as op:
            self.enqueue(op, kernel, length)

    def matmul(self, rows, inner, columns, layout):
        with self.call("aten::mm", (rows, inner), (inner, columns)) as op:
            self.enqueue(op, FILL, 2, api="cudaMemsetAsync")
            self.enqueue(op, GEMM.format(layout), 2 * rows * inner * columns / 680e6 + 8, api="cudaLaunchKernelExC")

    def linear(self, inner, columns):
        with self.call("aten::linear", (self.TOKENS, inner), (columns, inner), ""):
            self.matmul(self.TOKENS, inner, columns, "tn")

    def linear_backward(self, inner, columns):
        with self.call("autograd::engine::evaluate_function: MmBackward0"), self.call("MmBackward0"):
            self.matmul(columns, self.TOKENS, inner, "nt")
            self.matmul(self.TOKENS, columns, inner, "nn")

    def forward(self):
        width, qkv = self.WIDTH, [self.HEADS] * 3
        self.simple("aten::native_layer_norm", NORM, 130)
        self.linear(width, 3 * width)
        with (
            self.call("aten::scaled_dot_product_attention", *qkv, "", "0.", "False"),
            self.call("aten::_scaled_dot_product_flash_attention", *qkv, "0.", "False", "False"),
            self.call("aten::_flash_attention_forward", *[(4, 4096, 32, 128)] * 3) as op,
        ):
            self.enqueue(op, FLASH, 4 * prod(self.HEADS) * 4096 / 330e6)
        self.linear(width, width)
        self.simple("aten::add", ADD, 140)
        self.linear(width, 4 * width)
        self.simple("aten::gelu", GELU, 390)
        self.linear(4 * width, width)
        self.simple("aten::add", ADD, 140)

    def backward(self):
        width = self.WIDTH
        self.linear_backward(4 * width, width)
        self.simple("aten::gelu_backward", GELU_BACKWARD, 560)
        self.linear_backward(width, 4 * width)
        self.linear_backward(width, width)
        with (
            self.call("autograd::engine::evaluate_function: ScaledDotProductFlashAttentionBackward0"),
            self.call("aten::_scaled_dot_product_flash_attention_backward", *[self.HEADS] * 5),
            self.call("aten::_flash_attention_backward", *[(4, 4096, 32, 128)] * 5) as op,
        ):
            self.enqueue(op, FLASH_BACKWARD, 10 * prod(self.HEADS) * 4096 / 290e6)
        self.linear_backward(width, 3 * width)
        with (
            self.call("c10d::allreduce_"),
            self.call("record_param_comms") as op,
            self.call("nccl:all_reduce", (12 * width * width,), category="user_annotation"),
        ):
            self.enqueue(op, ALL_REDUCE, 7400, NCCL_STREAM, "cuLaunchKernelEx", self.free_at[COMPUTE_STREAM])

    def step(self, layers):
        with self.call("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", category="user_annotation"):
            self.now += 9000
        with self.call("aten::to", (4, 4096, 4096)), self.call("aten::copy_", (4, 4096, 4096)) as op:
            self.enqueue(op, TO_DEVICE, 2700, COPY_STREAM, "cudaMemcpyAsync")
        self.free_at[COMPUTE_STREAM] = self.free_at[COPY_STREAM]
        for _ in range(layers):
            self.forward()
        self.thread = AUTOGRAD
        for _ in range(layers):
            self.backward()
        self.thread, self.free_at[COMPUTE_STREAM] = MAIN, max(self.free_at.values())
        with self.call("Optimizer.step#AdamW.step", category="user_annotation"), self.call("aten::_fused_adamw_") as op:
            self.enqueue(op, ADAM, 1900 * layers)
        with self.call("aten::item", ()), self.call("aten::_local_scalar_dense", ()) as op:
            self.enqueue(op, TO_HOST, 3, api="cudaMemcpyAsync")
            self.trace.launch(op, self.now, self.free_at[COMPUTE_STREAM] + 5 - self.now, "cudaStreamSynchronize")
            self.now = self.free_at[COMPUTE_STREAM] + 6


def training_trace(rank=0, *, steps=3, layers=4, slowness=1.0, device=H100, host="synthetic"):
    """One rank of a data-parallel transformer in bfloat16. `slowness` stretches its compute kernels."""
    trace = SyntheticTrace(rank=rank, devices=(device,), host=host)
    training = _Training(trace, slowness)
    for _ in range(steps):
        training.step(layers)
    trace.window(0, training.now + 100)
    return trace
