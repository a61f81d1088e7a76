"""Keeps py-spy running on the processes of interest.

A lane is a thread that runs one window after another, each on the process that has waited longest. It starts the
next window before it ends the last, so a process that has a lane to itself is covered without gaps.
"""

import math
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mltop.collectors.stacks import budget
from mltop.collectors.stacks.pyspy import PySpyRun, find_pyspy, not_python
from mltop.model.process import ProcessKey
from mltop.model.readings import Gap, StackReading, StackWindow

# A process that is starting up or has just called exec fails for a moment; one that is denied fails for good.
_FIRST_RETRY_S = 1
_LAST_RETRY_S = 60


class Target(NamedTuple):
    key: ProcessKey
    thread_count: int
    python: bool


@dataclass
class _Followed:
    key: ProcessKey
    sample_cost: float
    python: bool = True
    in_lane: bool = False
    sampled_at: float = -math.inf
    gap: Gap | None = None
    retry_s: float = _FIRST_RETRY_S
    retry_at: float = -math.inf

    @property
    def ready(self) -> bool:
        return self.python and time.monotonic() >= self.retry_at


class _Turn(NamedTuple):
    followed: _Followed
    plan: budget.Plan
    account: budget.Account


class StackSampler:
    def __init__(self) -> None:
        self._program: str | None = None
        self._changed = threading.Condition()
        self._followed: dict[ProcessKey, _Followed] = {}
        self._account = budget.Account(1, time.monotonic())
        self._lanes = 0
        self._runs: set[PySpyRun] = set()
        self._windows: list[StackWindow] = []
        self._stopping = False

    def read(self, targets: Sequence[Target], cores: float) -> StackReading:
        """Samples `targets` from now on, using `cores` between them, and hands over the windows finished so far."""
        self._program = self._program or find_pyspy()
        with self._changed:
            if cores != self._account.cores:
                self._account = budget.Account(cores, time.monotonic())
            self._followed = {target.key: self._follow(target) for target in targets}
            self._start_lanes()
            self._changed.notify_all()
            windows, self._windows = tuple(self._windows), []
            gaps = {key: each.gap if each.python else not_python(key[0]) for key, each in self._followed.items()}
        return StackReading(windows, gaps)

    def charge(self, cpu_s: float) -> None:
        """For other work that shares the budget."""
        with self._changed:
            self._account.charge(cpu_s, time.monotonic())

    def finish(self, timeout_s: float) -> None:
        """Ends the running windows, so that the next read has all samples up to now."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._runs, timeout_s)

    def close(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            for run in self._runs:
                run.send_signal(signal.SIGKILL)

    def _follow(self, target: Target) -> _Followed:
        followed = self._followed.get(target.key) or _Followed(
            target.key, budget.guess_sample_cost(target.thread_count)
        )
        followed.python = target.python
        return followed

    def _start_lanes(self) -> None:
        while turn := self._take_turn(other_lanes=self._lanes):
            self._lanes += 1
            threading.Thread(target=self._run_lane, args=(turn,), name="sampler", daemon=True).start()

    def _take_turn(self, other_lanes: int) -> _Turn | None:
        ready = [each for each in self._followed.values() if each.ready]
        followed = min((each for each in ready if not each.in_lane), key=lambda each: each.sampled_at, default=None)
        if followed is None or self._stopping:
            return None
        now = time.monotonic()
        cores = self._account.allowance(now)
        lanes = budget.count_lanes(cores, [each.sample_cost for each in ready])
        if followed.sampled_at == -math.inf and self._account.has_credit(now) and other_lanes < budget.MAX_LANES:
            plan = budget.plan_glance(followed.sample_cost)
        elif other_lanes < lanes:
            plan = budget.plan_window(cores / lanes, followed.sample_cost)
        else:
            return None
        followed.in_lane, followed.sampled_at = True, now
        self._account.charge(plan.cpu_s, now)
        return _Turn(followed, plan, self._account)

    def _run_lane(self, turn: _Turn | None) -> None:
        ending: tuple[_Turn, PySpyRun] | None = None
        while turn:
            run = self._start(turn)
            sampling = run is not None and run.wait_until_sampling()
            if ending:
                self._collect(*ending)
            ending = (turn, run) if run else None
            if sampling:
                self._wait(turn, turn.plan.window_s)
            if ending and (turn.plan.rest_s or not sampling):
                self._collect(*ending)
                ending = None
                self._wait(turn, turn.plan.rest_s if sampling else 0)
            with self._changed:
                turn.followed.in_lane = False
                turn = self._take_turn(other_lanes=self._lanes - 1)
                if turn is None:
                    self._lanes -= 1
        if ending:
            self._collect(*ending)

    def _start(self, turn: _Turn) -> PySpyRun | None:
        assert self._program
        with self._changed:
            if self._stopping:
                return None
            try:
                run = PySpyRun(self._program, turn.followed.key, turn.plan.rate_hz, turn.plan.window_s)
            except OSError as error:
                self._fail(turn.followed, Gap("failed", f"py-spy does not start: {error.strerror}. Reinstall it."))
                return None
            self._runs.add(run)
            return run

    def _wait(self, turn: _Turn, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopping or turn.followed.key not in self._followed or turn.account is not self._account,
                seconds,
            )

    def _collect(self, turn: _Turn, run: PySpyRun) -> None:
        try:
            result = run.finish()
        except Exception as error:
            result = Gap("failed", f"py-spy's output cannot be read ({error}). Report this, with py-spy's version.")
        followed = turn.followed
        with self._changed:
            self._runs.discard(run)
            turn.account.charge(run.cpu_s - turn.plan.cpu_s, time.monotonic())
            if isinstance(result, StackWindow):
                self._windows.append(result)
                followed.gap, followed.retry_s = None, _FIRST_RETRY_S
                cost = budget.measure_sample_cost(run.cpu_s, result.samples + result.errors)
                followed.sample_cost = (followed.sample_cost + cost) / 2
            else:
                self._fail(followed, result)
            self._changed.notify_all()

    def _fail(self, followed: _Followed, gap: Gap | None) -> None:
        followed.gap, followed.retry_at = gap or followed.gap, time.monotonic() + followed.retry_s
        followed.retry_s = min(followed.retry_s * 2, _LAST_RETRY_S)
