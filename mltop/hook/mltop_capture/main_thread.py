"""Runs a function in the job's main thread, from the hook's signal handler, between two Python lines."""

from __future__ import annotations

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

_POLL_S = 0.01
_BETWEEN_TRIES_S = 0.001

waiting: MainThreadCall | None = None  # the signal handler calls it


class MainThreadCall:
    """One call of `work` in the main thread. It is retried while it returns False, at an unsafe frame."""

    def __init__(self, work: Callable[[FrameType], bool]) -> None:
        self._work = work
        self._claim = threading.Lock()  # also against the handler's running inside itself
        self._due, self._done = True, False
        self._tried: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an event, safe in a signal handler
        self._error: BaseException | None = None

    def run(self, handler: object, is_cancelled: Callable[[], bool]) -> bool:
        """Wait for the call, from another thread. Return False if cancelled first, and raise what `work` raised."""
        global waiting
        waiting = self
        try:
            while not self._done:
                # One signal is enough for a thread that is inside a long call. Nor may the job's own handler get it.
                if self._due and signal.getsignal(signal.SIGURG) is handler:
                    self._due = False
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                    time.sleep(_BETWEEN_TRIES_S)
                if is_cancelled() and self._claim.acquire(blocking=False):
                    break
                # The next try follows at once: a rank that waits for a slower one is soon back in its collective.
                with contextlib.suppress(queue.Empty):
                    self._tried.get(timeout=_POLL_S)
        finally:
            waiting = None
        if self._error:
            raise self._error
        return self._done

    def __call__(self, frame: FrameType | None) -> None:
        if self._done or not self._claim.acquire(blocking=False):
            return
        try:
            self._done = frame is not None and self._work(frame)
        except BaseException as error:
            if not isinstance(error, Exception) or _came_from_jobs_handler(error):
                self._error, self._done = InterruptedError("one of the job's signal handlers raised an error"), True
                raise
            self._error, self._done = error.with_traceback(None), True
        finally:
            self._claim.release()
            self._due = True
            self._tried.put(None)


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _came_from_jobs_handler(error: Exception) -> bool:
    """Return whether a signal handler of the job raised this inside ours. A handler is passed its caller's frame."""
    traceback = error.__traceback__
    while traceback and (traceback := traceback.tb_next):
        if (caller := traceback.tb_frame.f_back) and any(
            value is caller for value in traceback.tb_frame.f_locals.values()
        ):
            return True
    return False
