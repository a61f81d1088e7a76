"""mltop's side of the reader: keeps its process running, and passes on what it reads once py-spy has confirmed it."""

import contextlib
import math
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from msgspec.structs import replace

from mltop.collectors.child import start_child
from mltop.collectors.interpreter.protocol import Order, ProcessReport, Report
from mltop.model.flight_recorder import RecorderReading, Recorders
from mltop.model.process import Accumulator, ProcessKey
from mltop.model.readings import DefaultGroup, Frame, JobReading, RaisedReading, StackReading, StackWindow
from mltop.model.rendezvous import Rendezvous
from mltop.model.state_rule import StateRule
from mltop.model.switch import SwitchRule, SwitchSample

_ANSWER_S, _LAST_ANSWER_S, _STUCK_S, _RESTART_S = 0.05, 1.0, 5.0, 10.0
_DISAGREEING_WINDOWS = 3
_FALLBACK = "Its stacks come from py-spy alone."


@dataclass
class _Target:
    opened_at: float = 0
    problem: str | None = None
    agreed: bool = False
    # Until they agree: the reader's stacks, and the frames in each of py-spy's windows.
    stacks: deque[tuple[Frame, ...]] = field(default_factory=lambda: deque(maxlen=16))
    confirmed: deque[set[Frame]] = field(default_factory=lambda: deque(maxlen=_DISAGREEING_WINDOWS))
    jobs: deque[JobReading] = field(default_factory=lambda: deque(maxlen=1000))
    last_jobs: list[JobReading] = field(default_factory=list)  # agreed, from before an exit or an exec
    collectives: list[RecorderReading] = field(default_factory=list)
    collectives_problem: str | None = None
    default_group: DefaultGroup | None = None
    exception: RaisedReading | None = None
    goes_on: bool = False
    rendezvous: Rendezvous | None = None
    switches: deque[SwitchSample] = field(default_factory=lambda: deque(maxlen=1000))
    accumulator: tuple[Accumulator, Frame] | None = None

    def add(self, report: ProcessReport) -> None:
        if report.opened_at != self.opened_at:
            self.last_jobs += self.jobs if self.agreed else ()
            self.opened_at, self.agreed = report.opened_at, False
            self.stacks.clear()
            self.jobs.clear()
        self.problem, self.collectives_problem = report.problem, report.collectives_problem
        self.collectives += report.collectives
        self.jobs.extend(report.jobs)
        self.switches.extend(report.switches)
        self.accumulator = report.accumulator
        self.default_group, self.exception, self.goes_on = report.default_group, report.exception, report.goes_on
        self.rendezvous = report.rendezvous
        if report.stack and not self.agreed:
            self.stacks.append(report.stack)

    def take_collectives(self) -> list[RecorderReading]:
        """Return the new readings. They have no stacks if py-spy has contradicted the reader's frames."""
        readings, self.collectives = self.collectives, []
        return readings if self.agreed or not self.problem else [_without_stacks(each) for each in readings]

    def compare(self, windows: Sequence[StackWindow]) -> None:
        """Agree once py-spy has seen at least half of a stack's frames, each with its function, file and line.

        The two read at different moments, so the innermost frames differ.
        """
        for window in windows:
            self.confirmed.append({frame for each in window.threads for span in each.spans for frame in span.stack})
        seen = set[Frame]().union(*self.confirmed)
        self.agreed = any(2 * sum(frame in seen for frame in stack) >= len(stack) for stack in self.stacks)
        if not self.agreed and min(len(self.confirmed), len(self.stacks)) >= _DISAGREEING_WINDOWS:
            self.problem = self.problem or "The stack that mltop reads from its memory is not the one py-spy sees."


def _without_stacks(reading: RecorderReading) -> RecorderReading:
    return replace(reading, entries=tuple(each._replace(op=each.op._replace(stack=())) for each in reading.entries))


