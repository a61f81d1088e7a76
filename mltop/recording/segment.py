"""Reads one compressed segment, whole, cut off, or still growing."""

import fcntl
import os
import stat
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mltop.recording.limits import LINE_BYTES, SEGMENT_BYTES, SEGMENT_LINES, RecordingError
from mltop.recording.lines import Grouper, headers_in, passes_checksum, read_header
from mltop.recording.summary import Summarizer, Summary, read_trailer, summary_in
from mltop.recording.zstd import zstd

MAGIC = b"\x28\xb5\x2f\xfd"
# zstd drops the output of a call that meets damage, so each call gets little.
_INPUT_BYTES, _OUTPUT_BYTES = 256, 2**20
_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 27}


def open_regular(path: Path) -> BinaryIO:
    """Open a regular file, and refuse any other: a pipe would block, and a device may never end."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise RecordingError(f"{path.name} is a pipe or a device. Save it as a file first")
    return file


class _Inflater:
    """Decompresses a file into lines. Each call of `lines` continues where the last one stopped."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._decompressor = zstd.ZstdDecompressor(options=_OPTIONS)
        self._pending = bytearray()
        self._bytes = self._lines = self.frames = 0
        self.count = self.checked_count = 0  # of the lines given, and of those in frames that zstd has found whole
        self.damaged = self.within_frame = False

    def lines(self) -> Iterator[bytes]:
        with open_regular(self._path) as file:
            file.seek(self._offset)
            while not self.damaged and (data := file.read(_INPUT_BYTES)):
                self._offset += len(data)
                try:
                    for text in self._inflate(data):
                        yield from self._split(text)
                except zstd.ZstdError:
                    self.damaged = True
        if self._pending and not (self.within_frame or self.damaged):
            yield from self._split(b"\n")
            self.checked_count = self.count

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while data or not self._decompressor.needs_input:
            self.within_frame = True
            yield self._decompressor.decompress(data, _OUTPUT_BYTES)
            data = b""
            if self._decompressor.eof:
                data, self.within_frame, self.frames = self._decompressor.unused_data, False, self.frames + 1
                self.checked_count = self.count
                self._decompressor = zstd.ZstdDecompressor(options=_OPTIONS)

    def _split(self, text: bytes) -> Iterator[bytes]:
        self._bytes += len(text)
        *ended, rest = text.split(b"\n", SEGMENT_LINES)
        self._lines += len(ended)
        if self._bytes > SEGMENT_BYTES or max(self._lines, self.frames) >= SEGMENT_LINES:
            raise RecordingError(
                f"{self._path.name} unpacks to more than {SEGMENT_BYTES >> 20} MiB or {SEGMENT_LINES:,} lines, "
                "which is the limit for a compressed file"
            )
        if len(self._pending) + len(ended[0] if ended else rest) > LINE_BYTES:
            raise RecordingError(f"{self._path.name} has a line of over {LINE_BYTES >> 20} MiB, which is the limit")
        if ended:
            ended[0], self._pending = bytes(self._pending) + ended[0], bytearray()
        self._pending += rest
        for line in ended:
            if line and not line.isspace():
                self.count += 1
                yield line


class Segment:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.summary: Summary | None = None
        self.finished = self.damaged = self.last_round_incomplete = False
        self.unchecked = False  # it is cut off before zstd's checksum, and its lines have none of their own
        self._has_trailer = False
        self._whole_pass: _Inflater | None = None
        self._scan: tuple[_Inflater, Grouper[None], Summarizer] | None = None
        self.refresh()

    def refresh(self) -> None:
        if self.finished:
            return
        with open_regular(self.path) as file:
            trailer = read_trailer(file)
        self._has_trailer = trailer is not None
        if summary := trailer and summary_in(trailer):
            self.summary, self.finished, self.last_round_incomplete, self._scan = summary, True, False, None
            return
        inflater, grouper, summarizer = self._scan = self._scan or (_Inflater(self.path), Grouper(), Summarizer())
        for line in self._verified_lines(inflater):
            if header := read_header(line):
                for group in grouper.add(header, None):
                    summarizer.add(headers_in(group))
            else:
                self.damaged = True
        self.summary, self.last_round_incomplete = summarizer.summary, bool(grouper.pending)
        self.finished = self._has_trailer or (bool(inflater.frames) and not (inflater.within_frame or inflater.damaged))
        self.unchecked &= not self.finished
        if self.finished:
            self.stop_following()

    def stop_following(self) -> None:
        """Free the memory that it takes to follow a growing file."""
        self._scan = None

    def is_being_written(self) -> bool:
        try:
            with open_regular(self.path) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def lines(self) -> Iterator[bytes]:
        """Yield the lines that pass their checksum. Any other marks the segment as damaged."""
        return self._verified_lines(_Inflater(self.path))

    def _verified_lines(self, inflater: _Inflater) -> Iterator[bytes]:
        for line in inflater.lines():
            if passes_checksum(line) or self._passes_frame_checksum(inflater.count, line):
                yield line
            else:
                self.damaged = True
        self.damaged |= inflater.damaged

    def _passes_frame_checksum(self, number: int, line: bytes) -> bool:
        """Return whether zstd's checksum covers a line without its own, as in a file that a user has compressed."""
        if (whole := self._whole_pass) is None:
            deque((whole := _Inflater(self.path)).lines(), maxlen=0)
            self._whole_pass = whole
        if number <= whole.checked_count:
            return True
        # A line that never had a checksum begins otherwise than one whose checksum is damaged.
        uncheckable = not (whole.damaged or self._has_trailer) and line.startswith(b'{"schema":')
        self.unchecked |= uncheckable
        return uncheckable
