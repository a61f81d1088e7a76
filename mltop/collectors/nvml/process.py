"""The child process as its parent sees it: how it starts, the socket to it, and how it ends."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

import mltop
from mltop.collectors.nvml.protocol import MAX_MESSAGE_BYTES, Reply, Request

_LAUNCH = Path(__file__).with_name("launch.py")

# The last makes new libraries list MPS domains in place of GPUs.
_WITHHELD_VARIABLES = ("PYTHONPATH", "PYTHONINSPECT", "PYTHONVERBOSE", "NVML_MPS_DEVICE_ENUMERATION")

_decoder: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)


class ChildProcess:
    """The NVML child. The kernel kills it when the thread that created this object ends."""

    def __init__(self) -> None:
        self.ended = False
        root = str(Path(mltop.__file__).parent.parent)
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", _LAUNCH, root, *_import_path()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if name not in _WITHHELD_VARIABLES},
                start_new_session=True,
            )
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


def _import_path() -> list[str]:
    """Return `sys.path` without the working directory, unless Python or our dependencies are installed there."""
    installed = {Path(os.__file__).parent.resolve(), Path(msgspec.__file__).parent.parent.resolve()}
    try:
        unwanted = {Path.cwd()} - installed
    except OSError:
        unwanted = set()
    return [entry for entry in sys.path if os.path.isabs(entry) and Path(entry).resolve() not in unwanted]
