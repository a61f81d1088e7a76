"""One run of a transport's command, and the hosts at its other end."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import msgspec

from mltop import __version__
from mltop.feeds.cluster import protocol
from mltop.feeds.cluster.failures import GARBAGE, Failure, explain, quote
from mltop.feeds.cluster.pipe import Pipe
from mltop.feeds.cluster.protocol import Answer, Exited, Hello, Here, Ping, Pong, Ready, Refusal, Report
from mltop.feeds.cluster.remote_host import RemoteHost
from mltop.feeds.cluster.transports import Transport
from mltop.model.units import duration
from mltop.recording.checks import check_snapshot

if TYPE_CHECKING:
    from mltop.feeds.cluster.connections import Connections

_HELLO_S = 60
_MOST_MISSED_PINGS = 6
_FIRST_PINGS = 4
_STDERR_LAG_S = 0.1  # stderr can lag behind the end of stdout
_MOST_TEXT_LINES = 2000  # between two pings; more is a flood
_MOST_OWN_LINES = 200
_BLAMED = re.compile(r"failed on node ([\w.-]+)")
_TASKS_ENDED = re.compile(r"srun: error: \S+: tasks? (\d+(?:[,-]\d+)*): ")
_SRUN_REMARK = re.compile(r"srun: (?!error|fatal)")


class Channel:
    """Runs ssh for one host or srun for many, and hands each line of output to its host. It can raise OSError."""

    def __init__(self, transport: Transport, hosts: Sequence[RemoteHost], connections: "Connections") -> None:
        self._shared, self._connections = transport.shared, connections
        self.hosts = {host.name: host for host in hosts}
        self._by_label = {} if self._shared else {b"": hosts[0]}
        self._unfinished: dict[bytes, bytearray] = {}
        self._own_lines: deque[str] = deque(maxlen=_MOST_OWN_LINES)  # srun's, which are no host's
        self._text_lines = self._pings = 0
        self._started = False
        for host in hosts:
            host.reset()
        self.pipe = Pipe(transport.command(list(self.hosts)), transport.environment(), self._take_lines, self._end)
        if not self._shared:
            self.pipe.write(transport.script.encode(errors="surrogateescape"))

    def ping(self) -> None:
        """Ping the hosts, and drop the silent ones. It counts pings, not seconds: mltop may have been suspended."""
        self._text_lines = 0
        hosts = list(self.hosts.values())
        for host in hosts:
            host.missed_pings += 1
        if mute := [each for each in hosts if not each.hello and each.missed_pings * protocol.PING_S > _HELLO_S]:
            said = mute[0].banner and f"{GARBAGE} {quote(mute[0].banner)}"
            self._abort(Failure(said or f"It is slow or down: no answer within {duration(_HELLO_S)}."), mute)
        elif all(each.hello for each in hosts):
            for silent in (each for each in hosts if each.missed_pings > _MOST_MISSED_PINGS):
                self.send(protocol.Dismiss(silent.name))
                self._drop(silent, Failure("It has stopped answering."))
        self.send(Ping(time.time()))

    def send(self, message: protocol.ToNode) -> None:
        if self._started:  # or else the shell would read it
            self.pipe.write(protocol.to_node(message))

    def _take_lines(self, lines: list[bytes], stdout: bool) -> None:
        received_at = time.time()
        for line in lines:
            if not self.hosts:
                return
            label = b""
            if self._shared:
                label, _, text = line.partition(b": ")
                label, line = (label.strip(), text) if label.strip().isdigit() else (b"", line)
            if stdout and (line.startswith(protocol.MARK) or label in self._unfinished):
                self._take_part(label, line, received_at)
            else:
                self._take_text(label, line, stdout=stdout)
        longest = max([self.pipe.unfinished_bytes, *map(len, self._unfinished.values())])
        if longest > protocol.LONGEST_BYTES or self._text_lines > _MOST_TEXT_LINES * len(self.hosts):
            said = next((each.lines[-1] for each in self.hosts.values() if each.lines), "an endless line")
            self._abort(Failure(f"{GARBAGE} {quote(said)}"), self.hosts.values())

    def _take_part(self, label: bytes, line: bytes, received_at: float) -> None:
        whole = self._unfinished.pop(label, bytearray())
        whole += line.removesuffix(b"\r")
        if self._shared and not whole.endswith(protocol.END):
            self._unfinished[label] = whole
            return
        try:
            message = protocol.HUB_DECODER.decode(memoryview(whole)[len(protocol.MARK) :])
            if isinstance(message, Report):
                check_snapshot(message.snapshot, whole)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self._take_text(label, f"a damaged message: {error}".encode(), stdout=True)
            return
        if isinstance(message, Here):
            if self._shared and label and message.slurm_node in self.hosts:
                self._by_label[label] = self.hosts[message.slurm_node]
        elif host := self._by_label.get(label):
            self._take_message(host, message, received_at)

    def _take_text(self, label: bytes, line: bytes, *, stdout: bool) -> None:
        self._text_lines += 1
        if not (text := line[:1000].decode(errors="replace").strip()):
            return
        if host := self._by_label.get(label):
            host.note_text(text, stdout=stdout)
        # When the launch fails on one node, srun kills the tasks on the others, which are not to blame.
        elif (ended := _TASKS_ENDED.match(text)) and not any(map(_BLAMED.search, self._own_lines)):
            self._lose_tasks(ended[1], text)
        elif not _SRUN_REMARK.match(text):
            self._own_lines.append(text)

    def _lose_tasks(self, numbers: str, text: str) -> None:
        """Drop the hosts whose tasks srun reports as ended. A killed shell cannot say so, and the step goes on."""
        spans = [range(int(each.split("-")[0]), int(each.split("-")[-1]) + 1) for each in numbers.split(",")]
        lost = [host for label, host in self._by_label.items() if any(int(label) in span for span in spans)]
        for host in lost:
            host.lines.append(text)
            self._explain(host, None)
        if not lost:
            self._own_lines.append(text)

    def _take_message(self, host: RemoteHost, message: protocol.ToHub, received_at: float) -> None:
        host.missed_pings = 0
        self._text_lines = max(self._text_lines - 1, 0)  # for the empty line before it
        if isinstance(message, Hello):
            self._greet(host, message)
        elif isinstance(message, Pong):
            host.clock.add(message.sent_at, message.node_time, received_at)
            if self._pings < _FIRST_PINGS and host is next(iter(self.hosts.values())):
                self._pings += 1
                self.send(Ping(time.time()))
        elif isinstance(message, Ready):
            host.ready = message
            self._connections.progressed()
        elif isinstance(message, Report):
            host.take(message)
            self._connections.progressed()
        elif isinstance(message, Answer):
            self._connections.answered(message)
        elif isinstance(message, protocol.CaptureReply):
            self._connections.replied(host, message)
        elif isinstance(message, Refusal):
            self._drop(host, Failure(f"mltop there says: {message.reason[:500]}", permanent=True))
        elif isinstance(message, Exited):
            asyncio.get_running_loop().call_later(_STDERR_LAG_S, self._explain, host, message.status)

    def _greet(self, host: RemoteHost, hello: Hello) -> None:
        if hello.protocol != protocol.PROTOCOL:
            other = f"It runs another version, mltop {hello.version[:20]}, which cannot talk to this {__version__}."
            self._drop(host, Failure(f"{other} Install the same version on every host.", permanent=True))
            return
        host.hello = hello
        host.lines.clear()
        if not self._started:
            self._started = True
            self.send(self._connections.start_for(None if self._shared else host))
            self.send(Ping(time.time()))

    def _end(self) -> None:
        def explain_all() -> None:
            blamed = {name for line in self._own_lines for name in _BLAMED.findall(line)} & self.hosts.keys()
            for host in list(self.hosts.values()):
                if blamed and host.name not in blamed:
                    self._drop(host, None)
                else:
                    host.lines.extend(line for line in self._own_lines if set(_BLAMED.findall(line)) <= {host.name})
                    self._explain(host, None)

        asyncio.get_running_loop().call_later(_STDERR_LAG_S * 1.1, explain_all)

    def _explain(self, host: RemoteHost, status: int | None) -> None:
        if host.name in self.hosts:
            failure = explain(host.lines, status, greeted=host.hello is not None)
            if host.banner and not host.hello and not failure.permanent and host.banner in host.lines:
                failure = Failure(f"{GARBAGE} {quote(host.banner)}") if not status else failure
            self._drop(host, failure)

    def _abort(self, failure: Failure, blamed: Collection[RemoteHost]) -> None:
        """Drop all hosts, so that those not blamed start again. srun forwards no input until all nodes start."""
        names = {each.name for each in blamed}
        for host in list(self.hosts.values()):
            self._drop(host, failure if host.name in names else None)

    def _drop(self, host: RemoteHost, failure: Failure | None) -> None:
        del self.hosts[host.name]
        self._by_label = {label: each for label, each in self._by_label.items() if each is not host}
        host.fail(failure, time.monotonic())
        self._connections.dropped(host)
        if not self.hosts:
            self.pipe.close()
            self._connections.closed(self)
