"""Keeps py-spy running on the processes of interest.

Each sampler thread runs one window after another, on the process that has waited longest. It starts the next window
before it ends the last, so a process that has a thread to itself is covered without gaps.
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
class _TargetState:
    key: ProcessKey
    sample_cost: float
    assigned: bool = False
    sampled_at: float = -math.inf
    gap: Gap | None = None
    retry_s: float = _FIRST_RETRY_S
    retry_at: float = -math.inf


class _Assignment(NamedTuple):
    state: _TargetState
    plan: budget.Plan
    account: budget.CpuAccount


class StackSampler:
    def __init__(self) -> None:
        self._program: str | None = None
        self._changed = threading.Condition()
        self._states: dict[ProcessKey, _TargetState] = {}
        self._account = budget.CpuAccount(1, time.monotonic())
        self._thread_count = 0
        self._runs: set[PySpyRun] = set()
        self._windows: list[StackWindow] = []
        self._stopping = False

    def read(self, targets: Sequence[Target], cores: float) -> StackReading:
        """Return the windows finished since the last call, and sample `targets` from now on, within `cores`."""
        self._program = self._program or find_pyspy()
        with self._changed:
            if cores != self._account.cores:
                self._account = budget.CpuAccount(cores, time.monotonic())
            self._states = {target.key: self._state_of(target) for target in targets if target.python}
            self._start_threads()
            self._changed.notify_all()
            windows, self._windows = tuple(self._windows), []
            gaps = {key: self._states[key].gap if python else not_python(key[0]) for key, _, python in targets}
        return StackReading(windows, gaps)

    def sample_costs(self) -> dict[ProcessKey, float]:
        """Return the CPU seconds that a sample of each target takes."""
        return {key: state.sample_cost for key, state in self._states.items()}

    def finish(self, timeout_s: float) -> None:
        """End the running windows, so that the next read has all samples up to now."""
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

    def _state_of(self, target: Target) -> _TargetState:
        return self._states.get(target.key) or _TargetState(target.key, budget.guess_sample_cost(target.thread_count))

    def _start_threads(self) -> None:
        while assignment := self._assign(other_threads=self._thread_count):
            self._thread_count += 1
            threading.Thread(target=self._run_thread, args=(assignment,), name="sampler", daemon=True).start()

    def _assign(self, other_threads: int) -> _Assignment | None:
        now = time.monotonic()
        ready = [state for state in self._states.values() if now >= state.retry_at]
        state = min((state for state in ready if not state.assigned), key=lambda state: state.sampled_at, default=None)
        if state is None or self._stopping:
            return None
        cores = self._account.allowance(now)
        samplers = budget.count_samplers(cores, [state.sample_cost for state in ready])
        if state.sampled_at == -math.inf and self._account.has_credit(now) and other_threads < budget.MAX_SAMPLERS:
            plan = budget.plan_first_window(state.sample_cost)
        elif other_threads < samplers:
            plan = budget.plan_window(cores / samplers, state.sample_cost)
        else:
            return None
        state.assigned, state.sampled_at = True, now
        self._account.charge(plan.cpu_s, now)
        return _Assignment(state, plan, self._account)

    def _run_thread(self, assignment: _Assignment | None) -> None:
        previous: tuple[_Assignment, PySpyRun] | None = None
        while assignment:
            run = self._start(assignment)
            sampling = run is not None and run.wait_until_sampling()
            if previous:
                self._collect(*previous)
            previous = (assignment, run) if run else None
            if sampling:
                self._wait(assignment, assignment.plan.window_s)
            if previous and (assignment.plan.rest_s or not sampling):
                self._collect(*previous)
                previous = None
                self._wait(assignment, assignment.plan.rest_s if sampling else 0)
            with self._changed:
                assignment.state.assigned = False
                assignment = self._assign(other_threads=self._thread_count - 1)
                if assignment is None:
                    self._thread_count -= 1
        if previous:
            self._collect(*previous)

    def _start(self, assignment: _Assignment) -> PySpyRun | None:
        assert self._program
        with self._changed:
            if self._stopping:
                return None
            try:
                run = PySpyRun(self._program, assignment.state.key, assignment.plan.rate_hz, assignment.plan.window_s)
            except OSError as error:
                self._fail(assignment.state, Gap("failed", f"py-spy does not start: {error.strerror}. Reinstall it."))
                return None
            self._runs.add(run)
            return run

    def _wait(self, assignment: _Assignment, seconds: float) -> None:
        key, account = assignment.state.key, assignment.account
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopping or key not in self._states or account is not self._account, seconds
            )

    def _collect(self, assignment: _Assignment, run: PySpyRun) -> None:
        try:
            result = run.finish()
        except Exception as error:
            result = Gap("failed", f"py-spy's output cannot be read ({error}). Report this, with py-spy's version.")
        state = assignment.state
        with self._changed:
            self._runs.discard(run)
            assignment.account.charge(run.cpu_s - assignment.plan.cpu_s, time.monotonic())
            if isinstance(result, StackWindow):
                self._windows.append(result)
                state.gap, state.retry_s = None, _FIRST_RETRY_S
                cost = budget.measure_sample_cost(run.cpu_s, result.samples + result.errors)
                state.sample_cost = (state.sample_cost + cost) / 2
            else:
                self._fail(state, result)
            self._changed.notify_all()

    def _fail(self, state: _TargetState, gap: Gap | None) -> None:
        state.gap, state.retry_at = gap or state.gap, time.monotonic() + state.retry_s
        state.retry_s = min(state.retry_s * 2, _LAST_RETRY_S)
