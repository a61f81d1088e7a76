"""The socket, and a bounded number of threads that no client can keep."""

import contextlib
import socket
import sys
import threading
import time
from ipaddress import IPv4Address, IPv6Address
from socketserver import ThreadingTCPServer
from typing import Any

from mltop.outputs.server.handler import Handler
from mltop.outputs.server.site import Site

MOST_CLIENTS = 64
_LONGEST_S, _POLL_S = 30, 0.5


class Listener(ThreadingTCPServer):
    """Not http.server's, whose start waits for a DNS look-up. It serves within `with`."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 256

    def __init__(
        self,
        address: IPv4Address | IPv6Address,
        port: int,
        site: Site,
        token: str | None,
        longest_s: float = _LONGEST_S,
    ) -> None:
        """Raises OSError."""
        self._site, self._token, self._longest_s = site, token, longest_s
        self._slots = threading.Semaphore(MOST_CLIENTS)
        self._lock = threading.Lock()
        self._deadlines: dict[Any, float] = {}  # by connection, the oldest first
        self.address_family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        super().__init__((str(address), port), Handler)  # type: ignore[arg-type]  # finish_request calls it
        host = socket.gethostname() if address.is_unspecified else address if address.version == 4 else f"[{address}]"
        self.url = f"http://{host}:{self.server_address[1]}/"

    def __enter__(self) -> "Listener":
        threading.Thread(target=self.serve_forever, args=(_POLL_S,), name="listener", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which ends the poll at once
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        """When all are taken, the oldest client makes room. Turning the new one away would let idle ones win."""
        free = self._slots.acquire(blocking=False)
        while not free:
            with self._lock:
                if self._deadlines:
                    self._hang_up(next(iter(self._deadlines)))
            free = self._slots.acquire(timeout=_POLL_S)
        with self._lock:
            self._deadlines[request] = time.monotonic() + self._longest_s
        super().process_request(request, client_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        Handler(request, client_address, self, self._site, self._token)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._deadlines.pop(request, None)
        super().shutdown_request(request)
        self._slots.release()

    def service_actions(self) -> None:
        """The limit is on the whole exchange, since a client can trickle bytes past any timeout for one read."""
        with self._lock:
            for connection in [each for each, deadline in self._deadlines.items() if deadline < time.monotonic()]:
                self._hang_up(connection)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a client that left
            super().handle_error(request, client_address)

    def _hang_up(self, connection: socket.socket) -> None:
        del self._deadlines[connection]
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
