"""One run of a transport's command, and the hosts at its other end."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import Protocol

import msgspec

from mltop import __version__
from mltop.feeds.cluster import protocol
from mltop.feeds.cluster.failures import GARBAGE, Failure, explain, quote
from mltop.feeds.cluster.pipe import Pipe
from mltop.feeds.cluster.protocol import Answer, Exited, Hello, Here, Ping, Pong, Ready, Refusal, Report, Start
from mltop.feeds.cluster.remote_host import RemoteHost
from mltop.feeds.cluster.transports import Transport
from mltop.model.units import duration
from mltop.recording.checks import check_snapshot

_GREETING_S = 60
_MOST_MISSED_PINGS = 6
_FIRST_PINGS = 4
_LAST_WORDS_S = 0.1  # stderr can lag behind the end of stdout
_MOST_TEXT_LINES = 2000  # between two pings; more is a flood
_MOST_OWN_LINES = 200
_BLAMED = re.compile(r"failed on node ([\w.-]+)")
_TASKS_ENDED = re.compile(r"srun: error: \S+: tasks? (\d+(?:[,-]\d+)*): ")
_SRUN_REMARK = re.compile(r"srun: (?!error|fatal)")


class Listener(Protocol):
    def start_for(self, member: RemoteHost | None) -> Start: ...

    def progressed(self, member: RemoteHost) -> None: ...

    def answered(self, answer: Answer) -> None: ...

    def replied(self, member: RemoteHost, reply: protocol.CaptureReply) -> None: ...

    def dropped(self, member: RemoteHost) -> None: ...

    def closed(self, channel: "Channel") -> None: ...


class Channel:
    def __init__(self, transport: Transport, members: Sequence[RemoteHost], listener: Listener) -> None:
        """Raises OSError."""
        self._shared, self._listener = transport.shared, listener
        self.members = {member.name: member for member in members}
        self._by_label = {} if self._shared else {b"": members[0]}
        self._unfinished: dict[bytes, bytearray] = {}
        self._own_lines: deque[str] = deque(maxlen=_MOST_OWN_LINES)  # srun's, which are no host's
        self._text_lines = self._pings = 0
        self._started = False
        for member in members:
            member.reset()
        self.pipe = Pipe(transport.command(list(self.members)), transport.environment(), self._take_lines, self._end)
        if not self._shared:
            self.pipe.write(transport.script.encode(errors="surrogateescape"))

    def ping(self) -> None:
        """Also gives up on hosts that are silent. Pings are counted, not seconds, as we may have been suspended."""
        self._text_lines = 0
        members = list(self.members.values())
        for member in members:
            member.missed_pings += 1
        if mute := [each for each in members if not each.hello and each.missed_pings * protocol.PING_S > _GREETING_S]:
            said = mute[0].banner and f"{GARBAGE} {quote(mute[0].banner)}"
            self._abort(Failure(said or f"It is slow or down: no answer within {duration(_GREETING_S)}."), mute)
        elif all(each.hello for each in members):
            for silent in (each for each in members if each.missed_pings > _MOST_MISSED_PINGS):
                self.send(protocol.Dismiss(silent.name))
                self._drop(silent, Failure("It has stopped answering."))
        self.send(Ping(time.time()))

    def send(self, message: protocol.ToNode) -> None:
        if self._started:  # or else the shell would read it
            self.pipe.write(protocol.to_node(message))

    def _take_lines(self, lines: list[bytes], stdout: bool) -> None:
        received_at = time.time()
        for line in lines:
            if not self.members:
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
        if longest > protocol.LONGEST_BYTES or self._text_lines > _MOST_TEXT_LINES * len(self.members):
            said = next((each.lines[-1] for each in self.members.values() if each.lines), "an endless line")
            self._abort(Failure(f"{GARBAGE} {quote(said)}"), self.members.values())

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
            if self._shared and label and message.slurm_node in self.members:
                self._by_label[label] = self.members[message.slurm_node]
        elif member := self._by_label.get(label):
            self._take_message(member, message, received_at)

    def _take_text(self, label: bytes, line: bytes, *, stdout: bool) -> None:
        self._text_lines += 1
        if not (text := line[:1000].decode(errors="replace").strip()):
            return
        if member := self._by_label.get(label):
            member.note_text(text, stdout=stdout)
        # When the launch fails on one node, srun kills the tasks on the others, which are not to blame.
        elif (ended := _TASKS_ENDED.match(text)) and not any(map(_BLAMED.search, self._own_lines)):
            self._lose_tasks(ended[1], text)
        elif not _SRUN_REMARK.match(text):
            self._own_lines.append(text)

    def _lose_tasks(self, numbers: str, text: str) -> None:
        """A shell that was killed cannot say so itself, and the step goes on without it."""
        spans = [range(int(each.split("-")[0]), int(each.split("-")[-1]) + 1) for each in numbers.split(",")]
        lost = [member for label, member in self._by_label.items() if any(int(label) in span for span in spans)]
        for member in lost:
            member.lines.append(text)
            self._explain(member, None)
        if not lost:
            self._own_lines.append(text)

    def _take_message(self, member: RemoteHost, message: protocol.ToHub, received_at: float) -> None:
        member.missed_pings = 0
        self._text_lines = max(self._text_lines - 1, 0)  # for the empty line before it
        if isinstance(message, Hello):
            self._greet(member, message)
        elif isinstance(message, Pong):
            member.clock.add(message.sent_at, message.node_time, received_at)
            if self._pings < _FIRST_PINGS and member is next(iter(self.members.values())):
                self._pings += 1
                self.send(Ping(time.time()))
        elif isinstance(message, Ready):
            member.ready = message
            self._listener.progressed(member)
        elif isinstance(message, Report):
            member.take(message)
            self._listener.progressed(member)
        elif isinstance(message, Answer):
            self._listener.answered(message)
        elif isinstance(message, protocol.CaptureReply):
            self._listener.replied(member, message)
        elif isinstance(message, Refusal):
            self._drop(member, Failure(f"mltop there says: {message.reason[:500]}", permanent=True))
        elif isinstance(message, Exited):
            asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._explain, member, message.status)

    def _greet(self, member: RemoteHost, hello: Hello) -> None:
        if hello.protocol != protocol.PROTOCOL:
            other = f"It runs another version, mltop {hello.version[:20]}, which cannot talk to this {__version__}."
            self._drop(member, Failure(f"{other} Install the same version on every host.", permanent=True))
            return
        member.hello = hello
        member.lines.clear()
        if not self._started:
            self._started = True
            self.send(self._listener.start_for(None if self._shared else member))
            self.send(Ping(time.time()))

    def _end(self) -> None:
        def explain_all() -> None:
            blamed = {name for line in self._own_lines for name in _BLAMED.findall(line)} & self.members.keys()
            for member in list(self.members.values()):
                if blamed and member.name not in blamed:
                    self._drop(member, None)
                else:
                    member.lines.extend(line for line in self._own_lines if set(_BLAMED.findall(line)) <= {member.name})
                    self._explain(member, None)

        asyncio.get_running_loop().call_later(_LAST_WORDS_S * 1.1, explain_all)

    def _explain(self, member: RemoteHost, status: int | None) -> None:
        if member.name in self.members:
            failure = explain(member.lines, status, greeted=member.hello is not None)
            if member.banner and not member.hello and not failure.permanent and member.banner in member.lines:
                failure = Failure(f"{GARBAGE} {quote(member.banner)}") if not status else failure
            self._drop(member, failure)

    def _abort(self, failure: Failure, blamed: Collection[RemoteHost]) -> None:
        """srun passes no input on until all nodes have started, so the others start again without those."""
        names = {each.name for each in blamed}
        for member in list(self.members.values()):
            self._drop(member, failure if member.name in names else None)

    def _drop(self, member: RemoteHost, failure: Failure | None) -> None:
        del self.members[member.name]
        self._by_label = {label: each for label, each in self._by_label.items() if each is not member}
        member.fail(failure, time.monotonic())
        self._listener.dropped(member)
        if not self.members:
            self.pipe.close()
            self._listener.closed(self)
