"""The process that reads the jobs' memory.

It is apart from mltop because each read gives up the GIL: beside a drawing thread, a stack would take many milliseconds
and tear. A read can also hang, when a driver holds the job's memory lock.
"""

import contextlib
import functools
import gc
import math
import random
import select
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from mltop.collectors.interpreter.exceptions import ExceptionSearch
from mltop.collectors.interpreter.flight_recorder.watch import RecorderWatch
from mltop.collectors.interpreter.interpreter import UnknownInterpreter
from mltop.collectors.interpreter.memory import Unreadable
from mltop.collectors.interpreter.protocol import Order, ProcessReport, Report
from mltop.collectors.interpreter.watched import WatchedProcess
from mltop.model.process import ProcessKey
from mltop.model.readings import RaisedReading

_SHORTEST_ROUND_S, _IDLE_ROUND_S = 0.01, 0.1
_PACE_S, _PACE_ROUNDS = 1.0, 8  # how often the rounds are fitted to the budget
_UNASKED_REPORT_S, _UNASKED_REPORT_ROUNDS, _LEAST_WINDOW_S = 1.5, 20, 0.4
_MOST_SLOWING = 4  # at once, when the budget shrinks: the old one may not have been used up
_OPENED_PER_ROUND, _ENTRIES_PER_ROUND = 4, 4000
_RECORDERS_SHARE = 0.5  # of the budget, at the most
_FAILED_WALKS = 10  # in a row, as after an exec, before a process is opened anew
_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0


_Reader = TypeVar("_Reader", WatchedProcess, RecorderWatch)


class _Retried(Generic[_Reader]):
    """One reader of one process. If it fails, it is closed, and opened anew at growing intervals."""

    def __init__(self) -> None:
        self.reader: _Reader | None = None
        self.problem: str | None = None
        self._retry_at, self._retry_s = -math.inf, _FIRST_RETRY_S

    def is_due(self, now: float) -> bool:
        return not self.reader and now >= self._retry_at

    def open(self, reader: _Reader) -> None:
        self.reader, self.problem = reader, None

    def drop(self, problem: str | None = None) -> None:
        if self.reader:
            self.reader.close()
        self.reader, self.problem = None, problem
        self._retry_at, self._retry_s = time.monotonic() + self._retry_s, min(2 * self._retry_s, _LAST_RETRY_S)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except UnknownInterpreter as error:
            self.drop(f"It runs {error}, whose objects mltop cannot read.")
        except (FileNotFoundError, PermissionError, ProcessLookupError, Unreadable):
            self.drop()  # py-spy meets the same, and explains it
        except (EOFError, ConnectionError):
            raise
        except Exception as error:  # its message could quote the job's memory
            self.drop(f"Reading it failed with {type(error).__name__}. Please report this.")


class _Target:
    def __init__(self) -> None:
        self.python, self.recorders = _Retried[WatchedProcess](), _Retried[RecorderWatch]()
        self._exception: RaisedReading | None = None

    def note_exception(self, search: ExceptionSearch) -> None:
        """Keep an uncaught one while Python shuts down, since it may be gone from memory by the next report."""
        if search.found or search.goes_on or not (self._exception and self._exception.uncaught):
            self._exception = search.found

    def report(self, least_window_s: float) -> ProcessReport:
        readings, problem = self.recorders.reader.take() if self.recorders.reader else ([], self.recorders.problem)
        with self.python.guard():
            if watched := self.python.reader:
                jobs, window = watched.take(least_window_s)
                found = (
                    watched.default_group.found,
                    self._exception,
                    watched.exception.goes_on,
                    watched.rendezvous.found,
                    watched.take_switch_samples(),
                    watched.accumulators.found,
                )
                return ProcessReport(None, watched.opened_at, watched.stack, jobs, window, readings, problem, *found)
        return ProcessReport(self.python.problem, 0, (), [], None, readings, problem, exception=self._exception)


