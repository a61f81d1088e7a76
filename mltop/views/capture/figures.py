"""Figures derived from a capture, and their formats."""

from collections import defaultdict
from collections.abc import Sequence

from mltop.model.capture import DeviceTime, Roofline, TimedOp
from mltop.model.units import brief_time

# The parts of device time, each with a title and its meaning. A key is the phase whose colour the part takes.
DEVICE_PARTS = {
    "compute": ("compute", "With a kernel running that is not NCCL's"),
    "communication": ("NCCL", "With NCCL running and no compute, waiting for peers included"),
    "transfer": ("copy", "With only copies or fills running"),
    "idle": ("idle", "With nothing of this process running"),
}
ABOUT_NCCL = "NCCL and copy: only while no compute runs. Overlap: NCCL hidden by compute."


def exact_time(seconds: float) -> str:
    """Return a time with three digits, as ranks and runs are compared by a few percent."""
    for unit, value in (("s", seconds), ("ms", 1000 * seconds)):
        if 0.9995 <= value < 9.995:
            return f"{value:.2f} {unit}"
    return "<1 us" if 0 < seconds < 1e-6 else brief_time(seconds)


def exact_share(pct: float) -> str:
    """Return a percentage. Among thousands of ops most are tiny, so those are not rounded up."""
    return "<0.1%" if 0 < pct < 0.05 else f"{pct:,.{int(pct < 9.95)}f}%"


def per_byte(flops: float) -> str:
    return f"{flops:,.0f}" if flops >= 9.95 else f"{flops:.2g}"


def device_shares(device: DeviceTime) -> dict[str, float]:
    """Return the percentage of each of DEVICE_PARTS, or nothing if the window has no length."""
    times = device.compute_s, device.nccl_s, device.copy_s, device.idle_s
    pairs = zip(DEVICE_PARTS, times, strict=True)
    return {phase: 100 * time / device.window_s for phase, time in pairs} if device.window_s else {}


def by_host_time(ops: Sequence[TimedOp]) -> list[TimedOp]:
    return sorted((op for op in ops if op.self_s), key=lambda op: -(op.self_s or 0))


def op_rates(roofline: Roofline | None) -> dict[str, float]:
    """Return the FLOP/s of each counted op, while it ran."""
    flops, times = defaultdict[str, float](float), defaultdict[str, float](float)
    for point in roofline.points if roofline else ():
        flops[point.op] += point.flops
        times[point.op] += point.time_s
    return {name: flops[name] / time for name, time in times.items() if time}
