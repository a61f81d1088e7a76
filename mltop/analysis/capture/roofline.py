"""Compares the FLOPs of the counted ops with the device's peak."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from mltop.analysis.capture.device_time import known_windows
from mltop.analysis.capture.peaks import peak_of
from mltop.analysis.capture.timeline import NONE, Timeline
from mltop.model.capture import DeviceTime, Roofline, RooflinePoint, TimedOp


def find_roofline(
    timeline: Timeline, device_ns: Sequence[int], ops: Iterable[TimedOp], devices: Iterable[DeviceTime]
) -> Roofline | None:
    calls, runs = timeline.calls, timeline.runs
    counts, times = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    unfinished = _with_callers(timeline, timeline.queued)
    for call in _counted_calls(timeline):
        # Beside a device, an op without kernels ran on the CPU.
        if (time := device_ns[call] if runs.name else calls.length[call]) and call not in unfinished:
            counts[calls.name[call], calls.work[call]] += 1
            times[calls.name[call], calls.work[call]] += time
    points = []
    for (name, number), repeats in counts.items():
        work = timeline.works[number]
        point = RooflinePoint(
            op=timeline.names[name].text,
            kind=work.kind,
            shapes=work.shapes,
            dtype=work.dtype,
            calls=repeats,
            flops=repeats * work.flops,
            moved_bytes=repeats * work.moved_bytes,
            time_s=times[name, number] / 1e9,
        )
        points.append(point)
    if not points:
        return None
    if not runs.name:
        busy_s = sum(op.self_s or 0 for op in ops if op.kind == "op")
        window_ns = timeline.end_ns - timeline.start_ns
        return make_roofline(points, window_ns / 1e9, busy_s, []) if window_ns else None
    computing = [run for run, name in enumerate(runs.name) if timeline.names[name].kind == "compute"]
    used, windows = {runs.device[run] for run in computing}, known_windows(timeline)
    starts = {each: max(windows[each][0], _first_known(timeline, each)) for each in used}
    window_ns = sum(windows[each][1] - starts[each] for each in used)
    busy_s = sum(runs.length[run] for run in computing if runs.start[run] >= starts[runs.device[run]]) / 1e9
    computed_on = [device for device in devices if device.index in used]
    return make_roofline(points, window_ns / 1e9, busy_s, computed_on) if window_ns > 0 else None


def make_roofline(
    points: Sequence[RooflinePoint], window_s: float, busy_s: float, devices: Iterable[DeviceTime]
) -> Roofline:
    """Return the roofline of these points. It has a peak only if all the devices are of one kind."""
    by_type = Counter[str]()
    for point in points:
        by_type[point.dtype] += point.flops
    dtype, counted_s = by_type.most_common(1)[0][0], sum(point.time_s for point in points)
    peaks = {peak_of(device.name, dtype, device.units) for device in devices}
    peak, bandwidth = peaks.pop() if len(peaks) == 1 else (None, None)
    roofline = Roofline(
        flops=by_type.total(),
        window_s=round(window_s, 9),
        flops_per_s=round(by_type.total() / window_s, 1),
        dtype=dtype,
        peak_bytes_per_s=bandwidth,
        counted_ops=tuple(sorted({point.op for point in points})),
        busy_s=round(busy_s, 9),
        counted_pct=round(100 * counted_s / max(busy_s, counted_s), 1),
        points=tuple(sorted(points, key=lambda point: -point.time_s)),
    )
    return with_peak(roofline, peak, "table") if peak else roofline


def with_peak(roofline: Roofline, flops_per_s: float, source: str) -> Roofline:
    mfu_pct = round(100 * roofline.flops_per_s / flops_per_s, 2)
    return replace(roofline, peak_flops_per_s=flops_per_s, peak_source=source, mfu_pct=mfu_pct)


def _counted_calls(timeline: Timeline) -> Iterator[int]:
    """Yield the outermost calls with FLOPs, as a convolution may call matmuls.

    Autocast and DTensor call the same op again to run it, and then the inner call counts.
    """
    calls = timeline.calls
    nearest = calls.parent[:]  # for each call, itself or the next one above it that has work
    called_again = set()
    for call in calls.order:
        above = NONE if calls.parent[call] == NONE else nearest[calls.parent[call]]
        nearest[call] = above if calls.work[call] == NONE else call
        if calls.work[call] != NONE and above != NONE and calls.name[above] == calls.name[call]:
            called_again.add(above)
    covered = bytearray(len(calls.name))
    for call in calls.order:
        if calls.parent[call] != NONE and covered[calls.parent[call]]:
            covered[call] = True
        elif calls.work[call] != NONE and call not in called_again:
            covered[call] = True
            yield call


def _with_callers(timeline: Timeline, calls: Iterable[int]) -> set[int]:
    found = {NONE}
    for call in calls:
        while call not in found:
            found.add(call)
            call = timeline.calls.parent[call]
    return found


def _first_known(timeline: Timeline, device: int) -> int:
    """Return when the kernels of recorded ops begin. The host runs ahead, so a trace misses the first kernels' ops."""
    runs = timeline.runs
    own = [run for run in timeline.runs_by_device[device] if timeline.names[runs.name[run]].kind == "compute"]
    first = min((runs.start[run] for run in own if runs.call[run] != NONE), default=timeline.start_ns)
    missed = (min(runs.start[run] + runs.length[run], first) for run in own if runs.start[run] < first)
    return max(missed, default=timeline.start_ns)
