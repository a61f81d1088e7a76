"""A child process whose output arrives as lines, without a thread and without ever blocking."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

_CHUNK_BYTES = 2**18
_POLL_S = 0.01


class Pipe:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None,
        on_lines: Callable[[list[bytes], bool], None],
        on_end: Callable[[], None],
    ) -> None:
        """Start the command, or raise OSError. `on_lines` is also told whether the lines are from stdout."""
        self._loop = asyncio.get_running_loop()
        self._on_lines, self._on_end = on_lines, on_end
        # In a session of its own, it can neither prompt on our terminal nor get its Ctrl-C.
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=environment, start_new_session=True
        )
        stdin, stdout, stderr = self._files = self.process.stdin, self.process.stdout, self.process.stderr
        assert stdin and stdout and stderr
        self._input, self._output, self._errors = stdin.fileno(), stdout.fileno(), stderr.fileno()
        self._rest = {self._output: bytearray(), self._errors: bytearray()}
        self._unsent = bytearray()
        self._open = True
        for descriptor in (self._input, *self._rest):
            os.set_blocking(descriptor, False)
        for descriptor in self._rest:
            self._loop.add_reader(descriptor, self._read, descriptor)

    @property
    def unfinished_bytes(self) -> int:
        return max(map(len, self._rest.values()))

    def write(self, data: bytes = b"") -> None:
        if not self._open:
            return
        waiting = bool(self._unsent)
        self._unsent += data
        try:
            del self._unsent[: os.write(self._input, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the end of its output will tell
        if self._unsent:
            self._loop.add_writer(self._input, self.write)
        elif waiting:
            self._loop.remove_writer(self._input)

    def close(self) -> None:
        """Close the pipes. A node exits when its input ends."""
        if self._open:
            self._open = False
            self._loop.remove_writer(self._input)
            for descriptor in self._rest:
                self._loop.remove_reader(descriptor)
            for file in filter(None, self._files):
                file.close()

    def _read(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return
        rest = self._rest[descriptor]
        rest += data or b"\n"
        lines = []
        if b"\n" in data or not data:
            *lines, tail = bytes(rest).split(b"\n")
            rest[:] = tail
        self._on_lines(lines, descriptor == self._output)
        if not data and self._open:
            self._loop.remove_reader(descriptor)
            if descriptor == self._output:
                self._on_end()


def end_all(processes: Iterable[subprocess.Popen[bytes]], grace_s: float) -> None:
    """Give the processes `grace_s` to exit, then terminate and kill the rest. It blocks."""
    left = list(processes)
    for number, wait_s in ((None, grace_s), (signal.SIGTERM, 0.5), (signal.SIGKILL, 0.5)):
        for process in left:
            if number and process.poll() is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, number)
        deadline = time.monotonic() + wait_s
        while (left := [each for each in left if each.poll() is None]) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
