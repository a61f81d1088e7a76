"""Runs one blocking collector on a thread of its own, so that a tick never waits past its deadline."""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from mltop.model.readings import Gap, SourceError
from mltop.model.snapshot import Source

T = TypeVar("T")

STALLED_AFTER_S = 1.0


class Poller(Generic[T]):
    """Keeps at most one read in flight. Its thread is a daemon, because a blocked C call must not hold up exit."""

    def __init__(self, name: str, every_s: float = 0) -> None:
        self.name = name
        self._every_s = every_s
        self.latest: T | None = None
        self._gap: Gap | None = None
        self.read_at: float | None = None
        self._asked_at = -math.inf
        self._in_flight: asyncio.Future[None] | None = None
        self._requests: queue.SimpleQueue[Callable[[], T] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    @property
    def is_idle(self) -> bool:
        return self._in_flight is None

    async def poll(self, read: Callable[[], T], timeout_s: float) -> T | None:
        """Start a read, and return the latest reading: an earlier one if this one is late, None if the source fails."""
        # A source that is stuck is left alone until it returns.
        if not self.is_idle or time.monotonic() - self._asked_at < self._every_s:
            return self.latest
        loop = asyncio.get_running_loop()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, args=(loop,), name=self.name, daemon=True)
            self._thread.start()
        self._in_flight = loop.create_future()
        self._asked_at = time.monotonic()
        self._requests.put(read)
        # Before Python 3.12, `wait_for` would lose a cancellation that comes together with the reading.
        await asyncio.wait([self._in_flight], timeout=timeout_s)
        return self.latest

    def take(self) -> T | None:
        """Return the latest reading, and forget it."""
        reading, self.latest = self.latest, None
        return reading

    def status(self) -> Source:
        now = time.monotonic()
        age_s = None if self.read_at is None else round(now - self.read_at, 2)
        gap, waited_s = self._gap, now - self._asked_at
        if not self.is_idle and (waited_s > STALLED_AFTER_S or (self.read_at is None and gap is None)):
            gap = Gap("stalled", f"No answer for {waited_s:.1f} s. It is read again as soon as it answers.")
        return Source(name=self.name, state=gap.state if gap else "ok", age_s=age_s, detail=gap.detail if gap else None)

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while read := self._requests.get():
            reading, gap = None, None
            try:
                reading = read()
            except SourceError as error:
                gap = error.gap
            except Exception as error:
                gap = Gap("failed", f"Unexpected {error!a:.200}. Please report this, with the output of: mltop doctor")
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._finish, reading, gap, time.monotonic())

    def _finish(self, reading: T | None, gap: Gap | None, now: float) -> None:
        self.latest, self._gap, self.read_at = reading, gap, None if gap else now
        assert self._in_flight
        self._in_flight.set_result(None)
        self._in_flight = None
