"""The child process as its parent sees it: how it starts, the pipes to it, and how it ends."""

import contextlib
import os
import select
import subprocess
import sys
from pathlib import Path

import msgspec

import mltop
from mltop.collectors.nvml.protocol import Reply, Request

_KEPT_STDERR_BYTES = 16384
_LAUNCH = Path(__file__).with_name("launch.py")

# The last makes new libraries list MPS domains in place of GPUs.
_WITHHELD_VARIABLES = ("PYTHONPATH", "PYTHONINSPECT", "NVML_MPS_DEVICE_ENUMERATION")

_decoder: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)


class ChildProcess:
    """The NVML child. The kernel kills it when the thread that created this object ends."""

    def __init__(self) -> None:
        self.ended = False
        self.stderr_tail = b""
        self._partial = b""
        self._replies, reply_fd = os.pipe()
        root = str(Path(mltop.__file__).parent.parent)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-S", _LAUNCH, str(reply_fd), root, *_import_path()],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(reply_fd,),
                env={name: value for name, value in os.environ.items() if name not in _WITHHELD_VARIABLES},
                start_new_session=True,
            )
        except OSError:
            os.close(self._replies)
            raise
        finally:
            os.close(reply_fd)
        assert self._process.stdin and self._process.stderr
        self._stdin, self._stderr = self._process.stdin, self._process.stderr
        self._poll = select.poll()
        self._poll.register(self._replies, select.POLLIN)
        self._poll.register(self._stderr, select.POLLIN)

    def send(self, request: Request) -> None:
        # `receive` reports a dead child, after its last replies.
        with contextlib.suppress(BrokenPipeError):
            self._stdin.write(msgspec.json.encode(request) + b"\n")

    def receive(self, timeout_s: float) -> list[Reply]:
        """Return the replies that have arrived, after waiting up to `timeout_s` for the first byte."""
        while not self.ended and (ready := self._poll.poll(max(timeout_s, 0) * 1000)):
            timeout_s = 0
            for fd, _ in ready:
                data = os.read(fd, 65536)
                if fd == self._replies:
                    self._partial += data
                    self.ended = not data
                elif data:
                    self.stderr_tail = (self.stderr_tail + data)[-_KEPT_STDERR_BYTES:]
                else:
                    self._poll.unregister(fd)
        *lines, self._partial = self._partial.split(b"\n")
        return [_decoder.decode(line) for line in lines]

    def kill(self) -> None:
        self._process.kill()

    def wait(self, timeout_s: float | None) -> int | None:
        """Return the exit status, or None while it lives: a process stuck in the kernel outlasts SIGKILL."""
        try:
            return self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None

    def close_pipes(self) -> None:
        if not self._stdin.closed:
            self.ended = True
            self._stdin.close()
            self._stderr.close()
            os.close(self._replies)


def _import_path() -> list[str]:
    """Return `sys.path` without the working directory, unless Python or our dependencies are installed there."""
    installed = {Path(os.__file__).parent.resolve(), Path(msgspec.__file__).parent.parent.resolve()}
    try:
        unwanted = {Path.cwd()} - installed
    except OSError:
        unwanted = set()
    return [entry for entry in sys.path if os.path.isabs(entry) and Path(entry).resolve() not in unwanted]
