"""Servers on loopback, and a client."""

import contextlib
import http.client
import subprocess
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from mltop.outputs.server.listener import Listener
from mltop.outputs.server.site import Site
from tests.running import MLTOP

TOKEN = "s3cret-for:tests"


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def fetch(url, method="GET", **headers):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, url.partition(parts.netloc)[2], headers=named)
        answer = connection.getresponse()
        return Answer(answer.status, answer.headers, answer.read())


@contextlib.contextmanager
def serving(snapshots, token=None, address="127.0.0.1"):
    """In this process, so that a test decides when snapshots come. Gives the URL and the site."""
    site = Site(0.1)
    for snapshot in snapshots:
        site.add((snapshot,))
    with Listener(ip_address(address), 0, site, token) as listener:
        yield listener.url, site


def start(programs, *arguments, **options):
    """The real command, and its URL."""
    child = programs.start(MLTOP, "serve", "--port", 0, "-i", 0.2, *arguments, stderr=subprocess.PIPE, **options)
    line = child.stderr.readline().decode()
    assert line.startswith("mltop: Serving on http://"), line
    return child, line.split()[-1]
