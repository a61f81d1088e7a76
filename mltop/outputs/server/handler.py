"""Checks and answers one HTTP request."""

import io
import re
import socket
from http import HTTPStatus
from http.client import LineTooLong
from http.server import BaseHTTPRequestHandler
from socketserver import BaseServer
from typing import Any
from urllib.parse import unquote

from mltop.outputs.html.document import policy
from mltop.outputs.server.access import comes_from_owner, holds_token, names_loopback
from mltop.outputs.server.site import Site, UnknownHostError

_MAX_HEAD_BYTES = 65536
_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)
_FOREIGN_HOST = "Without a token, mltop answers only to localhost and loopback addresses."
_OTHER_USER = (
    "Without a token, mltop answers only the user who started it, and the kernel does not name that user for this "
    "connection. Start it with MLTOP_TOKEN set, and send that token."
)
_NO_TOKEN = "Send the token as a bearer token, or as the password with any user name."


class _LimitedReader(io.BufferedReader):
    """A reader that limits a request's line and headers. http.server alone would take 6 MB from each client."""

    _bytes_left = _MAX_HEAD_BYTES

    def readline(self, size: int | None = -1, /) -> bytes:
        line = super().readline(self._bytes_left + 1)
        if len(line) > _MAX_HEAD_BYTES == self._bytes_left:  # the first line, which http.server answers with 414
            return line
        self._bytes_left -= len(line)
        if self._bytes_left < 0:
            raise LineTooLong("head")  # http.server answers this with 431
        if not line.endswith(b"\n"):
            raise ConnectionAbortedError("the request was cut off")
        return line


class Handler(BaseHTTPRequestHandler):
    rbufsize = 0  # `setup` wraps the raw stream
    default_request_version = "HTTP/1.0"

    def __init__(self, request: socket.socket, client: Any, server: BaseServer, site: Site, token: str | None) -> None:
        self._site, self._token = site, token
        super().__init__(request, client, server)

    def setup(self) -> None:
        super().setup()
        self.rfile = _LimitedReader(self.rfile)

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        hosts = self.headers.get_all("Host") or []
        if self._token is None and not (len(hosts) == 1 and names_loopback(hosts[0])):
            self._refuse(HTTPStatus.FORBIDDEN, _FOREIGN_HOST)
        elif self._token is None and not comes_from_owner(self.connection):
            self._refuse(HTTPStatus.FORBIDDEN, _OTHER_USER)
        elif self._token is not None and not holds_token(self.headers.get("Authorization", ""), self._token):
            self._refuse(HTTPStatus.UNAUTHORIZED, _NO_TOKEN, {"WWW-Authenticate": 'Basic realm="mltop"'})
        elif self.command not in ("GET", "HEAD"):
            self._refuse(HTTPStatus.METHOD_NOT_ALLOWED, "mltop is read-only.", {"Allow": "GET, HEAD"})
        else:
            return True
        return False

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if path not in self._site.paths:
            self._refuse(HTTPStatus.NOT_FOUND, f"mltop serves {', '.join(self._site.paths)}.")
            return
        # parse_qs would turn a plus in a host's name into a space.
        hosts = (unquote(each.removeprefix("host=")) for each in query.split("&") if each.startswith("host="))
        try:
            body = self._site.body(path, next(hosts, None))
        except UnknownHostError:
            self._refuse(HTTPStatus.NOT_FOUND, "mltop watches no host of that name.")
            return
        if body is None:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, "There is no snapshot yet.", {"Retry-After": "1"})
        elif _GZIP.search(self.headers.get("Accept-Encoding", "")):
            self._answer(HTTPStatus.OK, body.gzipped, {"Content-Type": body.content_type, "Content-Encoding": "gzip"})
        else:
            self._answer(HTTPStatus.OK, body.plain, {"Content-Type": body.content_type})

    do_HEAD = do_GET

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self._refuse(HTTPStatus(code), HTTPStatus(code).phrase)

    def version_string(self) -> str:
        return "mltop"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: requests are untrusted text, and a terminal that stops reading would block the answer."""

    def _refuse(self, status: HTTPStatus, reason: str, headers: dict[str, str] | None = None) -> None:
        self._answer(status, f"{reason}\n".encode(), {"Content-Type": "text/plain; charset=utf-8", **(headers or {})})

    def _answer(self, status: HTTPStatus, body: bytes, headers: dict[str, str]) -> None:
        standard = {
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "Content-Security-Policy": f"{policy(live=True)}; frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }
        self.send_response(status)
        for name, value in (headers | standard).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
