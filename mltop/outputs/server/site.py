"""What is served. The feed adds to it and never waits for a reader."""

import gzip
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from mltop.analysis.run.account import Account
from mltop.model.codec import encode
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.outputs import metrics
from mltop.outputs.html.live import render_live

_FIRST_SNAPSHOT_S = 5
# However many watch the page, making it takes at most this share of a core.
_PAGE_CPU, _OLDEST_PAGE_S = 0.05, 5


class Body(NamedTuple):
    content_type: str
    plain: bytes
    gzipped: bytes


class _Route:
    """Makes its body once for each snapshot, and only when asked."""

    def __init__(self, content_type: str, render: Callable[[Snapshot], bytes], cpu_share: float | None = None) -> None:
        self._content_type, self._render, self._cpu_share = content_type, render, cpu_share
        self._lock = threading.Lock()
        self._made: tuple[Snapshot, Body] | None = None
        self._due = 0.0

    def body(self, snapshot: Snapshot) -> Body:
        with self._lock:
            if self._made is None or (self._made[0] is not snapshot and time.monotonic() >= self._due):
                began = time.thread_time()
                self._made = snapshot, _body(self._content_type, self._render(snapshot))
                if self._cpu_share:
                    self._due = time.monotonic() + min((time.thread_time() - began) / self._cpu_share, _OLDEST_PAGE_S)
            return self._made[1]


class Site:
    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._latest: Snapshot | None = None
        self._begun = threading.Event()
        self._account: Account | None = None
        self._account_lock = threading.Lock()
        self._unaccounted: deque[Snapshot] = deque()
        self._routes = {
            "/": _Route("text/html; charset=utf-8", self._page, _PAGE_CPU),
            "/snapshot.json": _Route("application/json", _json),
            "/metrics": _Route(metrics.CONTENT_TYPE, metrics.render_metrics),
        }
        self.paths = tuple(self._routes)

    def add(self, snapshot: Snapshot) -> None:
        self._unaccounted.append(snapshot)
        self._latest = snapshot
        self._begun.set()
        if self._account_lock.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._account_lock.release()

    def body(self, path: str) -> Body | None:
        """None, while there is no snapshot."""
        self._begun.wait(_FIRST_SNAPSHOT_S)
        if self._latest:
            return self._routes[path].body(self._latest)
        return _body("text/html; charset=utf-8", render_live(None, self._interval_s).encode()) if path == "/" else None

    def _page(self, _: Snapshot) -> bytes:
        with self._account_lock:
            self._catch_up()
            return render_live(self._account, self._interval_s).encode()

    def _catch_up(self) -> None:
        while self._unaccounted:
            if self._account:
                self._account.add(self._unaccounted.popleft())
            else:
                self._account = Account(self._unaccounted.popleft())


def _body(content_type: str, plain: bytes) -> Body:
    return Body(content_type, plain, gzip.compress(plain, 3))


def _json(snapshot: Snapshot) -> bytes:
    """The timeline is for the account. A client that polls would get only some pieces of it."""
    return encode(replace(snapshot, processes=tuple(map(_without_timeline, snapshot.processes)))) + b"\n"


def _without_timeline(process: Process) -> Process:
    profile = process.profile and replace(process.profile, timeline=None)
    return replace(process, profile=profile, workers=tuple(map(_without_timeline, process.workers)))
