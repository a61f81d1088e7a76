"""Files that a process names. It chooses them, so they are opened as it would see them, where its owner could."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from mltop.collectors.sysfs import read_fields

_LINKS_PER_PATH = 40

# A path as the process would give it, or the number of one of its open descriptors.
Place = str | int


class JobFile(NamedTuple):
    """A regular file. Until `read`, it is not really open."""

    handle: int
    status: os.stat_result

    def read(self, most_bytes: int, offset: int = 0) -> bytes:
        # Files in /proc have size 0, and some never end.
        if (size := min(most_bytes, self.status.st_size - offset)) <= 0:
            return b""
        descriptor = os.open(f"/proc/self/fd/{self.handle}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)


class JobFiles:
    """Everything here raises OSError, and can block for as long as a file system does."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.status = {name: value.split() for name, value in read_fields(f"/proc/{pid}/status", ":").items()}
        if not self.status.get("Uid"):
            raise ProcessLookupError(errno.ESRCH, "the process has exited")
        self.uid = int(self.status["Uid"][0])
        self.own_pid = int(self.status.get("NSpid", [str(pid)])[-1])  # in its own PID namespace
        self._groups = frozenset(map(int, [self.status["Gid"][0], *self.status.get("Groups", ())]))

    @contextmanager
    def open(self, place: Place) -> Iterator[JobFile]:
        with ExitStack() as handles:
            if isinstance(place, int):
                found = _enter(handles, f"/proc/{self.pid}/fd/{place}", 0)
            else:
                found = self._resolve(place, handles)
            status = os.fstat(found)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "not a regular file")
            self._require(status, stat.S_IROTH)
            yield JobFile(found, status)

    def list_folder(self, path: str) -> list[str]:
        with ExitStack() as handles:
            found = self._resolve(path, handles)
            self._require(os.fstat(found), stat.S_IROTH)
            return os.listdir(f"/proc/self/fd/{found}")

    @contextmanager
    def folder(self, path: str) -> Iterator[str]:
        """A short path to it, which holds inside the block."""
        with ExitStack() as handles:
            yield f"/proc/self/fd/{self._resolve(path, handles)}"

    def own_path(self, path: str) -> str:
        """A path from /proc as the process would give it. The two differ under chroot."""
        root = os.readlink(f"/proc/{self.pid}/root").rstrip("/")
        return (path.removeprefix(root) or "/") if f"{path}/".startswith(f"{root}/") else path

    def _require(self, status: os.stat_result, right: int) -> None:
        """`right` is a permission bit for others. Where mltop runs as the owner, the kernel decides."""
        shift = 6 if status.st_uid == self.uid else 3 if status.st_gid in self._groups else 0
        if self.uid not in (0, os.geteuid()) and not status.st_mode & (right << shift):
            raise PermissionError(errno.EACCES, "the job's owner may not read it")

    def _resolve(self, path: str, handles: ExitStack) -> int:
        """Walks the path by hand: the kernel would follow an absolute link out of a container into our root."""
        if not path.startswith("/"):
            path = os.path.join(self.own_path(os.readlink(f"/proc/{self.pid}/cwd")), path)
        trail = [_enter(handles, f"/proc/{self.pid}/root", os.O_DIRECTORY)]
        ahead, links = path.split("/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name in ("", "."):
                continue
            self._require(os.fstat(trail[-1]), stat.S_IXOTH)
            if links > _LINKS_PER_PATH:
                raise OSError(errno.ELOOP, "too many links")
            if name == "..":
                trail = trail[:-1] or trail
            elif stat.S_ISLNK(os.fstat(entry := _enter(handles, name, os.O_NOFOLLOW, trail[-1])).st_mode):
                target = os.readlink(name, dir_fd=trail[-1])
                trail = trail[:1] if target.startswith("/") else trail
                ahead += target.split("/")[::-1]
                links += 1
            else:
                trail.append(entry)
        return trail[-1]


def _enter(handles: ExitStack, name: str, flags: int, folder: int | None = None) -> int:
    try:
        handle = os.open(name, os.O_PATH | flags, dir_fd=folder)
    except ValueError:  # it has a NUL, or cannot be encoded
        raise OSError(errno.EINVAL, "not a file name") from None
    handles.callback(os.close, handle)
    return handle
