"""The listening socket, with limits on the number of clients and on each one's time.

waitress has neither limit: at its connection limit it stops accepting, and every byte restarts its timeout.
"""

import contextlib
import functools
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
    """A server that runs inside `with`. It is no HTTPServer, because that waits for a DNS look-up when it starts."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 256

    def __init__(self, address: IPv4Address | IPv6Address, port: int, site: Site, token: str | None) -> None:
        """Bind the socket, or raise OSError."""
        self._slots = threading.Semaphore(MOST_CLIENTS)
        self._lock = threading.Lock()
        self._deadlines: dict[Any, float] = {}  # by connection, the oldest first
        self.address_family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        super().__init__((str(address), port), functools.partial(Handler, site=site, token=token))
        host = socket.gethostname() if address.is_unspecified else address if address.version == 4 else f"[{address}]"
        self.url = f"http://{host}:{self.server_address[1]}/"

    def __enter__(self) -> "Listener":
        threading.Thread(target=self.serve_forever, args=(_POLL_S,), name="listener", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # ends the poll at once
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Drop the oldest client when all slots are taken. Refusing the new one would let idle clients block all."""
        free = self._slots.acquire(blocking=False)
        while not free:
            with self._lock:
                if self._deadlines:
                    self._hang_up(next(iter(self._deadlines)))
            free = self._slots.acquire(timeout=_POLL_S)
        with self._lock:
            self._deadlines[request] = time.monotonic() + _LONGEST_S
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._deadlines.pop(request, None)
        super().shutdown_request(request)
        self._slots.release()

    def service_actions(self) -> None:
        """Drop the clients that are past their deadline. A timeout for each read would not stop a slow sender."""
        with self._lock:
            for connection in [each for each, deadline in self._deadlines.items() if deadline < time.monotonic()]:
                self._hang_up(connection)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # an OSError is a client that has left
            super().handle_error(request, client_address)

    def _hang_up(self, connection: socket.socket) -> None:
        del self._deadlines[connection]
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
