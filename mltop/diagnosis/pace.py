"""How long a process's steps have taken over its whole run, in bounded memory.

Steps are timed by the counter, in blocks of a few seconds. Eight blocks make a stretch, whose figures leave out the
fastest and the slowest. Old stretches are merged, so the longer the run, the longer a pace must have held to count.
"""

from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from mltop.diagnosis.steps import StepHistory
from mltop.model.process import Process
from mltop.model.profile import PAUSES, Profile
from mltop.model.record import Record

SLOWER_FACTOR, RECOVERED_FACTOR = 1.3, 1.15
_BLOCK_S, _BLOCK_STEPS, _BLOCKS = 5, 3, 8
STRETCH_S = _BLOCK_S * _BLOCKS
_EARLY_S = 0.5  # a block ends with a tick, and need not wait a whole one for the last bit
_MOST_STRETCHES, _MOST_COUNTERS = 16, 4
_SAME_PACE_FACTOR = 1.1
_FORGOTTEN_S = 1800  # without a step: training has ended
_BETWEEN_STEPS = (*PAUSES, "idle")


class Slowdown(Record, frozen=True, kw_only=True):
    """The steps of one process now, and at their best."""

    before_s: float
    now_s: float
    worst_s: float
    lasted_s: float
    since_step: int | None = None  # None where the counter restarts with each epoch
    phases_s: dict[str, tuple[float, float]] = {}  # noqa: RUF012 (msgspec copies it); of a step, before and now


class _Stretch(NamedTuple):
    """Some steps in a row: one block, or many."""

    end: float
    end_step: int
    step_s: float
    fast_s: float  # nearly all of its blocks lie between these two
    slow_s: float
    shares: Mapping[str, float]  # of the time, by phase; empty without stacks
    weight: int = 1

    @property
    def stepping_share(self) -> float:
        return 1 - sum(self.shares.get(phase, 0) for phase in _BETWEEN_STEPS)

    def phase_s(self, phase: str) -> float:
        return self.step_s * self.shares.get(phase, 0) / max(self.stepping_share, 0.01)


def _merge(parts: Sequence[_Stretch]) -> _Stretch:
    weight, sampled = sum(each.weight for each in parts), sum(each.weight for each in parts if each.shares)
    shares: dict[str, float] = {}
    for each in parts:
        for phase, part in each.shares.items():
            shares[phase] = shares.get(phase, 0) + part * each.weight / sampled
    return parts[-1]._replace(
        step_s=sum(each.step_s * each.weight for each in parts) / weight,
        fast_s=sum(each.fast_s * each.weight for each in parts) / weight,
        slow_s=sum(each.slow_s * each.weight for each in parts) / weight,
        shares=shares,
        weight=weight,
    )


def _summarize(blocks: Sequence[_Stretch]) -> _Stretch:
    ordered, last = sorted(blocks, key=lambda each: each.step_s), blocks[-1]
    return _merge(ordered[2:-2])._replace(
        end=last.end, end_step=last.end_step, fast_s=ordered[1].step_s, slow_s=ordered[-2].step_s, weight=1
    )


class _Run:
    """The blocks of one counter, and whether the latest are slower than the best stretch."""

    def __init__(self) -> None:
        self.restarts = False
        self.recent: _Stretch | None = None  # None until there is an earlier stretch to compare it with
        self._blocks: deque[_Stretch] = deque(maxlen=2 * _BLOCKS)
        self._stretches: list[_Stretch] = []
        self._count = 0
        self._slowed: tuple[_Stretch, _Stretch] | None = None  # the best stretch, and the last that kept its pace
        self._worst_s = 0.0

    def add(self, block: _Stretch) -> None:
        self._blocks.append(block)
        self._count += 1
        if self._count < 2 * _BLOCKS:
            return
        blocks, stretches = list(self._blocks), self._stretches
        if self._count % _BLOCKS == 0:
            stretches.append(_summarize(blocks[:_BLOCKS]))
        if len(stretches) > _MOST_STRETCHES:
            at = min(range(_MOST_STRETCHES), key=lambda at: stretches[at].weight + stretches[at + 1].weight)
            stretches[at : at + 2] = [_merge(stretches[at : at + 2])]
        self.recent = recent = _summarize(blocks[_BLOCKS:])
        if self._slowed is None:
            self._slowed, self._worst_s = self._find_slowdown(recent), 0
        elif recent.step_s < RECOVERED_FACTOR * self._slowed[0].step_s:
            self._slowed = None
        self._worst_s = max(self._worst_s, recent.step_s)

    def slowdown(self, now: float) -> Slowdown | None:
        if not (self._slowed and (recent := self.recent)):
            return None
        best, last_good = self._slowed
        phases = [each for each in recent.shares if each not in _BETWEEN_STEPS] if best.shares else []
        return Slowdown(
            before_s=best.step_s,
            now_s=recent.step_s,
            worst_s=self._worst_s,
            lasted_s=now - last_good.end,
            since_step=None if self.restarts else last_good.end_step,
            phases_s={each: (round(best.phase_s(each), 6), round(recent.phase_s(each), 6)) for each in phases},
        )

    def _find_slowdown(self, recent: _Stretch) -> tuple[_Stretch, _Stretch] | None:
        least_weight = sum(each.weight for each in self._stretches) / (2 * _MOST_STRETCHES)
        best = min((each for each in self._stretches if each.weight >= least_weight), key=lambda each: each.slow_s)
        # Pauses that are shorter than a tick are timed with the steps. More of those is no slowdown.
        stepping = min(recent.stepping_share / max(best.stepping_share, 0.01), 1)
        # Among a night's many stretches of uneven steps, one is fast by chance and another slow.
        spread = median((each.slow_s - each.fast_s) / each.step_s for each in self._stretches)
        if recent.fast_s * stepping < (SLOWER_FACTOR + spread) * best.slow_s:
            return None
        good = (each for each in (*self._stretches, *self._blocks) if each.step_s <= _SAME_PACE_FACTOR * best.step_s)
        return best, max(good, key=lambda each: each.end)


