"""A node's part of one capture."""

import contextlib
import io
import itertools
import threading
from collections.abc import Callable
from typing import IO

import msgspec
import psutil

from mltop.feeds.capture.chunks import split
from mltop.feeds.capture.local import Captures, Ranks, choose_targets
from mltop.feeds.cluster.protocol import Arm, Armed, Chunk, Finished, Start, ToHub
from mltop.feeds.feed import FeedError
from mltop.hook.mltop_capture.protocol import ARMED_S
from mltop.model.snapshot import Snapshot
from mltop.model.text import valid

_LEAVING_S = 1


def find_ranks(snapshot: Snapshot, start: Start) -> Ranks:
    """Return the selected processes, or else the login's own. Raises FeedError if there are none."""
    processes = snapshot.processes
    if start.users:
        whose = " or ".join(start.users) + (f" in job {start.slurm_job}" if start.slurm_job else "")
    elif start.slurm_job:
        whose = f"job {start.slurm_job}"
    else:
        whose = valid(psutil.Process().username())
        processes = tuple(each for each in processes if each.user == whose)
    if not (targets := choose_targets(processes)):
        raise FeedError(f"No ML process of {whose} runs there.")
    return targets


class _Cancelled(Exception):
    pass


class NodeCapture:
    def __init__(self, arm: Arm, send: Callable[[ToHub], None]) -> None:
        self._request, self._send = arm, send
        self._cancelled, self._decided = threading.Event(), threading.Event()
        self._arming = threading.Lock()
        self._serials = itertools.count()

    def run(self, find_targets: Callable[[], Ranks]) -> None:
        """Capture the processes and send the results. It blocks. `find_targets` may raise FeedError."""
        finished = Finished(self._request.number)
        try:
            self._capture(find_targets())
        except _Cancelled:
            return
        except FeedError as error:
            finished = Finished(self._request.number, "unavailable", str(error))
        except Exception as error:
            finished = Finished(self._request.number, "failed", f"Unexpected {error!a:.200}. Please report this.")
        with contextlib.suppress(OSError):  # the hub has gone
            self._send(finished)

    def go(self) -> None:
        self._decided.set()

    def cancel(self) -> None:
        """Stop the capture, and wait until its socket files are gone. Nothing else would outlast this process."""
        self._cancelled.set()
        self._decided.set()
        if self._arming.acquire(timeout=_LEAVING_S):
            self._arming.release()

    def _capture(self, ranks: Ranks) -> None:
        with Captures(None, ranks, self._request.duration_s, self._cancelled) as captures:
            with self._arming:
                self._check_wanted()
                ready = captures.arm()
            self._send(Armed(self._request.number, len(ranks), ready))
            if not self._decided.wait(ARMED_S):
                raise FeedError(f"It was ready, but not told to start within {ARMED_S} s.")
            self._check_wanted()
            captures.record()
            traces = []
            for index, (process, trace) in enumerate(captures.results()):
                self._send_file(index, io.BytesIO(msgspec.json.encode(process)), trace=False)
                traces.append(trace)
            # Last, so that a connection that breaks under them does not cost the figures.
            for index, trace in enumerate(traces):
                if trace and self._request.traces:
                    self._send_file(index, trace, trace=True)

    def _send_file(self, index: int, file: IO[bytes], *, trace: bool) -> None:
        for data, last in split(file):
            self._check_wanted()
            self._send(Chunk(self._request.number, next(self._serials), index, trace, data, last))

    def _check_wanted(self) -> None:
        if self._cancelled.is_set():
            raise _Cancelled
