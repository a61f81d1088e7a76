"""What is served. The feed adds to it and never waits for a reader."""

import gzip
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.codec import encode
from mltop.model.process import Process
from mltop.model.snapshot import Round, Snapshot
from mltop.outputs.export import metrics
from mltop.outputs.html.live import render_host, render_live
from mltop.recording.account.account import Account

_FIRST_SNAPSHOT_S = 5
# However many watch a page, making it takes at most this share of a core.
_PAGE_CPU, _OLDEST_PAGE_S = 0.05, 5
_HTML = "text/html; charset=utf-8"


class Body(NamedTuple):
    content_type: str
    plain: bytes
    gzipped: bytes


class UnknownHostError(Exception):
    pass


class _Route(NamedTuple):
    content_type: str
    render: Callable[[Round, Snapshot | None], bytes]  # of all hosts, or of the one that was asked for
    cpu_share: float | None = None


class _Kept:
    """Makes a body once for each round, and only when asked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: tuple[int, Body] | None = None
        self._due = 0.0

    def body(self, route: _Route, number: int, snapshots: Round, chosen: Snapshot | None) -> Body:
        with self._lock:
            if self._made is None or (self._made[0] < number and time.monotonic() >= self._due):
                began = time.thread_time()
                self._made = number, _body(route.content_type, route.render(snapshots, chosen))
                if route.cpu_share:
                    self._due = time.monotonic() + min((time.thread_time() - began) / route.cpu_share, _OLDEST_PAGE_S)
            return self._made[1]


class Site:
    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._latest: tuple[int, Round] = (0, ())
        self._begun = threading.Event()
        self._account: Account | None = None
        self._account_lock = threading.Lock()
        self._unaccounted: deque[Round] = deque()
        self._routes = {
            "/": _Route(_HTML, self._page, _PAGE_CPU),
            "/snapshot.json": _Route("application/json", _json),
            "/metrics": _Route(metrics.CONTENT_TYPE, _metrics),
        }
        self._kept: dict[tuple[str, str | None], _Kept] = {}
        self.paths = tuple(self._routes)

    def add(self, snapshots: Round) -> None:
        self._unaccounted.append(snapshots)
        self._latest = self._latest[0] + 1, snapshots
        self._begun.set()
        if self._account_lock.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._account_lock.release()

    def body(self, path: str, host: str | None = None) -> Body | None:
        """None, while there is no snapshot. Raises UnknownHostError."""
        self._begun.wait(_FIRST_SNAPSHOT_S)
        number, snapshots = self._latest
        if not snapshots:
            return _body(_HTML, render_live(None, self._interval_s).encode()) if path == "/" else None
        chosen = next((each for each in snapshots if each.host.name == host), None)
        if host is not None and chosen is None:
            raise UnknownHostError
        return self._kept.setdefault((path, host), _Kept()).body(self._routes[path], number, snapshots, chosen)

    def _page(self, snapshots: Round, chosen: Snapshot | None) -> bytes:
        if chosen and snapshots[1:]:
            return render_host(snapshots, chosen, self._interval_s).encode()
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


def _metrics(snapshots: Round, chosen: Snapshot | None) -> bytes:
    return metrics.render_metrics((chosen,) if chosen else snapshots)


def _json(snapshots: Round, chosen: Snapshot | None) -> bytes:
    """The timeline is for the account. A client that polls would get only some pieces of it."""
    shown = [
        replace(each, processes=tuple(map(_without_timeline, each.processes)))
        for each in ((chosen,) if chosen else snapshots)
    ]
    return encode(shown if shown[0].remote and not chosen else shown[0]) + b"\n"


def _without_timeline(process: Process) -> Process:
    profile = process.profile and replace(process.profile, timeline=None)
    return replace(process, profile=profile, workers=tuple(map(_without_timeline, process.workers)))
