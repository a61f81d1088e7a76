"""Captures of synthetic traces, and made-up ones."""

import functools

from mltop.analysis.capture.summary import merge_captures
from mltop.model.capture import Capture, CapturedProcess, DeviceTime, Kernel, Roofline, RooflinePoint, TimedOp
from tests.capture.synthetic import training_trace

HUNG = CapturedProcess(host="synthetic9", pid=77, rank=3, state="stalled", detail="It does not answer.")


@functools.cache
def rank(number=0, slowness=1.0):
    trace = training_trace(number, steps=1, layers=2, slowness=slowness, host=f"synthetic{number // 2}")
    return trace.summary(pid=4100 + number, paused_s=0.4)


def one_rank():
    return merge_captures([rank()])


def four_ranks():
    """The third is slow, and the fourth hangs."""
    return merge_captures([rank(0), rank(1), rank(2, 1.3), HUNG])


def point(op="aten::mm", flops=10**12, moved_bytes=10**9, time_s=0.01, dtype="bfloat16", shapes="8×8 @ 8×8"):
    figures = {"flops": flops, "moved_bytes": moved_bytes, "time_s": time_s}
    return RooflinePoint(op=op, kind="matmul", shapes=shapes, dtype=dtype, calls=1, **figures)


def roofline(*points, peak=1e15, bandwidth=1e12):
    return Roofline(
        flops=1,
        window_s=1,
        flops_per_s=1,
        dtype="bfloat16",
        peak_flops_per_s=peak,
        peak_bytes_per_s=bandwidth,
        busy_s=1,
        counted_pct=50,
        counted_ops=tuple({each.op: None for each in points}),
        points=points,
    )


def op(name, kernels=(), seconds=0.001, calls=1):
    launched = tuple(Kernel(name=each, kind="compute", calls=calls, device_s=seconds, op=name) for each in kernels)
    device_s = seconds * len(launched) if launched else None
    return TimedOp(name=name, kind="op", calls=calls, self_s=seconds, device_s=device_s, kernels=launched)


def of(*ops, roofline=None, window_s=1.0, device="GPU", **process):
    kernels = tuple(kernel for each in ops for kernel in each.kernels)
    busy = DeviceTime(
        index=0, name=device, window_s=window_s, compute_s=window_s, nccl_s=0, copy_s=0, idle_s=0, overlapped_nccl_s=0
    )
    figures = {"ops": ops, "kernels": kernels, "roofline": roofline}
    process = {"pid": 1, "framework": "pytorch", "window_s": window_s, "devices": (busy,) if kernels else ()} | process
    return Capture(processes=(CapturedProcess(**figures, **process),), **figures)


def extremes():
    zeros = point(flops=0), point(moved_bytes=0), point(time_s=0)
    far_apart = point(flops=2, moved_bytes=10**12, time_s=900), point(flops=10**19, moved_bytes=4, time_s=1e-9)
    return {
        "empty": of(window_s=0),
        "zero": of(op("aten::mm", ["k"], 0, 0), roofline=roofline(*zeros), window_s=0),
        "huge": of(op("語" * 99, ["語" * 2000], 98765.0, 1_234_567_890), roofline=roofline(*far_apart)),
        "no roof": of(op("a"), roofline=roofline(point(), peak=None)),
        "low roof": of(op("a"), roofline=roofline(point(), peak=1e3, bandwidth=None)),
        "failed": Capture(processes=(HUNG,)),
    }
