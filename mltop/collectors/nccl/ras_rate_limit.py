"""Limits the rate of RAS queries, across all mltop processes of this host and from one run to the next."""

import errno
import hashlib
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from mltop.model.readings import SourceError

# Common to all users whatever their TMPDIR, writable in most containers, and never a network file system.
FOLDER = "/dev/shm"
_PREFIX = "mltop-ras-"
_KEEP_S = 600


class RateLimit:
    """Keeps an empty file for each key (a job or a port) and user, whose mtime is that of the last query."""

    def __init__(self, keys: Sequence[str], interval_s: float) -> None:
        self._names = [_PREFIX + hashlib.sha256(key.encode()).hexdigest()[:16] for key in keys]
        self._interval_s = interval_s
        self._too_soon = SourceError(
            "pending",
            f"It was asked less than {interval_s:g} s ago, or a job that shares its port was. Try again then.",
        )

    def check(self) -> None:
        """Raise SourceError if the last query was too recent."""
        with _as_source_error():
            for name in os.listdir(FOLDER):
                if name.startswith(_PREFIX):
                    self._check(name)

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with ExitStack() as held:
            with _as_source_error():
                for name in self._names:
                    # An abstract socket is a lock that all users can take, and that ends with its holder.
                    lock = held.enter_context(socket.socket(socket.AF_UNIX))
                    try:
                        lock.bind(f"\0{name}")
                    except OSError as error:
                        raise (self._too_soon if error.errno == errno.EADDRINUSE else error) from None
            self.check()
            self._touch()
            held.callback(self._touch)
            yield

    def _check(self, name: str) -> None:
        path = os.path.join(FOLDER, name)
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            age_s = abs(time.time() - status.st_mtime)
            if age_s < self._interval_s and name.rpartition("-")[0] in self._names:
                raise self._too_soon.with_traceback(None)
            if age_s > _KEEP_S and status.st_uid == os.geteuid():
                os.unlink(path)

    def _touch(self) -> None:
        with _as_source_error():
            for name in self._names:
                path = os.path.join(FOLDER, f"{name}-{os.geteuid()}")
                with suppress(FileExistsError):
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
                os.utime(path, follow_symlinks=False)


@contextmanager
def _as_source_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"Not asked, because the rate limit for queries needs files in {FOLDER}: {error.strerror}."
        raise SourceError("unavailable", detail) from None
