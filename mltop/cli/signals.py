"""Ends a command without a screen on SIGINT, SIGTERM or SIGHUP, as Unix tools do."""

import asyncio
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Coroutine, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_S = 5.0  # for unwinding; a hub takes up to half of it to hang up
_RESEND_S = 0.1
_deferring = threading.Lock()
_unwinding = False
_status: int | None = None


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Hold back the signals that end mltop until the block is done."""
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in _ENDING}
    try:
        with _deferring:
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def unwind_on_signals(status: int | None = None) -> None:
    """Make a signal raise SystemExit, so that children end and partial files go, even while a full pipe blocks.

    The process exits after a few seconds even if that gets stuck. Its `status` is 128 plus the signal by default.
    """
    global _status
    _status = status
    _start_watchdog()
    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _leave)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)  # a launcher's mask is inherited


def run_until_signalled(work: Coroutine[Any, Any, T], status: int | None = None) -> T:
    unwind_on_signals(status)
    return asyncio.run(work)


def _leave(number: int, frame: FrameType | None) -> None:
    global _unwinding
    _unwinding = True
    sys.exit(_exit_status(number))


def _exit_status(number: int) -> int:
    return 128 + number if _status is None else _status


@functools.cache
def _start_watchdog() -> None:
    report = sys.unraisablehook

    def note_dropped(unraisable: "sys.UnraisableHookArgs") -> None:
        global _unwinding
        if unraisable.exc_type is SystemExit:
            _unwinding = False
        else:
            report(unraisable)

    sys.unraisablehook = note_dropped
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    threading.Thread(target=_enforce_exit, args=(arrivals,), name="signals", daemon=True).start()


def _enforce_exit(arrivals: int) -> None:
    """Wait for a signal, repeat it until the main thread unwinds, and exit if that takes too long.

    Python runs a handler only between the main thread's instructions, so a signal that comes just before a blocking
    call waits for that call's end. It also drops an exception that is raised in `__del__` or a weakref's callback.
    """
    while signal.getsignal(number := os.read(arrivals, 1)[0]) is not _leave and not _unwinding:
        pass  # not ours, or deferred and raised again later
    for _ in range(round(_GRACE_S / _RESEND_S)):  # in steps, since mltop may be suspended meanwhile
        time.sleep(_RESEND_S)
        if not _unwinding:
            signal.pthread_kill(threading.main_thread().ident or 0, number)
    with _deferring:
        os._exit(_exit_status(number))  # as after SIGKILL, the children and any capture end by themselves
