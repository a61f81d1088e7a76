"""Asks one job's RAS service for its status. That runs inside the ranks and has crashed them, hence the guards."""

import os
import re
import socket
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack
from typing import NamedTuple

from mltop.collectors.nccl.library import parse_version
from mltop.collectors.nccl.ras_rate_limit import RateLimit
from mltop.collectors.nccl.ras_report import RasReport, parse_report
from mltop.collectors.nccl.settings import as_integer
from mltop.collectors.nccl.sockets import Listener, accepted_by, listeners
from mltop.model.nccl import NcclReading
from mltop.model.process import Process
from mltop.model.readings import SourceError

OLDEST_VERSION = "2.29.2"
DEFAULT_PORT = 28028
STARTUP_S = 60.0
QUERY_INTERVAL_S = 15.0
SETTLE_S = 2.0
BACK_OFF_S = 60.0
REPLY_S = 15.0  # NCCL waits 5 s for a silent rank, and can extend that once
REPLY_LIMIT_BYTES = 64 * 2**20
CONNECT_S = 5.0
_ACCEPT_S = 0.5
_MAX_CONNECTIONS = 32

_STARTING = "Not asked while the job sets up communicators, when queries have crashed jobs."
_TOO_OLD = f"a query can crash releases before {OLDEST_VERSION}. Upgrade NCCL."


class RasTarget(NamedTuple):
    id: str  # the same in every mltop process
    pids: Collection[int]
    members: list[tuple[Process, NcclReading]]

    @property
    def port(self) -> int:
        """The port of the RAS service, from the job's settings. Its address is taken from the job's own socket."""
        address = (self.members[0][1].nccl.settings or {}).get("NCCL_RAS_ADDR") or f":{DEFAULT_PORT}"
        match = re.search(r":(\d{1,5})\s*$", address, re.ASCII)
        return int(match[1]) if match else 0


def check_askable(target: RasTarget) -> None:
    """Raise SourceError if what is already known about the job rules out a query."""
    for _, reading in target.members:
        version = reading.nccl.version or (reading.log and reading.log.version)
        if as_integer((reading.nccl.settings or {}).get("NCCL_RAS_ENABLE"), 1) != 1:
            raise SourceError("unavailable", "NCCL_RAS_ENABLE turns the service off. Start the job without it.")
        if not version:
            detail = f"Not asked: its NCCL version is unknown, and a query can crash releases before {OLDEST_VERSION}."
            raise SourceError("unavailable", f"{detail} A log with NCCL_DEBUG=INFO would tell it.")
        if parse_version(version) < parse_version(OLDEST_VERSION):
            raise SourceError("unavailable", f"Not asked: it runs NCCL {version}, and {_TOO_OLD}")
    if all(process.rank not in (None, 0, reading.local_rank) for process, reading in target.members):
        raise SourceError("unavailable", "One query covers the whole job, so it is asked only on the host of rank 0.")
    if os.stat("/proc/self/ns/net").st_ino not in (reading.network_namespace for _, reading in target.members):
        detail = "The job listens in another network namespace. Run mltop in its container, or under: nsenter -n -t PID"
        raise SourceError("unavailable", detail)
    if any(time.time() - process.start_time.timestamp() < STARTUP_S for process, _ in target.members):
        raise SourceError("pending", f"Not asked in its first {STARTUP_S:g} s: queries have crashed starting jobs.")
    if any(reading.log and reading.log.starting for _, reading in target.members):
        raise SourceError("pending", _STARTING)


