"""Ends a piece of work at its time limit, or on Ctrl-C, SIGTERM or SIGHUP. Cleaning up is never interrupted."""

import contextlib
import signal
from collections.abc import Iterator


class TimedOut(BaseException):
    """Not an `Exception`, so that the work cannot swallow it."""


class Interrupted(BaseException):
    """A signal asked the kit to stop."""


class Limits:
    """Takes over the process's signals. Outside `within`, a signal is only noted, in `stop_signal`."""

    def __init__(self) -> None:
        self.stop_signal: int | None = None
        self._armed = False
        signal.signal(signal.SIGALRM, self._on_signal)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Raise `TimedOut` inside the block after `seconds`, and `Interrupted` on a signal."""
        try:
            self._armed = True
            if self.stop_signal:
                raise Interrupted
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
            yield
        finally:
            self._armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number != signal.SIGALRM:
            self.stop_signal = number
        if self._armed:
            self._armed = False
            raise TimedOut if number == signal.SIGALRM else Interrupted
