"""Captures this machine's processes over one interval, and reads trace files."""

import contextlib
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path
from typing import BinaryIO

import psutil
from msgspec.structs import replace

from mltop.analysis.capture.summary import merge_captures, summarize
from mltop.collectors.capture.request import Request
from mltop.collectors.processes.tracked import TrackedProcess
from mltop.collectors.traces.reader import read_trace
from mltop.model.capture import CAPTURE_DEFAULT_S, Capture, CapturedProcess
from mltop.model.process import Process, ProcessKey
from mltop.model.readings import SourceError
from mltop.model.spans import TraceError
from mltop.model.text import valid

Ranks = Sequence[tuple[ProcessKey, int | None]]


def choose_targets(processes: Sequence[Process]) -> Ranks:
    """Return the processes to capture, with their ranks. Launchers and shells count only if there is nothing else."""
    working = [each for each in processes if each.role != "launcher"]
    chosen = [each for each in working if each.loaded_frameworks] or working or processes
    return [(each.key, each.rank) for each in chosen]


class _ProcessCapture:
    def __init__(self, key: ProcessKey, known: CapturedProcess, duration_s: float, cancelled: threading.Event) -> None:
        self.known, self._key, self._duration_s, self._cancelled = known, key, duration_s, cancelled
        self.request: Request | None = None
        self.trace: BinaryIO | None = None

    def arm(self) -> None:
        pid, start_time = self._key
        try:
            known = TrackedProcess(pid)
            process = known.handle if known.start_time == start_time else None
        except (OSError, psutil.NoSuchProcess):
            process = None
        if process is None:
            raise SourceError("unavailable", "It has exited.")
        self.request = Request(process, self._duration_s, self._cancelled)
        self.known = replace(self.known, framework=self.request.arm())

    def record(self) -> None:
        assert self.request
        self.request.start()
        self.known = replace(self.known, time=datetime.now(timezone.utc))
        self.trace, paused_s, note = self.request.receive()
        self.known = replace(self.known, paused_s=paused_s, detail=note)

    def read(self) -> None:
        assert self.trace
        try:
            if not stat.S_ISREG(os.fstat(self.trace.fileno()).st_mode):
                raise TraceError("is not a file.")
            self.known = summarize(read_trace(self.trace), self.known)
        except TraceError as error:
            raise SourceError("failed", f"Its trace {error}") from None

    def attempt(self, step: Callable[["_ProcessCapture"], None]) -> None:
        """Run one step, unless an earlier one has failed. An error becomes the process's state."""
        try:
            if self.known.state == "ok":
                step(self)
        except SourceError as error:
            self.known = replace(self.known, state=error.gap.state, detail=error.gap.detail)
        except Exception as error:
            self.known = replace(self.known, state="failed", detail=f"Unexpected {error!a:.200}. Please report this.")
        if self.known.state != "ok" and self.request and not self.trace:
            self.request.close()


class Captures(contextlib.AbstractContextManager["Captures"]):
    """A capture of several processes. Call `arm`, `record` and `results` in turn.

    Each step blocks, until `cancelled` is set from any thread. A process that fails holds up no other.
    """

    def __init__(self, host: str | None, ranks: Ranks, duration_s: float, cancelled: threading.Event) -> None:
        self._parts = [
            _ProcessCapture(key, CapturedProcess(host=host, pid=key[0], rank=rank), duration_s, cancelled)
            for key, rank in ranks
        ]
        self._cancelled = cancelled
        self._pool = ThreadPoolExecutor(max(len(ranks), 1), "capture")

    def arm(self) -> int:
        """Get every profiler ready, so that all can start together, and return how many are."""
        self._on_all(_ProcessCapture.arm)
        return sum(part.known.state == "ok" for part in self._parts)

    def record(self) -> None:
        self._on_all(_ProcessCapture.record)

    def results(self) -> Iterator[tuple[CapturedProcess, BinaryIO | None]]:
        """Yield each process and its trace, which is open until the end. Reading one at a time bounds memory."""
        for part in self._parts:
            part.attempt(_ProcessCapture.read)
            if part.trace:
                part.trace.seek(0)
            yield part.known, part.trace

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._cancelled.set()
        self._pool.shutdown()
        for part in self._parts:
            if part.request:
                part.request.close()

    def _on_all(self, step: Callable[[_ProcessCapture], None]) -> None:
        list(self._pool.map(lambda part: part.attempt(step), self._parts))


def capture_one(process: ProcessKey, cancelled: threading.Event) -> Capture:
    with Captures(None, [(process, None)], CAPTURE_DEFAULT_S, cancelled) as captures:
        captures.arm()
        captures.record()
        return merge_captures(each for each, _ in captures.results())


def read_file(path: Path) -> CapturedProcess:
    known = CapturedProcess(trace=valid(str(path)))
    try:
        with path.open("rb") as file:
            return summarize(read_trace(file), known)
    except OSError as error:
        return replace(known, state="unavailable", detail=f"It cannot be read: {error.strerror}.")
    except TraceError as error:
        return replace(known, state="failed", detail=f"It {error}")
