"""Ends a command without a screen on SIGINT, SIGTERM or SIGHUP, as Unix tools do."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Coroutine, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Hold back the signals that end mltop until the block is done."""
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in _ENDING}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def unwind_on_signals() -> None:
    """Make a signal raise SystemExit, so that children end and partial files go, even while a full pipe blocks."""

    def leave(number: int, frame: FrameType | None) -> None:
        sys.exit(128 + number)

    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, leave)


def run_until_signalled(work: Coroutine[Any, Any, T]) -> T:
    unwind_on_signals()
    return asyncio.run(work)
