"""The text of the lines that a process was sampled on.

The process chooses these file names, so they are opened as it would see them and only where its owner could.
"""

import os
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple

from mltop.collectors.sysfs import read_text
from mltop.model.process import ProcessKey
from mltop.model.readings import Frame, SourceLines

FILE_LIMIT_BYTES = 4 * 2**20
LINE_LIMIT = 400
_LINES_PER_PROCESS = 20_000
_LINKS_PER_PATH = 40
_CLOCK_SLACK_S = 0.05  # start times come in clock ticks


class _Owner(NamedTuple):
    uid: int
    groups: frozenset[int]

    def may(self, status: os.stat_result, right: int) -> bool:
        """`right` is a permission bit for others. Where mltop runs as the owner, the kernel decides."""
        if self.uid in (0, os.geteuid()):
            return True
        shift = 6 if status.st_uid == self.uid else 3 if status.st_gid in self.groups else 0
        return bool(status.st_mode & (right << shift))


class SourceLineCollector:
    def __init__(self, is_generated: Callable[[str], bool] = lambda _: False) -> None:
        """A compiler's output is newer than the process, but is never edited."""
        self._is_generated = is_generated
        self._lines: dict[ProcessKey, SourceLines] = {}

    def read(self, wanted: Mapping[ProcessKey, Collection[Frame]]) -> dict[ProcessKey, SourceLines]:
        """All lines known for these processes. One that cannot be read is empty."""
        self._lines = {key: self._extend(key, self._lines.get(key, {}), frames) for key, frames in wanted.items()}
        return self._lines

    def _extend(self, key: ProcessKey, known: SourceLines, frames: Collection[Frame]) -> SourceLines:
        missing = sorted((frame for frame in frames if frame not in known), key=lambda frame: frame.file)
        if not missing:
            return known
        lines = dict(known) if len(known) < _LINES_PER_PROCESS else {}
        for path, group in groupby(missing, key=lambda frame: frame.file):
            text = _read_source(key, path, generated=self._is_generated(path))
            for frame in group:
                line = text[frame.line - 1] if 0 < frame.line <= len(text) else b""
                lines[frame] = line.strip()[:LINE_LIMIT].decode(errors="replace")
        return lines


def _read_source(key: ProcessKey, path: str, *, generated: bool) -> list[bytes]:
    pid, start_time = key
    try:
        with ExitStack() as descriptors:
            owner = _owner(pid)
            if not path.startswith("/"):
                path = os.path.join(os.readlink(f"/proc/{pid}/cwd"), path)
            found = _resolve(pid, path, owner, descriptors)
            status = os.fstat(found)
            if (
                not stat.S_ISREG(status.st_mode)
                or not 0 < status.st_size <= FILE_LIMIT_BYTES  # files in /proc have size 0, and some never end
                or (status.st_mtime > start_time.timestamp() + _CLOCK_SLACK_S and not generated)
                or not owner.may(status, stat.S_IROTH)
            ):
                return []
            with open(f"/proc/self/fd/{found}", "rb") as file:
                return file.read(FILE_LIMIT_BYTES).splitlines()
    except (OSError, ValueError, KeyError):
        return []


def _owner(pid: int) -> _Owner:
    fields = dict(line.split(":", 1) for line in (read_text(f"/proc/{pid}/status") or "").split("\n"))
    groups = [fields["Gid"].split()[0], *fields["Groups"].split()]
    return _Owner(int(fields["Uid"].split()[0]), frozenset(map(int, groups)))


def _resolve(pid: int, path: str, owner: _Owner, descriptors: ExitStack) -> int:
    """Walks the path by hand, because the kernel would follow an absolute link out of a container into our root."""

    def enter(name: str, flags: int, folder: int | None = None) -> int:
        descriptor = os.open(name, os.O_PATH | flags, dir_fd=folder)
        descriptors.callback(os.close, descriptor)
        return descriptor

    trail = [enter(f"/proc/{pid}/root", os.O_DIRECTORY)]
    ahead, links = path.split("/")[::-1], 0
    while ahead:
        name = ahead.pop()
        if name in ("", "."):
            continue
        if not owner.may(os.fstat(trail[-1]), stat.S_IXOTH) or links > _LINKS_PER_PATH:
            raise PermissionError(path)
        if name == "..":
            trail = trail[:-1] or trail
        elif stat.S_ISLNK(os.fstat(entry := enter(name, os.O_NOFOLLOW, trail[-1])).st_mode):
            target = os.readlink(name, dir_fd=trail[-1])
            trail = trail[:1] if target.startswith("/") else trail
            ahead += target.split("/")[::-1]
            links += 1
        else:
            trail.append(entry)
    return trail[-1]
