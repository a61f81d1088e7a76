"""Keeps a connection to every host: opens them at a bounded rate, and again after a failure."""

import asyncio
import contextlib
import resource
import shutil
import threading
import time
from collections.abc import AsyncIterator, Callable, Container, Sequence
from concurrent.futures import Future
from typing import Protocol

from msgspec.structs import replace

from mltop.feeds.cluster import protocol
from mltop.feeds.cluster.channel import Channel
from mltop.feeds.cluster.failures import Failure
from mltop.feeds.cluster.pipe import end_all
from mltop.feeds.cluster.protocol import Answer, CaptureReply, Start
from mltop.feeds.cluster.remote_host import RemoteHost
from mltop.feeds.cluster.transports import Transport
from mltop.feeds.feed import FeedError

OPENED_PER_S = 40
_LOOK_S = 0.2
_GRACE_S, _ASKING_S = 1.5, 0.5


class CaptureListener(Protocol):
    def replied(self, member: RemoteHost, reply: CaptureReply) -> None: ...

    def dropped(self, member: RemoteHost) -> None: ...


class Connections:
    def __init__(self, hosts: Sequence[str], transport: Transport) -> None:
        if not shutil.which(transport.program.replace("{host}", hosts[0])):
            raise FeedError(f"the hosts are reached with {transport.program}, which is not on the PATH")
        self.members = [RemoteHost(name, number) for number, name in enumerate(hosts)]
        self._ended = self._in_doubt = False
        self.progressed_at = 0.0
        self.answers: dict[int, Future[Answer]] = {}
        self.captures: dict[int, CaptureListener] = {}
        self.is_open = False
        self._transport = transport
        self._start = Start()
        self._waiting = dict.fromkeys(self.members)
        self._channels: set[Channel] = set()
        self._changed = asyncio.Event()
        self._asking: threading.Thread | None = None

    @contextlib.asynccontextmanager
    async def open(self, start: Start) -> AsyncIterator[None]:
        self._start = start
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # three for each host
        self.progressed_at = time.monotonic()
        tasks = [asyncio.create_task(self._keep_opening()), asyncio.create_task(self._keep_pinging())]
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False
            for task in tasks:
                task.cancel()
            running = [(each.pipe, any(member.hello for member in each.members.values())) for each in self._channels]
            for pipe, _ in running:
                pipe.close()
            end_all((pipe.process for pipe, greeted in running if not greeted), 0)
            end_all((pipe.process for pipe, _ in running), _GRACE_S)

    def send(self, message: protocol.ToNode, hosts: Container[str] | None = None) -> None:
        for channel in self._channels:
            if hosts is None or any(name in hosts for name in channel.members):
                channel.send(message)

    async def wait(self, done: Callable[[], bool], deadline: Callable[[], float]) -> None:
        """Both are asked again whenever hosts have made progress or failed."""
        while not done() and (left_s := deadline() - time.monotonic()) > 0:
            self._changed.clear()
            alarm = asyncio.get_running_loop().call_later(left_s, self._changed.set)
            await self._changed.wait()
            alarm.cancel()

    async def have_ended(self) -> bool:
        """Whether hosts have dropped out because their job is over. A slow answer counts the next time."""

        def ask(has_ended: Callable[[], bool]) -> None:
            self._ended = has_ended()

        if self._in_doubt and self._transport.has_ended and not (self._asking and self._asking.is_alive()):
            self._in_doubt, deadline = False, time.monotonic() + _ASKING_S
            self._asking = threading.Thread(target=ask, args=(self._transport.has_ended,), name="job", daemon=True)
            self._asking.start()
            while self._asking.is_alive() and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        return self._ended

    def start_for(self, member: RemoteHost | None) -> Start:
        self.progressed_at = time.monotonic()
        if member is None:
            return self._start
        return replace(self._start, host=member.name, node_rank=(member.number, *self._start.node_rank[1:]))

    def progressed(self, member: RemoteHost) -> None:
        self.progressed_at = time.monotonic()
        self._changed.set()

    def answered(self, answer: Answer) -> None:
        if waiting := self.answers.pop(answer.number, None):
            waiting.set_result(answer)

    def replied(self, member: RemoteHost, reply: CaptureReply) -> None:
        if capture := self.captures.get(reply.number):
            capture.replied(member, reply)
            self._changed.set()

    def dropped(self, member: RemoteHost) -> None:
        for capture in self.captures.values():
            capture.dropped(member)
        self._waiting[member] = None
        self._in_doubt = True
        self._changed.set()

    def closed(self, channel: Channel) -> None:
        self._channels.discard(channel)
        threading.Thread(target=end_all, args=([channel.pipe.process], 0), name="hang up", daemon=True).start()

    async def _keep_opening(self) -> None:
        while not self._ended:
            # Hosts that failed together share a step again.
            soon = time.monotonic() + _LOOK_S * self._transport.shared
            due = {member.name: member for member in self._waiting if member.retry_at <= soon}
            for hosts in self._transport.groups(list(due)):
                self._open([due[host] for host in hosts])
                await asyncio.sleep(1 / OPENED_PER_S)
            await asyncio.sleep(_LOOK_S)

    def _open(self, members: list[RemoteHost]) -> None:
        try:
            self._channels.add(Channel(self._transport, members, self))
        except OSError as error:
            for member in members:
                member.fail(Failure(f"{self._transport.program} cannot be run: {error.strerror}."), time.monotonic())
            self._changed.set()
            return
        for member in members:
            del self._waiting[member]
            if not member.failure:
                self.progressed_at = time.monotonic()

    async def _keep_pinging(self) -> None:
        while True:
            await asyncio.sleep(protocol.PING_S)
            for channel in list(self._channels):
                channel.ping()
                await asyncio.sleep(0)  # a reply that waits for all the other pings would seem slow
