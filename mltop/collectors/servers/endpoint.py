"""Finds a server's HTTP port. No port is ever tried out, since HTTP can harm those of ZMQ, NCCL or a TCPStore."""

import contextlib
import functools
import os
import socket
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import psutil

from mltop.collectors.descriptors import held_by
from mltop.collectors.namespaces import socket_inside
from mltop.collectors.socket_tables import LISTENING, endpoint, read_rows
from mltop.collectors.sysfs import parse_int
from mltop.model.metric_rules import MetricRules, Names
from mltop.model.readings import SourceError
from mltop.model.rule_names import listed


class Endpoint(NamedTuple):
    pid: int
    address: str
    port: int
    tls: bool
    uid: int

    def make_socket(self) -> socket.socket:
        """Return an unconnected socket in the server's network namespace."""
        make = functools.partial(socket.socket, socket.AF_INET6 if ":" in self.address else socket.AF_INET)
        if os.path.samefile(f"/proc/{self.pid}/ns/net", "/proc/self/ns/net"):
            return make()
        try:
            return socket_inside(self.pid, make)
        except PermissionError:
            remedy = "Run mltop in its container, or with sudo."
            raise SourceError("denied", f"It listens in a network namespace of its own. {remedy}") from None


def find_endpoint(pids: Sequence[int], rules: MetricRules) -> Endpoint:
    """Return where the first process was told to listen, if only these processes do. Raises SourceError or OSError."""
    process = psutil.Process(pids[0])
    command, variables = process.cmdline(), process.environ()

    def given(names: Names) -> str | None:
        """Return the value of the last of these flags, or else of one of these variables."""
        values = [variables[name] for name in listed(names) if name in variables]
        for argument, following in pairwise((*command, "")):
            flag, equals, value = argument.partition("=")
            if {flag, flag.replace("_", "-")} & set(listed(names)) and not flag.isupper():
                values.append(value if equals else following)
        return values[-1] if values else None

    if given(rules.never_with) not in (None, "-1") if rules.never_with else rules.never:
        raise SourceError("unavailable", rules.never or "Its rule file says not to ask it.")
    port = rules.default_port if (typed := given(rules.port)) is None else parse_int(typed) or 0
    listening = [(*endpoint(row.local), row.inode) for row in read_rows(pids[0]) if row.state == LISTENING]
    listeners = {f"socket:[{inode}]": address for address, number, inode in listening if number == port}
    held: set[str] = set()
    for pid in pids:
        if not listeners.keys() <= held:  # a front end can have thousands of connections
            with contextlib.suppress(FileNotFoundError):
                held.update(target for _, target in held_by(pid))
    if not (own := [address for target, address in listeners.items() if target in held]):
        remedy = "If it has finished loading, give it a fixed TCP port on the command line: mltop tries no other."
        raise SourceError("unavailable", f"It does not listen on port {port}. {remedy}")
    bound = min(own, key=lambda each: each.version)
    address = ("127.0.0.1" if bound.version == 4 else "::1") if bound.is_unspecified else str(bound)
    if any(each.is_unspecified or str(each) == address for target, each in listeners.items() if target not in held):
        raise SourceError("unavailable", f"Another process listens on port {port} too. Give each a port of its own.")
    return Endpoint(pids[0], address, port, given(rules.tls_with) is not None, process.uids().real)
