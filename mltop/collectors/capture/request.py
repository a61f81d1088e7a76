"""One capture of one process, from mltop's side of the socket."""

import contextlib
import errno
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil

from mltop.collectors.capture.preconditions import check_capturable
from mltop.collectors.cgroup_limits import CgroupLimits
from mltop.collectors.job_files import JobFiles
from mltop.collectors.sysfs import read_text
from mltop.hook.mltop_capture.protocol import FOLDERS, LONGEST_MESSAGE, peer_of, socket_name
from mltop.model.readings import SourceError
from mltop.model.secrets.text import mask_text

ANSWER_S, PREPARE_S = 10, 30
_WRITE_S, _WRITE_S_PER_S = 30, 10
_POLL_S, _SIGNAL_S = 0.05, 0.5
_MIN_FREE_SHARE = 0.9  # to stop, PyTorch's profiler takes eight times what it holds


class CaptureResult(NamedTuple):
    trace: BinaryIO  # already unlinked
    paused_s: float
    note: str | None


class Request:
    """A capture request. `arm`, `start` and `receive` block until done or `cancelled`, and raise SourceError."""

    def __init__(self, process: psutil.Process, duration_s: float, cancelled: threading.Event) -> None:
        self._process, self._duration_s = process, duration_s
        self._answer_s = max(ANSWER_S, duration_s)
        self._cleanup = contextlib.ExitStack()
        self._cancelled = cancelled
        self._stop_reason: str | None = None

    def arm(self) -> str:
        """Have the job prepare its profiler, and return the name of its framework."""
        with self._as_source_errors():
            check_capturable(self._process)
            if self._process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                raise SourceError("stalled", f"It is stopped. To resume it, run: kill -CONT {self._process.pid}")
            self._connection = self._cleanup.enter_context(self._connect())
            self._connection.send(f"capture {self._duration_s}".encode())
            return self._expect("ready", PREPARE_S, self._hang_message(PREPARE_S, "Nothing was started."))[0]

    def start(self) -> None:
        with self._as_source_errors():
            self._free_at_start = _free_bytes(self._process.pid)
            self._connection.send(b"go")
            self._expect("recording", self._answer_s, self._hang_message(self._answer_s, "Nothing was recorded."))

    def receive(self) -> CaptureResult:
        with self._as_source_errors():
            hung = self._hang_message(
                self._answer_s, "Its profiler stops as soon as it does, and the trace is dropped."
            )
            self._expect("writing", self._duration_s + self._answer_s, hung, self._stop_if_memory_is_short)
            write_s = _WRITE_S + _WRITE_S_PER_S * self._duration_s
            slow = f"It has not written its trace in {write_s:.0f} s, and will drop it. Try a shorter --duration."
            words, files = self._expect("done", write_s, slow)
            paused_s, _, note = words.partition(" ")
            return CaptureResult(files[0], float(paused_s), note or self._stop_reason)

    def close(self) -> None:
        """Close the connection, which also ends the capture in the job."""
        self._cleanup.close()

    def _stop_if_memory_is_short(self) -> None:
        if not self._stop_reason and (free := _free_bytes(self._process.pid)) < _MIN_FREE_SHARE * self._free_at_start:
            self._stop_reason = (
                "It ended early, because the memory that is free for the job fell from "
                f"{self._free_at_start / 1e6:,.0f} to {free / 1e6:,.0f} MB, and stopping the profiler takes more."
            )
            with contextlib.suppress(ConnectionError):  # it may have sent its trace and exited
                self._connection.send(b"stop")

    def _connect(self) -> socket.socket:
        deadline, signalled = time.monotonic() + self._answer_s, 0.0
        with _listening(self._process.pid) as listener:
            while (now := time.monotonic()) < deadline and not self._cancelled.is_set():
                if now > signalled + _SIGNAL_S:  # one that arrives while the hook is ending a capture is lost
                    check_capturable(self._process)
                    self._process.send_signal(signal.SIGURG)
                    signalled = now
                with contextlib.suppress(TimeoutError):
                    connection, _ = listener.accept()
                    if peer_of(connection) == (self._process.pid, os.geteuid()):
                        connection.settimeout(_POLL_S)
                        return connection
                    connection.close()
        raise SourceError("stalled", self._hang_message(self._answer_s, "Nothing was started."))

    def _expect(
        self, wanted: str, timeout_s: float, timeout_message: str, on_poll: Callable[[], None] = lambda: None
    ) -> tuple[str, list[BinaryIO]]:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not self._cancelled.is_set():
            try:
                message, descriptors, _, _ = socket.recv_fds(self._connection, LONGEST_MESSAGE, 1)
            except (TimeoutError, ConnectionResetError):  # a `stop` came too late, but its replies are still queued
                on_poll()
                continue
            files: list[BinaryIO] = [
                self._cleanup.enter_context(os.fdopen(descriptor, "rb")) for descriptor in descriptors
            ]
            word, _, rest = message.decode(errors="replace").partition(" ")
            if word == wanted:
                return rest, files
            if word in ("unavailable", "failed"):
                raise SourceError(word, mask_text(rest))  # it can quote an exception
            if not word:
                raise self._disconnect_error()
        raise SourceError("stalled", timeout_message)

    def _disconnect_error(self) -> SourceError:
        time.sleep(_POLL_S)  # its descriptors close before it counts as ended
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.status() != psutil.STATUS_ZOMBIE:
                return SourceError("unavailable", "It began to exit, or started a profiler of its own.")
        return SourceError("unavailable", "It exited before the capture was done.")

    def _hang_message(self, waited_s: float, outcome: str) -> str:
        return (
            f"Its main thread has not come back to Python for {waited_s:.0f} s: it hangs, is in one long call, or "
            f"waits for another thread. {outcome} To see where it is, run: mltop why --pid {self._process.pid}"
        )

    @contextlib.contextmanager
    def _as_source_errors(self) -> Iterator[None]:
        try:
            yield
        except (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            raise SourceError("unavailable", "It has exited.") from None
        except ConnectionError:
            raise self._disconnect_error() from None
        except (psutil.AccessDenied, PermissionError):
            raise SourceError("denied", "It changed its privileges, so that even its owner cannot reach it.") from None


def _free_bytes(pid: int) -> int:
    """Return the memory that is free for a job. Its ranks share it, so the others' profilers count too."""
    limits = CgroupLimits(Path("/sys")).read(pid, read_text(f"/proc/{pid}/cgroup") or "")
    on_host = psutil.virtual_memory().available
    return on_host if limits.memory_left_bytes is None else min(limits.memory_left_bytes, on_host)


@contextlib.contextmanager
def _listening(pid: int) -> Iterator[socket.socket]:
    """Yield a listening socket in one of the job's folders, since it may have its own mounts and network."""
    files = JobFiles(pid)
    name = socket_name(os.stat(f"/proc/{pid}/ns/pid").st_ino, files.own_pid)
    problems = []
    for folder in FOLDERS:
        with contextlib.ExitStack() as cleanup:
            try:
                path = f"{cleanup.enter_context(files.folder(folder))}/{name}"
                listener = cleanup.enter_context(_bind(path))
            except OSError as error:
                problems.append(f"{folder}: {error.strerror}")
                continue
            try:
                yield listener
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            return
    raise SourceError("unavailable", f"mltop cannot create a socket to reach it ({'; '.join(problems)}).")


def _bind(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as probe:
        if (outcome := probe.connect_ex(path)) == errno.ECONNREFUSED:
            os.unlink(path)  # left by an mltop that was killed
        elif outcome == 0 and peer_of(probe)[1] == os.geteuid():
            raise SourceError("unavailable", "Another capture of it is starting. Try again when that has ended.")
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(path)
        listener.listen()
        listener.settimeout(_POLL_S)
        cleanup.pop_all()
    return listener