class Reader:
    def __init__(
        self, rules: Sequence[StateRule], is_library: Callable[[str], bool], switches: Sequence[SwitchRule] = ()
    ) -> None:
        self._rules, self._is_library = (rules, switches), is_library
        self._changed = threading.Condition()
        self._child: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._started_at = -math.inf
        self._asked_at: float | None = None  # while an order is unanswered
        self._targets: dict[ProcessKey, _Target] = {}
        self._windows: list[StackWindow] = []
        self._has_recorder: set[ProcessKey] = set()
        self._last = self._closed = False

    def trusted(self) -> set[ProcessKey]:
        """Return the processes whose stacks the reader can take in py-spy's place."""
        with self._changed:
            return set() if self._failure() else {key for key, target in self._targets.items() if target.agreed}

    def read(self, targets: dict[ProcessKey, bool], cores: float, pyspy_windows: Sequence[StackWindow]) -> StackReading:
        """Return what was read since the last call, and follow `targets` from now on, as in an `Order`."""
        with self._changed:
            if targets and not self._connection and time.monotonic() - self._started_at > _RESTART_S:
                self._start()
            self._targets |= {key: _Target() for key in targets.keys() - self._targets.keys()}
            if self._connection and self._asked_at is None:
                self._asked_at = time.monotonic()
                self._send(Order(targets, cores, self._last))
                self._changed.wait_for(lambda: self._asked_at is None, _LAST_ANSWER_S if self._last else _ANSWER_S)
            jobs, unread, failure = list[JobReading](), {}, self._failure()
            switches = {}
            for key, target in self._targets.items():
                jobs += target.last_jobs
                target.last_jobs.clear()
                if not target.agreed:
                    target.compare([window for window in pyspy_windows if window.process == key])
                if target.agreed:
                    jobs += target.jobs
                    target.jobs.clear()
                    switches[key] = tuple(target.switches)
                    target.switches.clear()
                if problem := failure or target.problem:
                    unread[key] = f"{problem} {_FALLBACK}"
            exceptions = {  # also of the processes that have just exited
                key: target.exception
                for key, target in self._targets.items()
                if key not in unread and (target.exception or target.goes_on)
            }
            self._targets = {key: self._targets[key] for key in targets}
            windows, self._windows = tuple(self._windows), []
            groups = {key: target.default_group for key, target in self._targets.items() if target.default_group}
            waiting = {key: target.rendezvous for key, target in self._targets.items() if target.rendezvous}
            kept = {key: each.accumulator for key, each in self._targets.items() if each.accumulator and each.agreed}
        found = groups, exceptions, waiting, switches, kept
        return StackReading(windows, dict.fromkeys(targets), tuple(jobs), unread, *found)

    def take_recorders(self) -> Recorders:
        """Return what was read of the flight recorders since the last call."""
        with self._changed:
            failure, targets = self._failure(), self._targets.items()
            readings = {key: taken for key, target in targets if (taken := target.take_collectives())}
            unread = {key: cause for key, target in targets if (cause := target.collectives_problem)}
            self._has_recorder = (self._has_recorder | readings.keys()) & self._targets.keys()
            return Recorders(readings, unread | (dict.fromkeys(self._has_recorder, failure) if failure else {}))

    def finish(self) -> None:
        """Have the next read wait for all samples up to now."""
        self._last = True

    def close(self) -> None:
        with self._changed:
            self._closed = True
        if self._child:
            self._child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
                self._child.wait(_ANSWER_S)

    def _failure(self) -> str | None:
        if not self._connection:
            return "mltop's reader of variables is not running. It is started again; report this if it recurs."
        if self._asked_at is not None and time.monotonic() - self._asked_at > _STUCK_S:
            return "mltop's reader of variables does not answer. A driver may be holding a job's memory."
        return None

    def _start(self) -> None:
        self._started_at = time.monotonic()
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(OSError):
            if not self._closed:
                self._child = start_child("mltop.collectors.interpreter.child", theirs, subprocess.DEVNULL)
                self._connection, self._asked_at = Connection(ours.detach()), None
                threading.Thread(target=self._listen, args=(self._connection, self._child), daemon=True).start()
                self._send(self._rules)

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # the listener notices that the child has ended
            if self._connection:
                self._connection.send(message)

    def _listen(self, connection: Connection, child: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = connection.recv()
                with self._changed:
                    if isinstance(message, Report):
                        self._take(message)
                    else:
                        self._send(self._is_library(message))
        with self._changed:
            connection.close()
            self._connection = self._asked_at = None
            self._changed.notify_all()
        child.wait()

    def _take(self, report: Report) -> None:
        for key, process in report.processes.items():
            if key in self._targets:
                self._targets[key].add(process)
                self._windows += filter(None, [process.window])
        if report.asked:
            self._asked_at = None
            self._changed.notify_all()
