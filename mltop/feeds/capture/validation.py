"""Checks a node's summary of a trace beyond its types. Adding up and drawing rely on these checks."""

import msgspec

from mltop.model.capture import CapturedProcess, Roofline
from mltop.model.spans import LONGEST_NAME
from mltop.recording.checks import check_time

_SMALLEST, _LARGEST = 1e-9, 1e24  # traces count in nanoseconds
_NAMES = ("rank", "index")  # numbers that nothing is computed from
_LONGEST_TEXT = 4 * LONGEST_NAME
_FAILURES = ("unavailable", "denied", "stalled", "failed")


def read_summary(encoded: bytes | bytearray) -> CapturedProcess:
    """Return the decoded summary of one process. Raises ValueError if it is not plausible."""
    try:
        process = msgspec.json.decode(encoded, type=CapturedProcess)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{error!s:.200}") from None
    _check_sizes(process)
    if not process.pid or not (process.state == "ok" or (process.state in _FAILURES and process.detail)):
        raise ValueError("a process lacks its PID, or the cause of its failure")
    if process.time:
        check_time(process.time)
    if process.roofline:
        _check_roofline(process.roofline, process.window_s)
    return process


def _check_sizes(record: msgspec.Struct) -> None:
    for name in record.__struct_fields__:
        value = getattr(record, name)
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, msgspec.Struct):
                _check_sizes(each)
            elif isinstance(each, str):
                if len(each) > _LONGEST_TEXT:
                    raise ValueError(f"{name} is too long")
            elif isinstance(each, int | float) and not _is_in_range(abs(each) if name in _NAMES else each):
                raise ValueError(f"{name} is out of range")


def _is_in_range(number: float) -> bool:
    return not number or _SMALLEST <= number < _LARGEST


def _check_roofline(roofline: Roofline, window_s: float | None) -> None:
    divisors = (figure for point in roofline.points for figure in (point.flops, point.moved_bytes, point.time_s))
    if not (window_s and roofline.window_s and roofline.points and all(divisors)):
        raise ValueError("a time or a size in its roofline is zero")
