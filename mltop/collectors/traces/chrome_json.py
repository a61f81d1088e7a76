"""The JSON of a Chrome trace, decoded a batch of events at a time, with only the fields that Kineto's reader needs."""

import contextlib
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from mltop.model.spans import TraceError

LARGEST_EVENT_BYTES = 16 * 10**6
_START = b'{"traceEvents":['
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_NAME = re.compile(r'("cat": "\w+",\s*"name": )"((?:(?!"cat": ).){,65536}?)"(?=,\s*"pid": )', re.DOTALL)
_NO_NUMBER = re.compile(r'(?<=": )-?(inf|nan|Infinity|NaN)(?=\s*[,}])')
# What a truncated file can end in: an open string, or part of an escape, a number or a keyword.
_PARTIAL_TOKEN = re.compile(r'"[^"]*|\\?[\w.+-]*')
_DECODE_ERRORS = (msgspec.DecodeError, ArithmeticError, RecursionError, UnicodeError)
_ABSENT = msgspec.Raw()

T = TypeVar("T")


class Arguments(msgspec.Struct, frozen=True, gc=False):
    op_id: Any = msgspec.field(name="External id", default=0)
    early_op_id: Any = msgspec.field(name="external id", default=0)
    correlation: Any = 0
    device: Any = None
    shapes: msgspec.Raw = msgspec.field(name="Input Dims", default=_ABSENT)
    early_shapes: msgspec.Raw = msgspec.field(name="Input dims", default=_ABSENT)
    types: msgspec.Raw = msgspec.field(name="Input type", default=_ABSENT)
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=_ABSENT)
    strides: msgspec.Raw = msgspec.field(name="Input Strides", default=_ABSENT)


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: Any = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Any = None
    dur: Any = None
    args: Arguments | None = None


class Part(msgspec.Struct):
    """A part of the document. The trace's metadata may come before its events, or after them."""

    events: list[Event] = msgspec.field(name="traceEvents", default=[])
    devices: Any = msgspec.field(name="deviceProperties", default=None)
    job: Any = msgspec.field(name="distributedInfo", default=None)
    host_name: Any = None


class Malformed(Exception):
    """The JSON is not a valid trace. The caller knows whether that means damage, or another kind of file."""


# A float cannot hold the nanoseconds of a time since 1970.
_PART, _BATCH = msgspec.json.Decoder(Part, float_hook=Decimal), msgspec.json.Decoder(list[Event], float_hook=Decimal)


def read_parts(chunks: Iterator[bytes]) -> Iterator[Part]:
    """Yield the document in parts. Raises Malformed, or TraceError if it is empty or truncated."""
    head, rest = _find_events(chunks)
    try:
        yield _decode(_PART, head + b"]}")
    except _DECODE_ERRORS:
        raise Malformed("its header is not as PyTorch writes it") from None
    tried_bytes = 0
    for chunk in chunks:
        # Trying a huge event again after each chunk would take quadratic time.
        due = len(rest) >= 2 * tried_bytes or len(rest) + len(chunk) > LARGEST_EVENT_BYTES
        # A cut within an event, or after the last, does not decode. Nor does damage, which `_last_part` reports.
        if due and (cut := _BETWEEN_EVENTS.search(chunk)):
            try:
                yield Part(_decode(_BATCH, b"[%b%b}]" % (rest, chunk[: cut.start()])))
                rest, chunk, tried_bytes = b"", chunk[cut.end() :], 0
            except _DECODE_ERRORS:
                tried_bytes = len(rest)
        if len(rest := rest + chunk) > LARGEST_EVENT_BYTES:
            with contextlib.suppress(TraceError):  # it may be something else, such as a second trace
                _last_part(_START + rest)
            raise Malformed(f"it has an event of more than {LARGEST_EVENT_BYTES // 10**6} MB")
    yield _last_part(_START + rest)


def _find_events(chunks: Iterator[bytes]) -> tuple[bytes, bytes]:
    """Read up to the first event, and return the bytes before it and the bytes read from there on."""
    text = next(chunks).removeprefix(b"\xef\xbb\xbf")
    searched = 0
    while not (opening := _OPENING.search(text, searched)):
        if len(text) > LARGEST_EVENT_BYTES or text.lstrip()[:1] not in b"{":
            raise Malformed("it has no events")
        if not (chunk := next(chunks, b"")):
            if not text.strip():
                raise TraceError("is empty.")
            _last_part(text)
            raise Malformed("it has no events")
        text, searched = text + chunk, len(text) - 100
    return text[: opening.end()], text[opening.end() :]


def _last_part(text: bytes) -> Part:
    try:
        return _decode(_PART, text)
    except _DECODE_ERRORS as error:
        if type(error) is msgspec.DecodeError:  # its subclass is for valid JSON of the wrong type
            raise _syntax_error(_repaired(text).decode()) from None
        raise Malformed("it has an event that is not as PyTorch writes it") from None


def _syntax_error(text: str) -> Exception:
    """Return the error for text that is not one JSON document. Unlike msgspec, `json` gives the fault's position."""
    try:
        _, end = json.JSONDecoder(object_pairs_hook=len, parse_int=len).raw_decode(text := text.strip())
        if end < len(text):
            return Malformed("something follows its end")
    except json.JSONDecodeError as error:
        if _PARTIAL_TOKEN.fullmatch(re.sub(r'\\["\\]', "", text[error.pos :])):  # an escaped quote ends no string
            return TraceError.truncated()
    except RecursionError:
        pass
    return Malformed("part of it is not valid JSON")


def _decode(decoder: "msgspec.json.Decoder[T]", text: bytes) -> T:
    try:
        return decoder.decode(text)
    except _DECODE_ERRORS:
        return decoder.decode(_repaired(text))


def _repaired(text: bytes) -> bytes:
    """Return valid JSON for Kineto's faults: unescaped names, `nan` and `inf`, and one release's missing value."""
    valid = text.decode(errors="replace").replace('"Process Group Description": ,', "")
    return _NAME.sub(lambda match: match[1] + _quoted(match[2]), _NO_NUMBER.sub("null", valid)).encode()


def _quoted(name: str) -> str:
    try:
        msgspec.json.decode(f'"{name}"', type=str)
    except msgspec.DecodeError:
        return msgspec.json.encode(name).decode()
    return f'"{name}"'