class _OpenBlock:
    """The steps and samples of the block that is being timed."""

    def __init__(self, now: float, profile: Profile | None) -> None:
        self.seconds, self.steps = 0.0, 0
        self._start, self._first = now, profile and (profile.window_s, profile.phases)
        self._pcts: Counter[str] = Counter()

    def add_samples(self, profile: Profile) -> None:
        self._pcts.update(profile.phases)

    def close(self, now: float, step: int, profile: Profile | None) -> _Stretch:
        amounts: Mapping[str, float] = self._pcts
        # A window that has grown all the while, as in `why`, still holds what came before this block.
        if profile and self._first and profile.window_s - self._first[0] > (now - self._start) / 2:
            first_s, first = self._first
            amounts = {
                phase: max(pct * profile.window_s - first.get(phase, 0) * first_s, 0)
                for phase, pct in profile.phases.items()
            }
        whole, step_s = sum(amounts.values()), self.seconds / self.steps
        shares = {phase: amount / whole for phase, amount in amounts.items() if amount}
        return _Stretch(now, step, step_s, step_s, step_s, shares)


class _Tick(NamedTuple):
    counter: Hashable
    step: int
    epoch: float | None
    moved_at: float | None


class PaceHistory:
    def __init__(self) -> None:
        self._runs: dict[Hashable, _Run] = {}  # by counter, the one in use last
        self._last: _Tick | None = None
        self._unit: str | None = None
        self._block: _OpenBlock | None = None
        self._paused = False  # since the counter last moved
        self._compared: _Run | None = None

    @property
    def can_compare(self) -> bool:
        return self._compared is not None

    def slowdown(self, now: float) -> Slowdown | None:
        run = self._compared
        return run.slowdown(now) if run and run.recent and now - run.recent.end < _FORGOTTEN_S else None

    def note_gap(self) -> None:
        self._last = None

    def add(self, now: float, process: Process, moves: StepHistory, *, trains: bool) -> None:
        if not (progress := process.progress) or progress.step is None:
            self._last = None
            return
        profile, settings = process.profile if process.profile_state == "ok" else None, process.settings or {}
        self._unit = (profile and profile.step_unit) or self._unit
        # Steps compare only while they mean the same. Some jobs fill a buffer first, or raise their batch size.
        work = trains, settings.get("batch_size"), settings.get("gradient_accumulation")
        tick = _Tick((progress.source, self._unit, progress.total_steps, work), progress.step, progress.epoch, None)
        last, self._last = self._last, tick
        if last is None or last.counter != tick.counter or self._block is None:
            self._block, self._paused = _OpenBlock(now, profile), False
            return
        in_pause = bool(profile and profile.current_op and profile.current_op.phase in _BETWEEN_STEPS)
        if profile:
            self._block.add_samples(profile)
        if tick.step == last.step:
            self._last, self._paused = last, self._paused or in_pause
            return
        self._last = tick._replace(moved_at=moves.moved_at)
        if tick.step < last.step:
            self._restart(last, tick)
        elif last.moved_at is not None and moves.moved_at is not None and not self._paused:
            self._block.seconds += moves.moved_at - last.moved_at
            self._block.steps += tick.step - last.step
        self._paused = in_pause
        if self._block.seconds >= _BLOCK_S - _EARLY_S and self._block.steps >= _BLOCK_STEPS:
            run = self._run_of(tick.counter)
            run.add(self._block.close(now, tick.step, profile))
            self._block, self._compared = _OpenBlock(now, profile), run if run.recent else self._compared

    def _restart(self, last: _Tick, tick: _Tick) -> None:
        """Note that the counter fell. That is the next epoch, unless the epoch fell too: then it is another run."""
        if tick.epoch is not None and last.epoch is not None and tick.epoch < last.epoch:
            self._runs, self._compared = {}, None
        else:
            self._run_of(tick.counter).restarts = True

    def _run_of(self, counter: Hashable) -> _Run:
        run = self._runs[counter] = self._runs.pop(counter) if counter in self._runs else _Run()
        if len(self._runs) > _MOST_COUNTERS:
            del self._runs[next(iter(self._runs))]
        return run
