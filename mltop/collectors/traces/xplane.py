"""The XSpace protobuf that the profilers of JAX and TensorFlow write. It is read in place."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mltop.hook.mltop_capture.protocol import EDGE
from mltop.model.spans import LATEST_NS, LONGEST_NAME, DeviceSpan, HostSpan, Span, Trace, TraceError, Window

_DAMAGED = "is truncated or damaged: it is not a whole XSpace."
_GPU = re.compile(r"/device:GPU:(\d{1,4})")
_TF_OP = re.compile(r"[\w./>-]+:(\w+)")
_EAGER = "EagerLocalExecute: "
_REGIONS = ("PjitFunction(", "tf_function_call", "Iterator::", "backend_compile", EDGE)
_COPIES = ("Memcpy", "Memset", "MEMCPY")
_DRIVER_CALL = re.compile(r"(cu|cuda|hip)[A-Z]\w*|Mem(cpy|set|ory)\w*")
_STATS = {"hlo_op", "tf_op", "step_num", "correlation_id", "gpu_device_name", "profile_start_time", "profile_stop_time"}


class _Plane(NamedTuple):
    name: str
    lines: list[memoryview]
    events: dict[int, tuple[str, str]]  # name and display name, by id
    stat_names: dict[int, str]
    wanted: set[int]  # the ids of `_STATS`
    stats: list[memoryview]


def read_xplane(space: memoryview) -> Trace:
    try:
        planes = [_plane(value) for number, value in _fields(space) if number == 1]
        names = {
            int(gpu[1]): str(name)
            for plane in planes
            if (gpu := _GPU.match(plane.name)) and (name := _plane_stats(plane).get("gpu_device_name"))
        }
        # The host's name comes last. Without it, a file that ends between two planes would pass for whole.
        return Trace(_spans(planes), host=_text(dict(_fields(space))[4]) or None, device_names=names)
    except (LookupError, TypeError, ValueError):
        raise TraceError(_DAMAGED) from None


def _spans(planes: list[_Plane]) -> Iterator[Span]:
    try:
        for plane in planes:
            stats = _plane_stats(plane)
            if 0 < (length := stats.get("profile_stop_time", 0) - stats.get("profile_start_time", 0)) < LATEST_NS:
                yield Window(0, length)  # where it has these, events count from the start
            if gpu := _GPU.match(plane.name):
                yield from _device_spans(plane, int(gpu[1]))
            elif plane.name == "/host:CPU":
                yield from _host_spans(plane)
    except (LookupError, TypeError, ValueError):
        raise TraceError(_DAMAGED) from None


def _host_spans(plane: _Plane) -> Iterator[HostSpan]:
    """Yield the host's ops, launches and annotations. Most other events are the runtime's own bookkeeping."""
    for thread, line in enumerate(plane.lines):
        for (name, display_name), start, length, stats in _events(plane, line):
            if "correlation_id" in stats:
                # A launch has the name of its kernel, and the stats of the op around it.
                kind, name = "runtime", match[0] if (match := _DRIVER_CALL.match(name)) else "KernelLaunch"
            elif "hlo_op" in stats:
                kind = "op"
            elif match := _TF_OP.fullmatch(name):
                kind, name = "op", display_name or match[1]
            elif name.startswith(_EAGER) and not name.startswith(f"{_EAGER}__inference"):
                kind, name = "op", name.removeprefix(_EAGER)
            elif name.startswith(_REGIONS) or "step_num" in stats:
                kind = "annotation"
            else:
                continue
            yield HostSpan(kind, name, thread, start, length, _launch_id(stats))


def _device_spans(plane: _Plane, device: int) -> Iterator[DeviceSpan]:
    """Yield the kernels and copies of a GPU's streams. Its other lines repeat the same events, grouped."""
    for line in plane.lines:
        if _text(dict(_fields(line)).get(2, b"")).startswith("Stream"):
            for (name, _), start, length, stats in _events(plane, line):
                op = stats.get("hlo_op") or str(stats.get("tf_op", "")).rpartition(":")[2]
                is_copy = name.startswith(_COPIES)
                yield DeviceSpan(is_copy, name, device, start, length, _launch_id(stats), op=str(op) or None)


def _launch_id(stats: dict[str, Any]) -> int:
    return int(stats.get("correlation_id", 0)) % LATEST_NS


def _events(plane: _Plane, line: memoryview) -> Iterator[tuple[tuple[str, str], int, int, dict[str, Any]]]:
    line_start = next((value for number, value in _fields(line) if number == 3), 0)
    for number, event in _fields(line):
        if number == 4:
            single, stats = {}, {}
            for field, value in _fields(event):
                if field != 4:
                    single[field] = value
                # Most stats are of no use here, and their id comes first.
                elif value[:1] != b"\x08" or _varint(value, 1)[0] in plane.wanted:
                    stats.update(_stat(plane, value))
            start, length = line_start + single.get(2, 0) // 1000, single.get(3, 0) // 1000
            if abs(start) < LATEST_NS and length >= 0:
                yield plane.events[single.get(1, 0)], start, length, stats


def _plane(message: memoryview) -> _Plane:
    name, lines, events, stat_names, stats = "", [], {}, {}, []
    for number, value in _fields(message):
        if number == 2:
            name = _text(value)
        elif number == 3:
            lines.append(value)
        elif number == 4:
            entry = dict(_fields(value))
            metadata = dict(_fields(entry[2]))
            events[entry.get(1, 0)] = _text(metadata.get(2, b"")), _text(metadata.get(4, b""))
        elif number == 5:
            entry = dict(_fields(value))
            stat_names[entry.get(1, 0)] = _text(dict(_fields(entry[2])).get(2, b""))
        elif number == 6:
            stats.append(value)
    wanted = {number for number, text in stat_names.items() if text in _STATS}
    return _Plane(name, lines, events, stat_names, wanted, stats)


def _plane_stats(plane: _Plane) -> dict[str, Any]:
    return {name: value for message in plane.stats for name, value in _stat(plane, message).items()}


def _stat(plane: _Plane, message: memoryview) -> dict[str, Any]:
    """Return a wanted stat's integer or text by name. A frequent text is stored as the name of another stat."""
    stat = dict(_fields(message))
    if (number := stat.get(1, 0)) not in plane.wanted:
        return {}
    value = _text(stat[5]) if 5 in stat else plane.stat_names[stat[7]] if 7 in stat else stat.get(3, stat.get(4, 0))
    return {plane.stat_names[number]: value}


def _text(value: memoryview | bytes) -> str:
    return str(value[:LONGEST_NAME], errors="replace")


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Yield each field of a protobuf message as its number and its value: a signed integer, or bytes."""
    offset, end = 0, len(message)
    while offset < end:
        tag, offset = (tag, offset + 1) if (tag := message[offset]) < 0x80 else _varint(message, offset)
        if (wire := tag & 7) == 0:
            value, offset = _varint(message, offset)
            yield tag >> 3, value - 2**64 if value >= 2**63 else value
        else:
            size, offset = _varint(message, offset) if wire == 2 else ({1: 8, 5: 4}[wire], offset)
            if (offset := offset + size) > end:
                raise ValueError
            yield tag >> 3, message[offset - size : offset]


def _varint(message: memoryview, offset: int) -> tuple[int, int]:
    if (byte := message[offset]) < 0x80:
        return byte, offset + 1
    value = 0
    for count, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value % 2**64, offset + count + 1
    raise ValueError
