"""The tick loop of the live, demo and cluster feeds."""

import asyncio
import math
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import NamedTuple

from mltop.feeds.feed import Feed
from mltop.model.snapshot import Round

_HURRIED_S = 0.2


class Delay(NamedTuple):
    """The time until the next tick."""

    interval_s: float  # from when the previous tick was due
    rest_s: float  # from now, at the least, so that late ticks do not bunch up to catch up


class TickingFeed(Feed):
    """A feed that takes a round in each tick."""

    answered = True  # False until some host has answered
    _simulates_time = False  # then a late tick does not count towards the duration

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._pause: asyncio.Future[None] | None = None

    def hurry(self) -> None:
        """Cut short the wait for the next round, however long the interval is."""
        if self._pause:
            self._pause.cancel()

    @property
    def ended(self) -> bool:
        """True once the job of `--pid` or `--slurm` has ended. The latest round then has all that is known."""
        return False

    def rounds(self, duration_s: float = math.inf) -> AsyncGenerator[Round, None]:
        """Yield a round for each interval. The last of a `duration_s` has all samples up to its time."""
        due, elapsed_s = None, 0.0

        async def next_tick() -> bool:
            nonlocal due, elapsed_s
            now, delay = time.monotonic(), self._next_delay()
            previous = now if due is None else due
            interval_s = min(delay.interval_s, max(duration_s - elapsed_s, self._interval_s))
            due = max(previous + interval_s, now + delay.rest_s)
            self._pause = asyncio.ensure_future(asyncio.sleep(due - now))
            await asyncio.wait([self._pause])
            if self._pause.cancelled():
                due = min(due, time.monotonic() + _HURRIED_S)
                await asyncio.sleep(due - time.monotonic())
            elapsed_s += interval_s if self._simulates_time else due - previous
            return elapsed_s + 0.99 * self._interval_s > duration_s

        return self.paced(next_tick)

    async def paced(self, next_tick: Callable[[], Awaitable[bool]]) -> AsyncGenerator[Round, None]:
        """Yield a round whenever `next_tick` returns. It returns True for the last tick."""
        async with self._running():
            for snapshots in await self._begin():
                yield snapshots
            last = False
            while not last:
                last = await next_tick()
                if not (snapshots := await self._tick(last=last)):
                    return
                yield snapshots

    @abstractmethod
    async def measure(self, duration_s: float) -> Round:
        """Return one round that covers the next `duration_s`."""

    def _running(self) -> AbstractAsyncContextManager[object]:
        """Return a context in which the sources or connections are open."""
        return nullcontext()

    @abstractmethod
    async def _begin(self) -> list[Round]:
        """Take the readings from which rates start, and return the rounds that a screen shows at once."""

    @abstractmethod
    async def _tick(self, *, last: bool) -> Round:
        """Return the next round, or an empty one to end the feed."""

    def _next_delay(self) -> Delay:
        return Delay(self._interval_s, self._interval_s / 2)
