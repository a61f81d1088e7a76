"""The hub's part of a capture. All hosts arm their profilers and then start together, to cover the same interval."""

import time
from collections.abc import Callable, Sequence

from mltop.collectors.capture.request import ANSWER_S, PREPARE_S
from mltop.feeds.capture.chunks import Spool
from mltop.feeds.capture.receiver import CaptureReceiver
from mltop.feeds.cluster.connections import Connections
from mltop.feeds.cluster.protocol import Arm, Cancel, CaptureReply, Finished, Go
from mltop.feeds.cluster.remote_host import RemoteHost
from mltop.model.units import duration

# Both are longer than a node waits for its processes, so that it can say which one hangs. Arming ends within ARMED_S.
_ARMING_S = PREPARE_S + 10
_QUIET_S, _QUIET_S_PER_S = 120, 30


class ClusterCapture:
    def __init__(self, connections: Connections, hosts: Sequence[RemoteHost], arm: Arm, spool: Spool | None) -> None:
        self._connections, self._hosts, self._request = connections, hosts, arm
        self._receivers = {each.name: CaptureReceiver(each.name, spool) for each in hosts}
        self._active = dict(self._receivers)

    async def run(self, announce: Callable[[int], None] | None = None) -> list[CaptureReceiver]:
        """Return what each host has sent. `announce` is told how many processes are about to start."""
        self._connections.captures[self._request.number] = self
        try:
            await self._arm()
            if announce:
                announce(sum(each.armed.ready for each in self._active.values() if each.armed))
            self._connections.send(Go(self._request.number), self._active)
            await self._receive()
        finally:
            del self._connections.captures[self._request.number]
            self._connections.send(Cancel(self._request.number), self._active)
        return list(self._receivers.values())

    def replied(self, host: RemoteHost, reply: CaptureReply) -> None:
        if receiver := self._active.get(host.name):
            receiver.take(reply)
            if receiver.ended and isinstance(reply, Finished):
                del self._active[receiver.name]
            elif receiver.ended:
                self._release(receiver)

    def dropped(self, host: RemoteHost) -> None:
        if receiver := self._active.get(host.name):
            self._give_up(receiver, "failed", host.failure.detail if host.failure else "The connection was lost.")

    async def _arm(self) -> None:
        self._connections.send(self._request, {each.name for each in self._hosts if each.ready})
        for host in self._hosts:
            if not host.ready:
                state = "failed" if host.failure else "stalled"
                self._give_up(self._receivers[host.name], state, host.absence(0).detail or "")
        timeout_s = max(ANSWER_S, self._request.duration_s) + _ARMING_S
        await self._wait(lambda: all(each.armed for each in self._active.values()), time.monotonic() + timeout_s)
        for receiver in [each for each in self._active.values() if not each.armed]:
            self._give_up(receiver, "stalled", f"It was not ready within {duration(timeout_s)}, and was left out.")

    async def _receive(self) -> None:
        timeout_s, began = _QUIET_S + _QUIET_S_PER_S * self._request.duration_s, time.monotonic()

        def due(receiver: CaptureReceiver) -> float:
            return max(began, receiver.heard_at) + timeout_s

        while self._active:
            await self._wait(lambda: not self._active, min(map(due, self._active.values())))
            for receiver in [each for each in self._active.values() if due(each) <= time.monotonic()]:
                self._give_up(receiver, "stalled", f"It has sent nothing of its capture for {duration(timeout_s)}.")

    async def _wait(self, done: Callable[[], bool], until: float) -> None:
        await self._connections.wait(done, lambda: until)

    def _give_up(self, receiver: CaptureReceiver, state: str, detail: str) -> None:
        receiver.fail(state, detail)
        self._release(receiver)

    def _release(self, receiver: CaptureReceiver) -> None:
        """Cancel the host's part. Through srun it would otherwise hear the others' Go, and start."""
        del self._active[receiver.name]
        self._connections.send(Cancel(self._request.number, receiver.name), [receiver.name])
