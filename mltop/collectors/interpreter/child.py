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
from dataclasses import dataclass
from multiprocessing.connection import Connection

from mltop.collectors.interpreter.interpreter import UnknownInterpreter
from mltop.collectors.interpreter.memory import Unreadable
from mltop.collectors.interpreter.protocol import Order, ProcessReport, Report
from mltop.collectors.interpreter.watched import WatchedProcess
from mltop.model.process import ProcessKey

_SHORTEST_ROUND_S, _IDLE_ROUND_S = 0.01, 0.1
_PACE_S = 1.0  # how often the rounds are fitted to the budget
_UNASKED_REPORT_S, _LEAST_WINDOW_S = 1.5, 0.4
_OPENED_PER_ROUND = 4
_FAILED_WALKS = 10  # in a row, as after an exec, before a process is opened anew
_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0


@dataclass
class _Target:
    watched: WatchedProcess | None = None
    problem: str | None = None
    retry_at: float = -math.inf
    retry_s: float = _FIRST_RETRY_S

    def drop(self, problem: str | None = None) -> None:
        if self.watched:
            self.watched.close()
        self.watched, self.problem = None, problem
        self.retry_at, self.retry_s = time.monotonic() + self.retry_s, min(2 * self.retry_s, _LAST_RETRY_S)


class _Rounds:
    """Visits every target in each round, and spaces the rounds so that this process keeps within its budget."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._rules = connection.recv()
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
            elif self._targets and time.monotonic() - self._reported_at > _UNASKED_REPORT_S:
                self._report(asked=False, least_window_s=_LEAST_WINDOW_S)
            if (now := time.monotonic()) >= due:
                self._pace(now)
                # At even intervals, samples could keep meeting the same part of a step.
                due = now + self._round_s * random.uniform(0.5, 1.5)
                self._visit_all(now)

    def _follow(self, order: Order) -> None:
        for key in self._targets.keys() - order.targets.keys():
            self._targets[key].drop()
        self._round_s *= min(self._order.cores / order.cores, 1) if order.cores else 1
        self._order, self._targets = order, {key: self._targets.get(key) or _Target() for key in order.targets}

    def _pace(self, now: float) -> None:
        if (elapsed_s := now - self._paced_at) >= _PACE_S:
            cpu_s = time.process_time()
            usage = (cpu_s - self._paced_cpu_s) / elapsed_s / max(self._order.cores, 1e-6)
            self._round_s *= min(max(usage, 0.3), 1.5)
            self._paced_at, self._paced_cpu_s = now, cpu_s
        needed = (
            each.watched.count_interval_s(now) if each.watched else _IDLE_ROUND_S for each in self._targets.values()
        )
        shortest_s = _SHORTEST_ROUND_S if any(self._order.targets.values()) else min(needed, default=_IDLE_ROUND_S)
        self._round_s = max(self._round_s, shortest_s) if self._targets else _IDLE_ROUND_S / 2

    def _visit_all(self, now: float) -> None:
        opened = 0
        for key, target in self._targets.items():
            try:
                if not target.watched and now >= target.retry_at and opened < _OPENED_PER_ROUND:
                    opened += 1
                    target.watched, target.problem = WatchedProcess(key, self._rules, self._is_own), None
                if target.watched:
                    target.watched.visit(self._order.targets[key], self._round_s)
                    if target.watched.failed_walks >= _FAILED_WALKS:
                        target.drop()
            except UnknownInterpreter as error:
                target.drop(f"It runs {error}, whose objects mltop cannot read.")
            except (FileNotFoundError, PermissionError, ProcessLookupError, Unreadable):
                target.drop()  # py-spy meets the same, and explains it
            except (EOFError, ConnectionError):
                raise
            except Exception as error:  # its message could quote the job's memory
                target.drop(f"Reading it failed with {type(error).__name__}. Please report this.")

    def _report(self, *, asked: bool, least_window_s: float) -> None:
        processes = {
            key: ProcessReport(None, watched.opened_at, watched.stack, *watched.take(least_window_s))
            if (watched := target.watched)
            else ProcessReport(target.problem, 0, (), [], None)
            for key, target in self._targets.items()
        }
        self._connection.send(Report(asked, processes))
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
