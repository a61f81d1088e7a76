"""Opens files that a job names. It chooses the paths, so they resolve in its own root and with its owner's rights."""

import copy
import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from mltop.collectors.sysfs import read_text

_STATUS_LINE = re.compile(r"\n(Uid|Gid|Groups|NSpid|VmSize|VmLib|SigCgt):(.*)")

_LINKS_PER_PATH = 40
_CLOCK_SLACK_S = 2  # a file server stamps files by its own clock

# A path as the process would give it, or the number of one of its open descriptors.
PathOrFd = str | int


class JobFile(NamedTuple):
    """A regular file, held by an O_PATH handle. Only `read` really opens it."""

    handle: int
    status: os.stat_result

    @property
    def signature(self) -> tuple[int, int, int, int]:
        """The device and inode, which tell the file, and the size and mtime, which tell a change."""
        return self.status.st_dev, self.status.st_ino, self.status.st_size, self.status.st_mtime_ns

    def predates(self, started: float) -> bool:
        """Return whether it was last written before that time, in seconds since 1970."""
        return self.status.st_mtime < started - _CLOCK_SLACK_S

    def read(self, max_bytes: int, offset: int = 0) -> bytes:
        # Files in /proc have size 0, and some never end.
        if (size := min(max_bytes, self.status.st_size - offset)) <= 0:
            return b""
        descriptor = os.open(f"/proc/self/fd/{self.handle}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)


class JobFiles:
    """One process's view of the file system. Every method raises OSError, and can block on a hung mount."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.status = {
            name: value.split() for name, value in _STATUS_LINE.findall(read_text(f"/proc/{pid}/status") or "")
        }
        if not self.status.get("Uid"):
            raise ProcessLookupError(errno.ESRCH, "the process has exited")
        self.uid = int(self.status["Uid"][0])
        self.own_pid = int(self.status.get("NSpid", [str(pid)])[-1])  # in its own PID namespace
        self._groups = frozenset(map(int, [self.status["Gid"][0], *self.status.get("Groups", ())]))
        self._root = f"/proc/{pid}/root"

    def rooted(self, folder: str) -> "JobFiles":
        """Return a view with the same rights in which absolute paths begin at our `folder`. It outlasts the process."""
        view = copy.copy(self)
        view._root = folder
        return view

    @contextmanager
    def open(self, location: PathOrFd) -> Iterator[JobFile]:
        with ExitStack() as handles:
            if isinstance(location, int):
                handle = _open_path(handles, f"/proc/{self.pid}/fd/{location}", 0)
            else:
                handle = self._resolve(location, handles)
            status = os.fstat(handle)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "not a regular file")
            self._require(status, stat.S_IROTH)
            yield JobFile(handle, status)

    def list_folder(self, path: str) -> list[str]:
        with ExitStack() as handles:
            handle = self._resolve(path, handles)
            self._require(os.fstat(handle), stat.S_IROTH)
            return os.listdir(f"/proc/self/fd/{handle}")

    @contextmanager
    def folder(self, path: str) -> Iterator[str]:
        """Yield a short path to a folder of the job's, which is valid inside the block."""
        with ExitStack() as handles:
            yield f"/proc/self/fd/{self._resolve(path, handles)}"

    def own_path(self, path: str) -> str:
        """Return a path from /proc as the process would give it. The two differ under chroot."""
        root = os.readlink(f"/proc/{self.pid}/root").rstrip("/")
        return (path.removeprefix(root) or "/") if f"{path}/".startswith(f"{root}/") else path

    def _require(self, status: os.stat_result, permission: int) -> None:
        """Raise unless the job's owner has `permission`, an S_I*OTH bit. If we are the owner, the kernel checks."""
        shift = 6 if status.st_uid == self.uid else 3 if status.st_gid in self._groups else 0
        if self.uid not in (0, os.geteuid()) and not status.st_mode & (permission << shift):
            raise PermissionError(errno.EACCES, "the job's owner may not read it")

    def _resolve(self, path: str, handles: ExitStack) -> int:
        """Return a handle for a path, walked by hand: the kernel would follow an absolute link out of a container."""
        if not path.startswith("/"):
            path = os.path.join(self.own_path(os.readlink(f"/proc/{self.pid}/cwd")), path)
        resolved = [_open_path(handles, self._root, os.O_DIRECTORY)]
        remaining, links = path.split("/")[::-1], 0
        while remaining:
            name = remaining.pop()
            if name in ("", "."):
                continue
            self._require(os.fstat(resolved[-1]), stat.S_IXOTH)
            if links > _LINKS_PER_PATH:
                raise OSError(errno.ELOOP, "too many links")
            if name == "..":
                resolved = resolved[:-1] or resolved
            elif stat.S_ISLNK(os.fstat(entry := _open_path(handles, name, os.O_NOFOLLOW, resolved[-1])).st_mode):
                target = os.readlink(name, dir_fd=resolved[-1])
                resolved = resolved[:1] if target.startswith("/") else resolved
                remaining += target.split("/")[::-1]
                links += 1
            else:
                resolved.append(entry)
        return resolved[-1]


def _open_path(handles: ExitStack, name: str, flags: int, folder: int | None = None) -> int:
    try:
        handle = os.open(name, os.O_PATH | flags, dir_fd=folder)
    except ValueError:  # it has a NUL, or cannot be encoded
        raise OSError(errno.EINVAL, "not a file name") from None
    handles.callback(os.close, handle)
    return handle
