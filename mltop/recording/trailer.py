"""A finished segment ends with its summary, in a frame that zstd skips."""

import os
import struct
from typing import BinaryIO

import msgspec

from mltop.recording.summary import Summary

_SKIPPABLE = 0x184D2A50
_HEADER, _FOOTER = struct.Struct("<II"), struct.Struct("<QI4s")
_MARK, _MOST_BYTES = b"mltp", 2**18


def as_trailer(summary: Summary, offset: int) -> bytes:
    """Its place in the file tells a whole segment from several that were joined with `cat`."""
    text = msgspec.json.encode(summary)
    return _HEADER.pack(_SKIPPABLE, len(text) + _FOOTER.size) + text + _FOOTER.pack(offset, len(text), _MARK)


def read_trailer(file: BinaryIO) -> Summary | None:
    end = file.seek(0, os.SEEK_END) - _FOOTER.size
    if end < 0:
        return None
    file.seek(end)
    offset, length, mark = _FOOTER.unpack(file.read(_FOOTER.size))
    if mark != _MARK or length > _MOST_BYTES or offset + _HEADER.size + length != end:
        return None
    file.seek(end - length)
    try:
        return msgspec.json.decode(file.read(length), type=Summary)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