class _Rounds:
    """Visits every target in each round, and spaces the rounds so that this process keeps within its budget."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._rules, self._switches = connection.recv()
        self._order = Order({}, 1, last=False)
        self._waiting: Order | None = None
        self._targets: dict[ProcessKey, _Target] = {}
        self._is_own = functools.lru_cache(maxsize=8192)(self._ask_if_own)
        self._round_s = _SHORTEST_ROUND_S
        self._reported_at = self._paced_at = time.monotonic()
        self._paced_cpu_s = time.process_time()

    def run(self) -> None:
        due = time.monotonic()
        while True:
            if not self._waiting and select.select([self._connection], [], [], max(due - time.monotonic(), 0))[0]:
                self._waiting = self._connection.recv()
            if order := self._waiting:
                self._waiting = None
                self._report(asked=True, least_window_s=0 if order.last else _LEAST_WINDOW_S)
                self._follow(order)
                due = min(due, time.monotonic() + self._round_s)
            elif self._targets and self._owes_report():
                self._report(asked=False, least_window_s=_LEAST_WINDOW_S)
            if (now := time.monotonic()) >= due:
                self._pace(now)
                # At even intervals, samples could keep meeting the same part of a step.
                due = now + self._round_s * random.uniform(0.5, 1.5)
                self._visit_all(now)

    def _owes_report(self) -> bool:
        return time.monotonic() - self._reported_at > max(_UNASKED_REPORT_S, _UNASKED_REPORT_ROUNDS * self._round_s)

    def _follow(self, order: Order) -> None:
        for key in self._targets.keys() - order.targets.keys():
            self._targets[key].python.drop()
            self._targets[key].recorders.drop()
        self._round_s *= min(self._order.cores / order.cores, _MOST_SLOWING) if order.cores and self._targets else 1
        self._order, self._targets = order, {key: self._targets.get(key) or _Target() for key in order.targets}

    def _pace(self, now: float) -> None:
        if (elapsed_s := now - self._paced_at) >= max(_PACE_S, _PACE_ROUNDS * self._round_s):
            cpu_s = time.process_time()
            usage = (cpu_s - self._paced_cpu_s) / elapsed_s / max(self._order.cores, 1e-6)
            self._round_s *= min(max(usage, 0.3), 1.5)
            self._paced_at, self._paced_cpu_s = now, cpu_s
        watched = (each.python.reader for each in self._targets.values())
        needed = (each.count_interval_s(now) if each else _IDLE_ROUND_S for each in watched)
        shortest_s = _SHORTEST_ROUND_S if any(self._order.targets.values()) else min(needed, default=_IDLE_ROUND_S)
        self._round_s = max(self._round_s, shortest_s) if self._targets else _IDLE_ROUND_S / 2

    def _visit_all(self, now: float) -> None:
        opened = entries = 0
        recorder_cores = _RECORDERS_SHARE * self._order.cores / max(len(self._targets), 1)
        for key, target in self._targets.items():
            with target.python.guard():
                if target.python.is_due(now) and opened < _OPENED_PER_ROUND:
                    opened += 1
                    target.python.open(WatchedProcess(key, self._rules, self._is_own, self._switches))
                if watched := target.python.reader:
                    watched.visit(self._order.targets[key], self._round_s)
                    target.note_exception(watched.exception)
                    if watched.failed_walks >= _FAILED_WALKS:
                        self._report(asked=False, least_window_s=0)  # its last steps and stacks
                        target.python.drop()
            # The recorders wait for the interpreter, which gives their stacks, unless that cannot be read.
            if ((watched := target.python.reader) or target.python.problem) and entries < _ENTRIES_PER_ROUND:
                with target.recorders.guard():
                    if target.recorders.is_due(now):
                        target.recorders.open(RecorderWatch(key[0]))
                    if recorders := target.recorders.reader:
                        entries += recorders.visit(watched.python if watched else None, recorder_cores, self._round_s)

    def _report(self, *, asked: bool, least_window_s: float) -> None:
        self._connection.send(Report(asked, {key: each.report(least_window_s) for key, each in self._targets.items()}))
        self._reported_at = time.monotonic()

    def _ask_if_own(self, file: str) -> bool:
        self._connection.send(file)
        while isinstance(answer := self._connection.recv(), Order):
            self._waiting = answer
        return not answer


def main() -> None:
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):  # mltop has ended
        _Rounds(Connection(0)).run()
