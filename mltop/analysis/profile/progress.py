"""Turns the looks at one process's variables into its progress and settings."""

import math
from dataclasses import dataclass

from mltop.analysis.profile.step_clock import Pauses, StepClock
from mltop.model.arithmetic import to_digits
from mltop.model.progress import SETTINGS, Progress, Setting
from mltop.model.readings import JobReading

# How long a value stays while looks miss it. A setting hardly changes, and its loader may be out of sight for long.
_KEPT_S, _SETTING_KEPT_S, _KEPT_LOOKS = 15, 300, 3
_MISSED_S = 2.5  # after this time without its counter, a job is timed by another
_MAX_COUNTERS = 4
_ENDLESS_STEPS = 10**15  # a total such as sys.maxsize stands for none


@dataclass
class _Counter:
    clock: StepClock
    source: str = ""
    unit: str = "unknown"


class ProgressTracker:
    def __init__(self) -> None:
        self.pauses = Pauses()
        self._counters: dict[str, _Counter] = {}  # the most recently read last
        self._current: str | None = None
        self._values: dict[str, tuple[Setting, float]] = {}  # each with the time when it was last found
        self._source = ""  # of the values
        self._in_loop = False  # at the last look that found anything
        self._timed_steps, self._timed_s = 0, 0.0
        self._looked_at, self._look_gap_s = math.inf, 0.0

    def add(self, reading: JobReading, resumed_at: float) -> None:
        """Add a look. `resumed_at` is when mltop itself last woke from a pause."""
        found, name = reading.found, reading.found.counter
        gap_s = reading.read_at - max(self._looked_at, resumed_at)
        self._looked_at, self._look_gap_s = reading.read_at, max(min(gap_s, 2 * self._look_gap_s + _KEPT_S / 3), 0)
        if name is not None and reading.counts:
            self._count(name, reading, resumed_at)
        values, self._in_loop = found.values, found.in_loop
        if self._current and name != self._current:  # these go with a counter
            values = {key: value for key, value in values.items() if key not in ("total_steps", "epoch")}
        self._values |= {key: (value, reading.read_at) for key, value in values.items()}
        if values.keys() - SETTINGS.keys():
            self._source = found.source

    def note_stopped(self) -> None:
        for counter in self._counters.values():
            counter.clock.note_stopped()

    def unit(self, now: float) -> str | None:
        """Return what the job's counter counts, or None if it has no counter."""
        counter = self._counter(now)
        return counter.unit if counter else None

    def detail(self, now: float) -> str | None:
        """Return why there is no step, in a job whose loop of epochs has been found."""
        if self._counter(now) or "epoch" not in self._values or not self._is_fresh(self._values["epoch"][1], now):
            return None
        return "Its epochs are found, but no step. If it is evaluating, the step may show once it trains again."

    def step_s(self, window_s: float, now: float) -> float | None:
        counter = self._counter(now)
        # Looks end when the loop does, and its last step time must not outlast it for long.
        known_at = max(self._looked_at, now - self._look_gap_s - _MISSED_S)
        return counter.clock.step_s(window_s, known_at) if counter else None

    def settings(self, now: float) -> dict[str, Setting]:
        known = ((name, *self._values[name]) for name in SETTINGS if name in self._values)
        return {name: value for name, value, at in known if now - at < _SETTING_KEPT_S and _is_finite(value)}

    def progress(self, step_s: float | None, now: float) -> Progress | None:
        counter = self._counter(now)
        numbers = {
            name: value
            for name, (value, at) in self._values.items()
            if not isinstance(value, str) and self._is_fresh(at, now)
        }
        if not (counter or "loss" in numbers or "epoch" in numbers):
            return None
        for each in counter.clock.take_timed(step_s) if counter else ():
            self._timed_steps, self._timed_s = self._timed_steps + each.steps, self._timed_s + each.seconds
        finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
        step = counter.clock.last.step if counter else None
        total = int(finite.get("total_steps", 0))
        long_run_s = counter and counter.clock.long_run_step_s()
        pace_s = long_run_s and max(long_run_s, step_s or 0)  # after a slowdown, the long run is too hopeful
        has_end = step is not None and max(step, 1) <= total < _ENDLESS_STEPS
        is_looping = self.pauses.waited_s(self._looked_at, now) < max(_MISSED_S, 2 * self._look_gap_s)
        return Progress(
            step=step,
            total_steps=total if has_end else None,
            epoch=to_digits(finite.get("epoch"), 6),
            eta_s=round((total - (step or 0)) * pace_s, 1) if has_end and pace_s else None,
            samples_per_s=to_digits(samples / step_s) if step_s and (samples := self._samples_per_step(now)) else None,
            unchanged_s=round(counter.clock.unchanged_s, 2) if counter else None,
            in_loop=self._in_loop if is_looping else None,
            timed_steps=self._timed_steps if counter else None,
            timed_s=round(self._timed_s, 3) if counter else None,
            loss=to_digits(finite.get("loss"), 6),
            loss_finite="loss" in finite if "loss" in numbers else None,
            gradient_norm=to_digits(finite.get("gradient_norm"), 6),
            gradient_norm_finite="gradient_norm" in finite if "gradient_norm" in numbers else None,
            learning_rate=to_digits(finite.get("learning_rate"), 6),
            source=counter.source if counter else self._source,
        )

    def _count(self, name: str, reading: JobReading, resumed_at: float) -> None:
        counter = self._counters.pop(name, None) or _Counter(StepClock(self.pauses, reading.counts[0]))
        counter.source, counter.unit = reading.found.source, reading.found.unit
        for count in reading.counts:
            if counter.clock.last.read_at < resumed_at:
                counter.clock.restart(count)
            counter.clock.add(count)
        # Another counter may stand in for a look or two, or count the batches of an evaluation.
        current = self._counters.get(self._current or "")
        if name != self._current and (
            not current or self.pauses.waited_s(current.clock.last.read_at, reading.read_at) > _MISSED_S
        ):
            self._current = name
            self._values.pop("total_steps", None)
        self._counters = dict([*self._counters.items(), (name, counter)][-_MAX_COUNTERS:])

    def _counter(self, now: float) -> _Counter | None:
        counter = self._counters.get(self._current or "")
        return counter if counter and self._is_fresh(counter.clock.last.read_at, now) else None

    def _is_fresh(self, found_at: float, now: float) -> bool:
        return self.pauses.waited_s(found_at, now) < max(_KEPT_S, _KEPT_LOOKS * self._look_gap_s)

    def _samples_per_step(self, now: float) -> float | None:
        settings = self.settings(now)
        passes = {"microbatch": 1, "optimizer": settings.get("gradient_accumulation")}.get(self.unit(now) or "")
        batch = settings.get("batch_size")
        return batch * passes if isinstance(batch, int) and isinstance(passes, int) and min(batch, passes) > 0 else None


def _is_finite(value: Setting) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
