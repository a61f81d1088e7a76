"""Each op's calls and times, and its kernels, as `torch.profiler`'s own table defines them."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from mltop.analysis.capture.timeline import NONE, Timeline
from mltop.model.capture import Kernel, RooflinePoint, TimedOp


def total_device_ns(timeline: Timeline) -> Sequence[int]:
    """Return for each call the time of the kernels that it or its callees launched."""
    calls, runs = timeline.calls, timeline.runs
    device_ns = array("q", [0]) * len(calls.name)
    for call, length in zip(runs.call, runs.length, strict=True):
        if call != NONE:
            device_ns[call] += length
    for call in reversed(calls.order if runs.name else ()):
        if (parent := calls.parent[call]) != NONE:
            device_ns[parent] += device_ns[call]
    return device_ns


def time_kernels(timeline: Timeline) -> dict[int, list[Kernel]]:
    """Return the kernels, keyed by the index of their op's name."""
    runs, names = timeline.runs, timeline.names
    counts, times = Counter(zip(runs.op, runs.name, strict=True)), Counter[tuple[int, int]]()
    for op, name, length in zip(runs.op, runs.name, runs.length, strict=True):
        times[op, name] += length
    kernels = defaultdict(list)
    for (op, name), length in times.most_common():
        (kind, text), origin = names[name], None if op == NONE else names[op].text
        kernels[op].append(Kernel(name=text, kind=kind, calls=counts[op, name], device_s=length / 1e9, op=origin))
    return kernels


def time_ops(timeline: Timeline, device_ns: Sequence[int], kernels: dict[int, list[Kernel]]) -> list[TimedOp]:
    calls, names = timeline.calls, timeline.names
    counts, own, total, total_device = ([0] * len(names) for _ in range(4))
    children = Counter(parent for parent in calls.parent if parent != NONE)
    stack: list[int] = []
    depth = [0] * len(names)
    for call in calls.order:
        name, parent = calls.name[call], calls.parent[call]
        while stack and stack[-1] != parent:
            depth[calls.name[stack.pop()]] -= 1
        own[name] += calls.inside[call]
        if parent != NONE:
            own[calls.name[parent]] -= calls.inside[call]
        # An op that only hands over to another overload of itself is one call.
        counts[name] += parent == NONE or calls.name[parent] != name or children[parent] > 1
        if not depth[name]:
            total[name] += calls.length[call]
            total_device[name] += device_ns[call]
        stack.append(call)
        depth[name] += 1
    ops = []
    for number, (kind, text) in enumerate(names):
        launched = tuple(kernels.get(number, ()))
        device_s = round(sum(each.device_s for each in launched), 9)
        if counts[number] or launched:
            # One that XLA compiled has no call on the host, and each of its kernels runs once for it.
            op = TimedOp(name=text, kind=kind, calls=counts[number] or max(k.calls for k in launched), kernels=launched)
            if counts[number]:
                op = replace(op, self_s=own[number] / 1e9, total_s=total[number] / 1e9)
            if timeline.runs.name:
                op = replace(op, device_s=device_s, total_device_s=max(device_s, total_device[number] / 1e9))
            ops.append(op)
    return ops


def with_work(ops: Iterable[TimedOp], points: Iterable[RooflinePoint]) -> Iterable[TimedOp]:
    flops, moved = Counter[str](), Counter[str]()
    for point in points:
        flops[point.op] += point.flops
        moved[point.op] += point.moved_bytes
    return (replace(op, flops=flops.get(op.name), moved_bytes=moved.get(op.name)) for op in ops)
