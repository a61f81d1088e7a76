"""Runs a feed on a thread and loop of its own, because a terminal that stops reading freezes the app's loop."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from mltop.feeds.feed import Feed
from mltop.model.history import MOST_SNAPSHOTS
from mltop.model.snapshot import Round, Snapshot
from mltop.tui.playback import Arrival
from mltop.views.cluster.summary import summarize_cluster

_CLOSE_S = 3  # a cluster's feed has to hang up, and then ends the commands that have not ended
_SHOWN_S = 0.1
_PAUSE_S = 0.07
_LEAST_APART_S = 0.14  # a key that is held down must not make the hosts seem slow


class _YieldingLoop(asyncio.SelectorEventLoop):
    """A loop that pauses for keys. Reading pipe after pipe, it retakes the GIL so fast that no other thread gets it."""

    _paused_at = 0.0

    def ask_for_pause(self) -> None:
        """Make the loop pause before its next read. Any thread may call this."""
        if (now := time.monotonic()) - self._paused_at >= _LEAST_APART_S:
            self._paused_at = now

    def pause_if_asked(self) -> None:
        if (left_s := self._paused_at + _PAUSE_S - time.monotonic()) > 0:
            time.sleep(left_s)

    def add_reader(self, fd: Any, callback: Callable[..., object], *args: Any) -> None:  # type: ignore[override]
        def read() -> None:
            self.pause_if_asked()
            callback(*args)

        super().add_reader(fd, read)


class Inbox:
    def __init__(self, feed: Feed, *, summarize: bool = False) -> None:
        """Start the feed. Cluster summaries are made on its thread, so that keys do not wait for them."""
        self._summarize = summarize
        self.failure: Exception | None = None
        self._feed = feed
        self._waiting: deque[Arrival] = deque()
        self._lock = threading.Lock()
        self._ended = False
        self._notify: Callable[[], object] | None = None
        self._loop = _YieldingLoop()
        self._task = self._loop.create_task(self._receive())
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)
        self._thread.start()

    def take(self, notify: Callable[[], object]) -> tuple[list[Arrival], bool]:
        """Return the new rounds, and True if the feed has ended. Its thread calls `notify` once there are more."""
        with self._lock:
            self._notify, arrivals = notify, list(self._waiting)
            self._waiting.clear()
            return arrivals, self._ended

    def yield_to_key(self) -> None:
        """Pause the feed briefly while a key is handled. Only a cluster's feed is busy enough to need it."""
        if self._summarize:
            self._loop.ask_for_pause()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the feed has already failed
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        with contextlib.closing(self._loop), contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _receive(self) -> None:
        before: Round = ()
        try:
            async with contextlib.aclosing(self._feed.rounds()) as rounds:
                async for snapshots in rounds:
                    self._loop.pause_if_asked()
                    arrival = Arrival(snapshots, summarize_cluster(snapshots) if self._summarize else None)
                    with self._lock:
                        self._waiting.append(arrival)
                        while len(self._waiting) > max(MOST_SNAPSHOTS // len(snapshots), 2):
                            self._waiting.popleft()
                    self._wake()
                    self._loop.call_later(_SHOWN_S, _release, list(before))
                    before = snapshots
            self._ended = True
        except Exception as error:
            self.failure = error
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            notify, self._notify = self._notify, None
        if notify:
            notify()


def _release(snapshots: list[Snapshot]) -> None:
    """Free a shown round's snapshots one by one. Freeing a large round at once would block every thread."""
    while snapshots:
        snapshots.pop()
