"""Unpacks a trace, and tells its format from its first bytes."""

import contextlib
import gzip
import mmap
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from mltop.collectors.traces.kineto import read_kineto
from mltop.collectors.traces.xplane import read_xplane
from mltop.model.spans import Trace, TraceError

LARGEST_BYTES = 4 * 10**9
_CHUNK = 2**18
# Real traces shrink to between a 5th and a 50th.
_MAX_COMPRESSION_RATIO, _ANY_RATIO_BYTES = 200, 32 * 10**6
# The first plane's tag and length, and then the tag of its id or name. JSON never holds those two bytes.
_XPLANE = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f][\x08\x12]")


def read_trace(file: BinaryIO) -> Trace:
    """Return the trace in a file, which must stay open until its spans are read. Both can raise TraceError."""
    with contextlib.suppress(OSError):  # one in memory has no descriptor
        _check_size(os.fstat(file.fileno()).st_size)
    start = file.read(_CHUNK)
    if _XPLANE.match(start):
        with contextlib.suppress(OSError, ValueError):  # a pipe cannot be mapped
            return read_xplane(_mapped(file.fileno()))
    chunks = _read_chunks(_Rewound(start, file), gzipped=start.startswith(b"\x1f\x8b"))
    start = next(chunks, b"")
    chunks = chain([start], chunks)
    return read_xplane(_spooled(chunks)) if _XPLANE.match(start) else read_kineto(chunks)


class _Rewound:
    """A file that reads from its beginning again, although `start` has been read. A pipe cannot seek."""

    def __init__(self, start: bytes, file: BinaryIO) -> None:
        self._start, self._file = start, file
        self.read_bytes = 0

    def read(self, size: int) -> bytes:
        part = self._start[self.read_bytes : self.read_bytes + size]
        part += self._file.read(size - len(part))
        self.read_bytes += len(part)
        return part


def _read_chunks(file: _Rewound, *, gzipped: bool) -> Iterator[bytes]:
    content = gzip.GzipFile(fileobj=file, mode="rb") if gzipped else file  # type: ignore[call-overload]
    size = 0
    try:
        while chunk := content.read(_CHUNK):
            size += len(chunk)
            if size > max(_ANY_RATIO_BYTES, _MAX_COMPRESSION_RATIO * file.read_bytes):
                raise TraceError(
                    f"unpacks to over {_MAX_COMPRESSION_RATIO} times its size, which no profiler's trace does."
                )
            _check_size(size)
            yield chunk
    except EOFError:
        raise TraceError.truncated() from None
    except (gzip.BadGzipFile, zlib.error):
        raise TraceError("is damaged: it cannot be unpacked.") from None


def _check_size(size: int) -> None:
    if size > LARGEST_BYTES:
        raise TraceError(f"holds more than {LARGEST_BYTES / 10**9:g} GB. Profile fewer steps.")


def _spooled(chunks: Iterator[bytes]) -> memoryview:
    try:
        with tempfile.TemporaryFile() as copy:
            copy.writelines(chunks)
            copy.flush()
            return _mapped(copy.fileno())
    except OSError as error:
        raise TraceError(f"cannot be copied to a temporary file: {error.strerror}. Set TMPDIR.") from None


def _mapped(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
