"""A finished segment ends with its summary, in a frame that zstd skips."""

import os
import struct
from typing import BinaryIO

import msgspec

from mltop.recording.checksums import passes_checksum, with_checksum
from mltop.recording.summary import Summary

_SKIPPABLE = 0x184D2A50
_HEADER, _FOOTER = struct.Struct("<II"), struct.Struct("<QI4s")
_MARK, _MOST_BYTES = b"mltp", 2**18


def as_trailer(summary: Summary, offset: int) -> bytes:
    """Return the trailer. Its `offset` in the file tells one segment from several that were joined with `cat`."""
    text = with_checksum(msgspec.json.encode(summary))
    return _HEADER.pack(_SKIPPABLE, len(text) + _FOOTER.size) + text + _FOOTER.pack(offset, len(text), _MARK)


def read_trailer(file: BinaryIO) -> bytes | None:
    """Return the unchecked text of the trailer, or None if the segment was not finished."""
    end = file.seek(0, os.SEEK_END) - _FOOTER.size
    if end < 0:
        return None
    file.seek(end)
    offset, length, mark = _FOOTER.unpack(file.read(_FOOTER.size))
    if mark != _MARK or length > _MOST_BYTES or offset + _HEADER.size + length != end:
        return None
    file.seek(end - length)
    return file.read(length)


def summary_in(trailer: bytes) -> Summary | None:
    """Return the summary that a trailer holds, if it passes its checksum."""
    try:
        return msgspec.json.decode(trailer, type=Summary) if passes_checksum(trailer) else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