class RasClient:
    def __init__(self) -> None:
        self.due_at = 0.0
        self._listeners: frozenset[Listener] | None = None
        self._refusal: str | None = None
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()

    def ask(self, target: RasTarget) -> RasReport:
        """Query the service and return its report. Blocks, and raises SourceError. Do not call before `due_at`."""
        self._delay_next_query(QUERY_INTERVAL_S / 15)
        if self._refusal:
            raise SourceError("unavailable", self._refusal)
        check_askable(target)
        port = f"{os.stat('/proc/self/ns/net').st_ino}:{target.port}"
        # Ranks that are not recognized as one job still share a port.
        rate_limit = RateLimit([target.id, port], QUERY_INTERVAL_S)
        rate_limit.check()
        try:
            server = self._find_settled_server(target)
            with rate_limit.acquire():
                self._delay_next_query(BACK_OFF_S)
                with _connect(target.pids, server) as connection:
                    report = parse_report(self._query(connection))
        except PermissionError:
            raise SourceError("denied", "Its sockets belong to another user. Run mltop with sudo.") from None
        except TimeoutError:
            raise SourceError("stalled", f"No whole reply in {REPLY_S:g} s. A rank may be stopped.") from None
        except OSError as error:
            raise SourceError("failed", f"The connection failed: {error.strerror}. The job may have ended.") from None
        ranks = [rank for communicator in report.communicators for rank in communicator.ranks]
        if ranks and {reading.own_pid for _, reading in target.members}.isdisjoint(rank.pid for rank in ranks):
            raise SourceError("failed", "The reply names none of this job's PIDs. Give each job its own NCCL_RAS_ADDR.")
        if parse_version(report.version) < parse_version(OLDEST_VERSION):
            self._refusal = f"Not asked again: its reply came from an older NCCL than its library, and {_TOO_OLD}"
        # The extra tenth lets another mltop that waits for this port go first.
        self._delay_next_query(
            BACK_OFF_S if self._refusal or any(rank.state == "starting" for rank in ranks) else QUERY_INTERVAL_S * 1.1
        )
        return report

    def _delay_next_query(self, seconds: float) -> None:
        self.due_at = time.monotonic() + seconds

    def _find_settled_server(self, target: RasTarget) -> Listener:
        """Return the RAS listener, unless the job's listeners are changing: each new communicator opens some."""
        before = self._listeners
        if before is None and (before := listeners(target.pids)):
            self._closed.wait(SETTLE_S)
        self._listeners = listeners(target.pids)
        self._delay_next_query(QUERY_INTERVAL_S)
        server = next(
            (listener for listener in self._listeners if listener.port == target.port and listener.local_address), None
        )
        if not server:
            detail = f"It does not listen on port {target.port} of this host. It may have no communicator yet."
            raise SourceError("unavailable", f"{detail} Otherwise check NCCL_RAS_ADDR.")
        if self._listeners != before:
            raise SourceError("pending", _STARTING)
        self._delay_next_query(QUERY_INTERVAL_S / 15)
        return server

    def _query(self, connection: socket.socket) -> bytes:
        deadline = time.monotonic() + REPLY_S
        for command, expected in ((b"CLIENT PROTOCOL 2\n", b"SERVER PROTOCOL "), (b"SET FORMAT json\n", b"OK")):
            connection.sendall(command)
            if not _receive(connection, deadline, one_line=True).startswith(expected):
                raise SourceError("failed", "Its port does not offer RAS reports in JSON, so none was asked for.")
        if self._closed.is_set():
            raise SourceError("pending", "mltop is ending.")
        connection.sendall(b"STATUS\n")
        return _receive(connection, deadline)


def _connect(pids: Collection[int], server: Listener) -> socket.socket:
    """Return a connection that a process of this job has accepted. Nothing is sent before that.

    All ranks of a user share the port, and the kernel picks one: perhaps of another job, or one that is stopped.
    """
    deadline = time.monotonic() + CONNECT_S
    owners: list[bool | None] = []
    while len(owners) < _MAX_CONNECTIONS and time.monotonic() < deadline:
        with ExitStack() as attempt:
            connection = attempt.enter_context(socket.create_connection((server.local_address, server.port), CONNECT_S))
            ours, wait_s = None, _ACCEPT_S / 128
            while ours is None and wait_s < _ACCEPT_S:
                time.sleep(wait_s)
                ours, wait_s = accepted_by(pids, server, connection.getsockname()), wait_s * 2
            if ours:
                attempt.pop_all()
                return connection
            owners.append(ours)
    if None in owners:
        raise SourceError("stalled", f"No rank took a connection in {CONNECT_S:g} s. They may be stopped.")
    raise SourceError("failed", "Only another job on its port answered. Give each job its own NCCL_RAS_ADDR.")


def _receive(connection: socket.socket, deadline: float, *, one_line: bool = False) -> bytes:
    reply = bytearray()
    while not (one_line and (b"\n" in reply or len(reply) > 256)):
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        connection.settimeout(left_s)
        if not (part := connection.recv(256 if one_line else 2**20)):
            break
        reply += part
        if len(reply) > REPLY_LIMIT_BYTES:
            raise SourceError("failed", f"The reply is longer than the limit of {REPLY_LIMIT_BYTES // 2**20} MiB.")
    return bytes(reply)
