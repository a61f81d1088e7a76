"""The Chrome trace that PyTorch's profiler writes, read as a stream."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from mltop.collectors.traces.chrome_json import Arguments, Event, Malformed, Part, read_parts
from mltop.model.spans import LATEST_NS, LONGEST_NAME, DeviceSpan, HostSpan, Inputs, Span, Trace, TraceError, Window

# The capitalized ones are from before PyTorch 1.13. ROCm uses CUDA's. The rest, such as `gpu_user_annotation` and
# `cuda_sync`, lie on a device's streams without being work.
_KINDS: dict[str | None, str] = {
    **dict.fromkeys(("cpu_op", "Operator"), "op"),
    "user_annotation": "annotation",
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "Runtime"), "runtime"),
    **dict.fromkeys(("kernel", "Kernel"), "kernel"),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), "copy"),
    "Trace": "window",
}
_NOT_KINETO = (
    "is not a trace from PyTorch's profiler. It should be what export_chrome_trace() writes,"
    " or an .xplane.pb of JAX or TensorFlow, gzipped or not."
)
_NO_ARGUMENTS = Arguments()
_LATEST_US = LATEST_NS // 1000


def read_kineto(chunks: Iterator[bytes]) -> Trace:
    trace = Trace(iter(()), framework="pytorch")
    trace.spans = _spans(read_parts(chunks), trace)
    return trace


def _spans(parts: Iterator[Part], trace: Trace) -> Iterator[Span]:
    is_kineto, number = False, 0
    try:
        for part in parts:
            _describe(trace, part)
            is_kineto |= part.devices is not None
            for event in part.events:
                number += 1
                if event.ph == "X" and (kind := _KINDS.get(event.cat)) and (span := _span(kind, event, number)):
                    is_kineto = True
                    yield span
    except Malformed as error:
        raise TraceError(f"is damaged: {error}." if is_kineto else _NOT_KINETO) from None
    if not is_kineto:
        raise TraceError(_NOT_KINETO)


def _describe(trace: Trace, part: Part) -> None:
    if isinstance(part.host_name, str):
        trace.host = part.host_name[:LONGEST_NAME]
    if isinstance(part.job, dict) and type(rank := part.job.get("rank", "")) in (int, Decimal):
        trace.rank = int(rank) if 0 <= rank < 2**31 else None
    for device in part.devices if isinstance(part.devices, list) else ():
        if isinstance(device, dict) and isinstance(name := device.get("name"), str):
            trace.device_names[_number(device.get("id"))] = name[:LONGEST_NAME]
            trace.device_units[_number(device.get("id"))] = _number(device.get("numSms"))


def _span(kind: str, event: Event, number: int) -> Span | None:
    name, args = event.name, event.args or _NO_ARGUMENTS
    try:
        if not (isinstance(name, str) and -_LATEST_US < event.ts < _LATEST_US and event.dur < _LATEST_US):
            raise TypeError
        name, start, length = name[:LONGEST_NAME], int(event.ts * 1000), int(event.dur * 1000) if event.dur > 0 else 0
    except (ArithmeticError, TypeError):
        raise Malformed(f"event {number:,} is not as PyTorch writes it") from None
    if kind == "runtime":
        return HostSpan(kind, name, (event.pid, event.tid), start, length, _number(args.correlation))
    if kind == "window":
        return Window(start, length) if name.startswith("PyTorch Profiler") else None
    op_id = _number(args.op_id or args.early_op_id)
    if kind in ("kernel", "copy"):
        device = _number(event.pid if args.device is None else args.device)
        return DeviceSpan(kind == "copy", name, device, start, length, _number(args.correlation), op_id)
    shapes = args.shapes or args.early_shapes
    inputs = Inputs(bytes(shapes), bytes(args.types), bytes(args.values), bytes(args.strides)) if shapes else None
    return HostSpan(kind, name, (event.pid, event.tid), start, length, op_id, inputs)


def _number(value: Any) -> int:
    """Return an id as an integer, or 0. A trace that went through a data frame has its ids as 7.0."""
    return int(value) if type(value) in (int, Decimal) and 0 <= value < 2**63 else 0
