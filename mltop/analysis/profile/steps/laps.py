"""Times single steps, from one entry into a half of the loop to the next. It needs several samples in each half."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from mltop.analysis.profile.steps.loop import Loop, Turn
from mltop.analysis.profile.steps.trail import Visit

# With fewer samples in a half, many steps pass unseen and the laps are multiples of the step.
_LEAST_SAMPLES = 2.6
_LEAST_LAPS = 4
# Three in four laps are this near to the median. Chance alone, as in a random order of lines, gives about 0.7.
_MOST_SPREAD = 0.42
_SPREAD_A_LAP = 0.014
_TRUST = 1.4
_BLIP_INTERVALS, _BLIP_SHARE, _MOST_BLIPS = 5, 0.15, 0.025


class Stay(NamedTuple):
    """An unbroken time in one half of the loop."""

    start: float
    end: float
    inside: bool
    samples: float
    after_gap: bool


def find_stays(visits: Iterable[Visit], loop: Loop) -> tuple[frozenset[Turn], list[Stay]]:
    """For the half that is entered most often: sampling can miss an entry, but cannot make one up."""
    runs: list[tuple[float, float, Turn, float, bool]] = []
    broken = True
    for start, end, place, rate_hz, after_gap in visits:
        broken = broken or after_gap or place in loop.paused
        turn = loop.turns.get(place)
        if not broken and (turn is None or turn == runs[-1][2]):
            began, _, same, samples, gap = runs[-1]
            runs[-1] = began, end, same, samples + (end - start) * rate_hz, gap
        elif turn is not None:
            runs.append((start, end, turn, (end - start) * rate_hz, broken))
            broken = False

    def stays_of(half: Collection[Turn]) -> list[Stay]:
        return _without_blips(_join((start, end, turn in half, count, gap) for start, end, turn, count, gap in runs))

    choices = ((half, stays_of(half)) for half in loop.halves)
    return max(choices, key=lambda choice: len(choice[1]), default=(frozenset(), []))


def count_steps(stays: Sequence[Stay]) -> float:
    """Those that were seen, so a lower bound."""
    return sum(not stay.after_gap for stay in stays) / 2


def samples_a_stay(stays: Sequence[Stay]) -> list[float]:
    """The mean for each half. It is 1 where a half is only ever hit by chance."""
    halves = ([stay.samples for stay in stays if stay.inside == inside] for inside in (False, True))
    return [sum(half) / max(len(half), 1) for half in halves]


def is_resolved(stays: Sequence[Stay]) -> bool:
    return min(samples_a_stay(stays)) >= _LEAST_SAMPLES


def time_laps(stays: Sequence[Stay], *, trusted: bool = False) -> float | None:
    """The median step, if the laps are regular enough for their number. Forward and backward are `trusted`."""
    laps = sorted(
        third.start - first.start
        for first, second, third in zip(stays, stays[1:], stays[2:], strict=False)
        if not (first.after_gap or second.after_gap or third.after_gap)
    )
    if len(laps) < _LEAST_LAPS:
        return None
    samples = samples_a_stay(stays)
    # A mean over few stays can be high by chance.
    if min(samples) < _LEAST_SAMPLES + 3 / math.sqrt(len(laps)):
        return None
    missed = sum(math.exp(-count) for count in samples)
    median = _quantile(laps, (1 - missed) / 2)
    spread = _quantile(sorted(abs(lap / median - 1) for lap in laps), 0.75 if len(laps) > 8 else 1)
    # A few laps can agree by chance, so they must agree closely.
    limit = min(_MOST_SPREAD * math.sqrt(len(laps) / 80), _SPREAD_A_LAP * len(laps)) * (_TRUST if trusted else 1)
    return median if spread <= min(limit, _MOST_SPREAD) else None


def _quantile(ordered: Sequence[float], share: float) -> float:
    position = share * (len(ordered) - 1)
    low = ordered[math.floor(position)]
    return low + (ordered[math.ceil(position)] - low) * (position % 1)


def _join(parts: Iterable[tuple[float, float, bool, float, bool]]) -> list[Stay]:
    stays: list[Stay] = []
    for start, end, inside, samples, after_gap in parts:
        if stays and (last := stays[-1]).inside == inside and not after_gap:
            stays[-1] = Stay(last.start, end, inside, last.samples + samples, last.after_gap)
        else:
            stays.append(Stay(start, end, inside, samples, after_gap))
    return stays


def _without_blips(stays: list[Stay]) -> list[Stay]:
    """A torn stack, or the exit from a `with` block, is a single sample in the wrong half."""
    limits = []
    for inside in (False, True):
        counts = [stay.samples for stay in stays if stay.inside == inside]
        typical = sum(count * count for count in counts) / (sum(counts) or 1)
        limits.append(min(_BLIP_INTERVALS, _BLIP_SHARE * typical))
    blips = [stay.samples < limits[stay.inside] and not stay.after_gap for stay in stays]
    if not 0 < sum(blips) <= 1 + _MOST_BLIPS * sum(stay.samples for stay in stays):
        return stays
    parts: list[Stay] = []
    for stay, blip in zip(stays, blips, strict=True):
        parts.append(stay._replace(inside=parts[-1].inside) if blip and parts else stay)
    return _join(parts)
