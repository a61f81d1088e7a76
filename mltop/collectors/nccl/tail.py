"""Follows a growing file in steps of bounded size. It keeps no file open, so it never holds up an unmount."""

from typing import NamedTuple

from mltop.collectors.job_files import JobFile

_LONGEST_LINE = 65536
_OVERLAP = 64
_CLOCK_SLACK_S = 2  # a file server stamps files by its own clock


class Reach(NamedTuple):
    step_bytes: int  # read at once
    head_bytes: int  # read at the start of a file, however large it is
    backlog_bytes: int  # what lies further from the end than this is passed over


def predates(file: JobFile, started: float) -> bool:
    return file.status.st_mtime < started - _CLOCK_SLACK_S


class Tail:
    def __init__(self, reach: Reach, started: float) -> None:
        self._reach = reach
        self._started = started
        self._seen: tuple[int, ...] = ()
        self._start = self._offset = 0
        self._before = b""  # what was read last, to notice a file that was written anew
        self.behind = False

    def read(self, file: JobFile) -> tuple[bytes, bool]:
        """New lines, of which the first may lack its start, and whether some were passed over to reach them."""
        size = file.status.st_size
        seen, self._seen = self._seen, (file.status.st_dev, file.status.st_ino, size, file.status.st_mtime_ns)
        if seen == self._seen and not self.behind:
            return b"", False
        if predates(file, self._started):
            self._start = self._jump(file, size)
            return b"", False
        overlap = len(self._before)
        if seen[:2] != self._seen[:2] or file.read(overlap, self._offset - overlap) != self._before:
            self._start = self._jump(file, 0)
        skips = self._start + self._reach.head_bytes <= self._offset < size - self._reach.backlog_bytes
        if skips:
            self._jump(file, size - self._reach.backlog_bytes)
        data = file.read(self._reach.step_bytes, self._offset)
        self.behind = bool(data) and self._offset + len(data) < size
        whole = data.rfind(b"\n") + 1
        used = whole if len(data) - whole < _LONGEST_LINE else len(data)
        self._offset += used
        self._before = (self._before + data[max(used - _OVERLAP, 0) : used])[-_OVERLAP:]
        return data[:used], skips

    def _jump(self, file: JobFile, offset: int) -> int:
        overlap = min(offset, _OVERLAP)
        self._offset, self._before, self.behind = offset, file.read(overlap, offset - overlap), False
        return offset
