"""Runs a feed on a thread and loop of its own, because a terminal that stops reading freezes the app's loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable

from mltop.analysis.history import MOST_SNAPSHOTS
from mltop.feeds.feed import Feed
from mltop.model.snapshot import Snapshot

_CLOSE_S = 1


class Inbox:
    def __init__(self, feed: Feed) -> None:
        self.failure: Exception | None = None
        self._feed = feed
        self._waiting: deque[Snapshot] = deque(maxlen=MOST_SNAPSHOTS)
        self._notify: Callable[[], object] | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._receive())
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)
        self._thread.start()

    def take(self, notify: Callable[[], object]) -> list[Snapshot]:
        """What has arrived. `notify` is called once, on the feed's thread, when there is more."""
        self._notify = notify
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the feed has already failed
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        with contextlib.closing(self._loop), contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _receive(self) -> None:
        try:
            async with contextlib.aclosing(self._feed.snapshots()) as snapshots:
                async for snapshot in snapshots:
                    self._waiting.append(snapshot)
                    self._wake()
        except Exception as error:
            self.failure = error
            self._wake()

    def _wake(self) -> None:
        notify, self._notify = self._notify, None
        if notify:
            notify()
