"""Many growing streams of bytes in one temporary file."""

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import IO

_HEAD = struct.Struct("QQ")  # a chunk's header: the offset of the stream's next chunk, and its own length
_NEXT = struct.Struct("Q")


class Spool:
    def __init__(self, file: IO[bytes], most_held_bytes: int = 4 * 2**20) -> None:
        self._file, self._most_held_bytes = file, most_held_bytes
        self._held: defaultdict[Hashable, bytearray] = defaultdict(bytearray)
        self._first: dict[Hashable, int] = {}
        self._last: dict[Hashable, int] = {}
        self._held_bytes = self._size = 0

    def add(self, stream: Hashable, data: bytes) -> None:
        self._held[stream] += data
        self._held_bytes += len(data)
        if self._held_bytes > self._most_held_bytes:
            self._flush()

    def read(self, stream: Hashable) -> Iterator[bytes]:
        position = self._first.get(stream)
        while position is not None:
            self._file.seek(position)
            following, length = _HEAD.unpack(self._file.read(_HEAD.size))
            yield self._file.read(length)
            position = following or None
        yield bytes(self._held.get(stream, b""))

    def _flush(self) -> None:
        for stream, data in self._held.items():
            if stream in self._last:
                self._file.seek(self._last[stream])
                self._file.write(_NEXT.pack(self._size))
            self._first.setdefault(stream, self._size)
            self._last[stream] = self._file.seek(self._size)
            self._size += self._file.write(_HEAD.pack(0, len(data)) + data)
        self._held.clear()
        self._held_bytes = 0
