"""One process under the reader's watch: when to sample it, look at its variables and read its counter."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from mltop.collectors.interpreter.accumulators import AccumulatorSearch
from mltop.collectors.interpreter.default_group import DefaultGroupSearch
from mltop.collectors.interpreter.exceptions import ExceptionSearch
from mltop.collectors.interpreter.frames import LiveThread
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.loops import LoopSearch
from mltop.collectors.interpreter.memory import Unreadable
from mltop.collectors.interpreter.paths import PathSearch
from mltop.collectors.interpreter.rendezvous import RendezvousSearch
from mltop.collectors.interpreter.search import Found, merge
from mltop.collectors.interpreter.switches import SwitchSearch
from mltop.collectors.interpreter.windows import WindowBuilder, stack_of
from mltop.model.process import ProcessKey
from mltop.model.readings import Frame, JobReading, StackWindow, StepCount
from mltop.model.state_rule import StateRule
from mltop.model.switch import SwitchRule, SwitchSample

READS_PER_TASK = 40_000
# Seconds between two looks and between two reads of the counter: at first, and from then on.
_LOOK_S, _FIRST_LOOK_S, _FIRST_LOOKS_FOR_S = 1.0, 0.25, 2.5
_COUNT_S, _FIRST_COUNT_S, _FIRST_COUNTS_FOR_S = 0.1, 0.04, 6.0
_SLOWEST_COUNT_S = 0.01  # a slower read of the counter would blur the time of its change
# While a process is sampled in rounds longer than the first, those intervals grow, up to this factor.
_AMPLE_ROUND_S, _STRETCH = 0.012, 2.0
_GAP_S = 1.0
_GROUP_LOOK_S = 3.0
_SWITCHES_S = 0.03


class WatchedProcess:
    def __init__(
        self,
        key: ProcessKey,
        rules: Sequence[StateRule],
        is_own: Callable[[str], bool],
        switches: Sequence[SwitchRule] = (),
    ) -> None:
        """Raises as `Interpreter` does."""
        self._key, self.python, self._is_own = key, Interpreter(key[0]), is_own
        self.rendezvous = RendezvousSearch(self.python, [each for each in rules if each.call is not None])
        rules = [each for each in rules if each.call is None]
        self._paths, self._loops = PathSearch(self.python, rules, is_own), LoopSearch(self.python, is_own)
        self.default_group, self._group_at = DefaultGroupSearch(self.python), -math.inf
        self.exception, self._exception_at = ExceptionSearch(self.python), -math.inf
        self._switches, self._switches_at = SwitchSearch(key[0], self.python, switches), -math.inf
        self._switch_look_at, self._switch_samples = -math.inf, list[SwitchSample]()
        self.accumulators = AccumulatorSearch(self.python, is_own)
        self.opened_at = self._found_at = time.monotonic()
        self.failed_walks = 0  # in a row
        self._look_at = self._count_at = -math.inf
        self._found: Found | None = None
        self._failed_looks = Counter[object]()  # in a row, by search
        self._unreported = False
        self._counts: list[StepCount] = []
        self._jobs: list[JobReading] = []
        self._window: WindowBuilder | None = None
        self.stack: tuple[Frame, ...] = ()

    def count_interval_s(self, now: float) -> float:
        return _FIRST_COUNT_S if now - self._found_at < _FIRST_COUNTS_FOR_S else _COUNT_S

    def visit(self, sampled: bool, round_s: float) -> None:
        """Do what is due. `round_s` is the mean time between two visits."""
        now = time.monotonic()
        # Where the budget is short, the variables are read less often too.
        stretch = max(1, min(round_s / _AMPLE_ROUND_S, _STRETCH) if sampled else 0, round_s / _COUNT_S)
        urgent = self.exception.is_urgent(now)
        # Beside py-spy, the samples still tell which call on a line is running.
        if sampled or urgent or now >= min(self._look_at, self._switches_at) or self.python.minor >= 11:
            threads = self._threads(round_s)
            self._sample(now, threads, round_s)
            self._sample_switches(threads, now, round_s, stretch)
            if urgent or now >= self._exception_at:  # also without frames, as while Python shuts down
                self._exception_at = now + _LOOK_S / 2
                self.exception.look(threads)
            is_whole = all(thread.frames for thread in threads) or now > self._look_at + _LOOK_S
            if now >= self._look_at and self.python.frames.confirm() and threads and is_whole:
                self._look_at = now + stretch * _LOOK_S - round_s / 2
                if now - self.opened_at < _FIRST_LOOKS_FOR_S:
                    self._look_at = now + _FIRST_LOOK_S
                self._look([thread for thread in threads if thread.frames], now)
        if now >= self._count_at:
            self._count_at = now + stretch * self.count_interval_s(now) - round_s / 2 - 0.01
            self._count()

    def take(self, least_window_s: float) -> tuple[list[JobReading], StackWindow | None]:
        """Return the readings since the last call, and the stacks too if they span `least_window_s`."""
        self.python.memory.allow(READS_PER_TASK)
        if (found := self._found) and self._counts:  # the epoch of the last look may be behind the step
            values = replace(found.values, values=found.values.values | found.read_epoch())
            self._found = found._replace(values=values)
        self._close_reading()
        jobs, self._jobs, window = self._jobs, [], self._window
        return jobs, window.take() if window and window.end - window.start >= least_window_s else None

    def take_switch_samples(self) -> list[SwitchSample]:
        samples, self._switch_samples = self._switch_samples, []
        return samples

    def close(self) -> None:
        self.python.memory.close()

    def _threads(self, round_s: float) -> list[LiveThread]:
        for _ in range(2):
            self.python.memory.allow(READS_PER_TASK)
            try:
                threads, self.failed_walks = self.python.frames.threads(round_s), 0
            except Unreadable:  # a thread may have ended during the walk
                continue
            return threads
        self.failed_walks += 1
        return []

    def _sample(self, now: float, threads: list[LiveThread], round_s: float) -> None:
        # After the reader itself was held up, the last stack must not be credited with all that time.
        if self._window and now - self._window.end > _GAP_S + 2 * round_s:
            self._window = None
        if threads:
            self._window = self._window or WindowBuilder(self._key, self.python, self._is_own)
            self._window.add(now, threads)

    def _sample_switches(self, threads: list[LiveThread], now: float, round_s: float, stretch: float) -> None:
        if now >= self._switches_at and threads and threads[0].frames:
            # Where the budget is short, most rounds are left to the step counter.
            self._switches_at, look = now + max(_SWITCHES_S, 4 * (round_s - _COUNT_S)), now >= self._switch_look_at
            self._switch_look_at = now + stretch * _LOOK_S if look else self._switch_look_at
            with contextlib.suppress(Unreadable):
                running = [each for each in threads if each.frames]
                self._switch_samples.append(self._switches.sample(running, now, look=look))
            self.python.memory.allow(READS_PER_TASK)

    def _look(self, threads: list[LiveThread], now: float) -> None:
        stacks = [thread.frames for thread in threads]
        self.stack = stack_of(stacks[0]) if stacks else self.stack
        if now >= self._group_at:
            self._group_at = now + _GROUP_LOOK_S
            self.python.memory.allow(READS_PER_TASK)
            self.default_group.look(frame for stack in stacks for frame in stack)
        self.python.memory.allow(READS_PER_TASK)
        self.rendezvous.look(stacks, now)
        self.python.memory.allow(READS_PER_TASK)
        self.accumulators.look(stacks[0] if stacks else ())
        found: list[Found | None] = []
        for search in (self._paths, self._loops):
            self.python.memory.allow(READS_PER_TASK)
            try:
                found.append(search.look(stacks))
            except Unreadable:
                self._failed_looks[search] += 1
                if self._found and self._failed_looks[search] == 1:
                    return  # one torn read must not change the counter
                found.append(None)
            else:
                self._failed_looks[search] = 0
        before, merged = self._found, merge(*found)
        if (before and before.values.counter) != (merged and merged.values.counter):
            self._counts.clear()  # they may have been read after the old counter was gone
            self._found_at, self._count_at = now, now
        self._close_reading()
        self._found, self._unreported = merged, True

    def _count(self) -> None:
        if self._found and self._found.read_step:
            self.python.memory.allow(READS_PER_TASK)
            with contextlib.suppress(Unreadable):
                began = time.monotonic()
                step = self._found.read_step()
                ended = time.monotonic()
                if step is not None and ended - began < _SLOWEST_COUNT_S:
                    self._counts.append(StepCount((began + ended) / 2, step, self._found.was_aside()))

    def _close_reading(self) -> None:
        if self._found and (self._counts or self._unreported):
            found, counts = self._found.values, tuple(self._counts)
            self._jobs.append(JobReading(process=self._key, read_at=time.monotonic(), found=found, counts=counts))
        self._counts, self._unreported = [], False
