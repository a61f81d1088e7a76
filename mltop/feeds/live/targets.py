"""Checks the processes and users that the options name, and explains why one cannot be reached."""

import contextlib
import pwd
from collections.abc import Iterable, Iterator

import psutil

from mltop.collectors.stacks.ptrace import sudo_command
from mltop.feeds.feed import FeedError


def is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess, OverflowError):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def check_named(pids: Iterable[int], users: Iterable[str]) -> None:
    for pid in pids:
        if not is_running(pid):
            raise FeedError(f"there is no process with PID {pid}")
    for user in users:
        try:
            if not user.isdecimal():
                pwd.getpwnam(user)
        except KeyError:
            raise FeedError(f"there is no user named {user}") from None


@contextlib.contextmanager
def explained(pid: int) -> Iterator[None]:
    """Turn psutil's errors about this PID into a FeedError with the remedy."""
    try:
        yield
    except psutil.NoSuchProcess:
        raise FeedError(f"PID {pid} has exited.") from None
    except psutil.AccessDenied:
        raise FeedError(f"PID {pid} belongs to another user. Run: {sudo_command()}") from None
