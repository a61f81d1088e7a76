"""The child process as its parent sees it: how it starts, the socket to it, and why it ended."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from collections import Counter
from collections.abc import Iterator

import msgspec

from mltop.collectors.child import start_child
from mltop.collectors.nvml.protocol import CALL_FRAME, MAX_MESSAGE_BYTES, Reply, Request
from mltop.model.readings import Gap

_FIRST_AVOIDANCE_S = 5.0
_AVOIDANCE_GROWTH = 12
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}

_decoder: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)


class ChildProcess:
    """The NVML child. The kernel kills it when the thread that created this object ends."""

    def __init__(self) -> None:
        self.ended = False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = start_child("mltop.collectors.nvml.child", theirs, subprocess.PIPE)
        assert self._process.stderr
        self._stderr = self._process.stderr
        os.set_blocking(self._stderr.fileno(), False)

    def send(self, request: Request) -> None:
        # `receive` reports a dead child, after its last replies.
        with contextlib.suppress(ConnectionError):
            self._socket.send(msgspec.json.encode(request))

    def receive(self, timeout_s: float) -> Iterator[Reply]:
        """Yield the replies that have arrived, after waiting up to `timeout_s` for the first."""
        self._socket.settimeout(max(timeout_s, 0))
        try:
            while message := self._socket.recv(MAX_MESSAGE_BYTES):
                self._socket.settimeout(0)
                yield _decoder.decode(message)
        except (TimeoutError, BlockingIOError):
            return
        except ConnectionResetError:
            pass  # it died with a request unread
        self.ended = True

    def read_stderr(self) -> str:
        """Return the crash dump or the error that a dead child left on its stderr."""
        return (self._stderr.read() or b"").decode(errors="replace")

    def kill(self) -> None:
        self._process.kill()

    def wait(self, timeout_s: float | None) -> int | None:
        """Return the exit status, or None while it lives: a process stuck in the kernel outlasts SIGKILL."""
        try:
            return self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None

    def disconnect(self) -> None:
        self.ended = True
        self._socket.close()
        self._stderr.close()


class Crashes:
    """Explains each crash from the child's stderr, and tracks the calls that the next child should avoid."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._avoid_until: dict[str, float] = {}

    def record(self, status: int | None, stderr: str, now: float) -> Gap:
        killer = _SIGNAL_NAMES.get(-status, f"signal {-status}") if status is not None and status < 0 else None
        if match := re.search(rf" in {CALL_FRAME}(\S+)\n", stderr):
            call = match[1]
            # A crash can be a passing fault, so the call gets more chances, ever further apart.
            self._avoid_until[call] = now + _FIRST_AVOIDANCE_S * _AVOIDANCE_GROWTH ** self._counts[call]
            self._counts[call] += 1
            cause = f"NVML crashed with {killer or 'a signal'} in {call}."
            return Gap("failed", f"{cause} mltop restarts it; update the driver if this recurs.")
        if killer:
            return Gap("failed", f"The NVML reader died of {killer}. mltop restarts it; check `dmesg` if this recurs.")
        reason = stderr.strip().rpartition("\n")[2][:120].rstrip(".") or f"status {status}"
        return Gap("failed", f"The NVML reader ended ({reason}). mltop restarts it; report this if it recurs.")

    def calls_to_avoid(self, now: float) -> frozenset[str]:
        return frozenset(call for call, until in self._avoid_until.items() if now < until)
