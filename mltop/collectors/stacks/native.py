"""One recording of native stacks. Unlike the usual sampler, it pauses the process for every sample."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, NamedTuple

import msgspec

from mltop.collectors.stacks import native_guard
from mltop.collectors.stacks.native_output import parse_recording
from mltop.collectors.stacks.pyspy import OUTPUT_LIMIT_BYTES, explain_failure, find_pyspy
from mltop.model.process import ProcessKey
from mltop.model.readings import SourceError, StackWindow

RATE_HZ = 10
_OPTIONS = ("--native", f"--rate={RATE_HZ}", "--format=speedscope", "--idle", "--threads", "--full-filenames")
_KILLED = "so the capture was ended and the job released."
_FAILURES = {
    "suspended": f"The sampler was suspended, {_KILLED} Try again.",
    "stuck": f"The sampler got stuck, {_KILLED} Try again when the machine is less busy.",
}


class Recording(NamedTuple):
    window: StackWindow
    paused_s: float
    note: str | None


class _Report(msgspec.Struct):
    ending: str
    start: float
    end: float
    paused_s: float
    freeze_s: float
    status: int


class NativeRun:
    def __init__(self, process: ProcessKey, duration_s: float) -> None:
        self._process = process
        self._duration_s = duration_s
        self._lock = threading.Lock()
        self._guard: subprocess.Popen[bytes] | None = None
        self._cancelled = False

    def record(self) -> Recording:
        """Record native stacks and return them. Blocks, and raises SourceError. py-spy dies with the calling thread."""
        pid = self._process[0]
        _check_target(pid)
        try:
            # Files, because a pipe that nobody reads would block the sampler.
            with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
                report = self._run(output, log)
                log.seek(0)
                data, messages = output.read(OUTPUT_LIMIT_BYTES), log.read(OUTPUT_LIMIT_BYTES)
        except OSError as error:
            raise SourceError("failed", f"The capture cannot start ({error}). Check that path.") from None
        if report.ending in _FAILURES:
            raise SourceError("failed", _FAILURES[report.ending])
        if report.status < 0 and report.ending == "ended":
            raise SourceError("failed", f"Signal {-report.status} ended the sampler. The job runs on. Try again.")
        # py-spy can fail on a job that is being stopped, before the guard sees why.
        failed_on_stop = report.status and native_guard.read_status(pid).get("State", "").startswith("T")
        stopped = report.ending == "job stopped" or failed_on_stop
        note = "It ended early, because the job was stopped." if stopped else None
        if report.status or not data:
            if note:
                raise SourceError("failed", note)
            gap = explain_failure(pid, messages.decode(errors="replace"), report.status)
            raise SourceError(gap.state, gap.detail) if gap else _exited(pid)
        if len(data) >= OUTPUT_LIMIT_BYTES:
            raise SourceError(
                "failed", f"Its stacks fill over {OUTPUT_LIMIT_BYTES >> 20} MiB. Try a shorter --duration."
            )
        # After its first long pause py-spy catches up in a burst, and those samples all show the same moment.
        burst = math.floor(report.freeze_s * RATE_HZ)
        window = parse_recording(data, messages, self._process, report.start + report.freeze_s, report.end, burst)
        if window is None:
            raise SourceError("failed", note or "No native stack could be read. Try a longer --duration.")
        return Recording(window, report.paused_s, note)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            if self._guard:
                self._guard.kill()

    def _run(self, output: IO[bytes], log: IO[bytes]) -> _Report:
        pid, descriptor = self._process[0], output.fileno()
        guard = [sys.executable, "-I", "-S", native_guard.__file__, os.getpid(), pid, self._duration_s, descriptor]
        sampler = [find_pyspy(), "record", f"--pid={pid}", f"--output=/proc/self/fd/{descriptor}", *_OPTIONS]
        with self._lock:
            if self._cancelled:
                raise SourceError("failed", "The capture was cancelled.")
            self._guard = subprocess.Popen(
                list(map(str, guard + sampler)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.PIPE,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        last_line = self._guard.communicate()[1].strip().rpartition(b"\n")[2]
        if self._guard.returncode < 0:
            how = "suspended or killed" if self._guard.returncode == -signal.SIGKILL else "signalled"
            raise SourceError("failed", f"The sampler's guard was {how}, {_KILLED} Try again.")
        if self._guard.returncode:
            reason = last_line.decode(errors="replace")[:200]
            raise SourceError("failed", f"The sampler's guard failed ({reason}). Please report this.")
        return msgspec.json.decode(last_line, type=_Report)


def _check_target(pid: int) -> None:
    status = native_guard.read_status(pid)
    if not status:
        raise _exited(pid)
    if status["State"].startswith("T"):
        raise SourceError("unavailable", f"PID {pid} is stopped, and was left so. To resume it, run: kill -CONT {pid}")
    if (tracer := status.get("TracerPid", "0")) != "0":
        raise SourceError("unavailable", f"PID {tracer}, a debugger or profiler, is attached to it. End that first.")
    # py-spy looks for the threads under the ids that they have inside.
    if len(pids := status.get("NSpid", "").split()) > 1:
        raise SourceError(
            "unavailable",
            "It is in another PID namespace, where native stacks cannot be read from outside. "
            f"Run this inside its container (docker exec, kubectl exec): mltop --pid {pids[-1]} --native",
        )


def _exited(pid: int) -> SourceError:
    return SourceError("unavailable", f"PID {pid} has exited.")
