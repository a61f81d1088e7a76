"""Finds the step as a period, where samples are too few to time single steps.

py-spy samples at random times, so a steady loop shows even when it is faster than the sampling: nothing aliases.
"""

import cmath
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mltop.analysis.profile.steps.history import Interval
from mltop.analysis.profile.steps.loop import Loop, Position
from mltop.analysis.profile.steps.segments import Segment, count_steps, samples_per_segment, total_s

_MAX_POINTS, _FEW_POINTS = 400, 130
_MIN_STEPS = 5
_MAX_SAMPLES = 8  # with more in each half every step is seen, so irregular times mean an irregular loop
_MAX_HZ = 50
# The number of steps over which a loop is taken to stay in phase. Few samples show only a very steady loop.
_CYCLES, _STEADY_CYCLES = 4, 12
_MIN_SCORE = 4.7
_SUBHARMONICS = (2, 3, 4, 5)


class _Point(NamedTuple):
    since_s: float  # the time since the point before
    weight: float


class _Power(NamedTuple):
    """Spectral power and its standard deviation, relative to the power of noise."""

    value: float
    deviation: float


def find_period(
    intervals: Sequence[Interval], loop: Loop, half: Collection[Position], segments: Sequence[Segment]
) -> float | None:
    """Return the period with which the thread enters `half`, in seconds, or None if no peak stands out."""
    if count_steps(segments) < _MIN_STEPS or min(samples_per_segment(segments)) > _MAX_SAMPLES:
        return None
    seen_s = total_s(segments)
    seen_hz = count_steps(segments) / seen_s
    points = _points(intervals, loop, half, total_s(each for each in segments if each.inside) / seen_s)
    hz = _find_peak(points, seen_hz, _CYCLES)
    if hz is None and len(points) <= _FEW_POINTS:
        hz = _find_peak(points, seen_hz, _STEADY_CYCLES)
    if hz is None:
        return None
    # The strongest period may be that of an earlier speed.
    latest = points[-len(points) // 3 :]
    whole, lately = _power(points, hz, _CYCLES), _power(latest, hz, _CYCLES)
    if lately.value - 1 + lately.deviation < 0.4 * (whole.value - 1):
        hz = _find_peak(latest, seen_hz / 2, _CYCLES)
    return hz and 1 / hz


def _find_peak(points: Sequence[_Point], seen_hz: float, cycles: int) -> float | None:
    """Return the fundamental frequency. It cannot be far below `seen_hz`, the rate of the steps that were seen."""
    grid = 1 + 0.16 / cycles
    count = math.ceil(math.log(_MAX_HZ / (seen_hz / 2), grid))
    rates = [seen_hz / 2 * grid**index for index in range(count)]
    spectrum = [_power(points, hz, cycles) for hz in rates]
    peaks = [index for index in range(count) if _score(spectrum, index) >= _MIN_SCORE]
    if not peaks:
        return None
    # A short half has harmonics as strong as its fundamental, which is the lowest of them.
    strongest = max(spectrum[index].value for index in peaks) - 1
    index = next(index for index in peaks if spectrum[index].value - 1 >= 0.3 * strongest)
    while index + 1 < count and spectrum[index + 1].value > spectrum[index].value:
        index += 1
    nearby = (rates[index] * math.pow(grid, part / 4) for part in range(-3, 4))
    power, hz = max((_power(points, hz, cycles), hz) for hz in nearby)
    lower = (_power(points, hz / each, cycles) for each in _SUBHARMONICS if hz / each > 0.7 * seen_hz)
    harmonic = any(each.value - 1 > max(0.4 * (power.value - 1), 1.5 * each.deviation) for each in lower)
    return hz if 0.85 * seen_hz < hz < 0.9 * _MAX_HZ and not harmonic else None


def _points(intervals: Sequence[Interval], loop: Loop, half: Collection[Position], share: float) -> list[_Point]:
    """Return the signal: a point at each interval's start, which is a true sample. Its length is mostly chance."""
    rare = share < 0.5
    hits = [
        (interval.start, (position in half) == rare)
        for interval in intervals
        if (position := loop.positions.get(interval.ref))
    ]
    share = min(share, 1 - share)
    # Samples that repeat a stack leave no interval, so the intervals of a long half bunch at its ends and tell little.
    hits = [hit for hit in hits if hit[1] or share > 0.25][-_MAX_POINTS:]
    mean = min(share, sum(hit for _, hit in hits) / len(hits)) if share > 0.25 else 0
    return [_Point(time - before, hit - mean) for (time, hit), (before, _) in zip(hits, [hits[0], *hits], strict=False)]


def _power(points: Sequence[_Point], hz: float, cycles: int) -> _Power:
    """Return the power at `hz`, in a periodogram that forgets after some `cycles`."""
    exponent = hz * complex(-1 / cycles, 2 * math.pi)
    past, past_squares, pairs, variance, squares = 0j, 0.0, 0.0, 1e-9, 1e-9
    for since_s, weight in points:
        factor = cmath.exp(exponent * since_s)
        past *= factor
        past_squares *= abs(factor) ** 2
        square = weight * weight
        pairs += weight * past.real
        variance += square * past_squares
        past += weight
        past_squares += square
        squares += square
    return _Power(1 + 2 * pairs / squares, math.sqrt(2 * variance) / squares)


def _score(spectrum: Sequence[_Power], index: int) -> float:
    """Return how far a peak stands above both its sides. Work that only comes in bursts has a slope, and no peak."""
    sides = spectrum[max(index - 10, 0) : max(index - 4, 0)], spectrum[index + 5 : index + 11]
    floor = max([1.0, *(sum(each.value for each in side) / len(side) for side in sides if side)])
    power, deviation = spectrum[index]
    # Noise has a long tail here, as chi-squared does, and its cube root is about normal.
    return 3 * (math.pow(max(power, 0) / floor, 1 / 3) - 1) / max(deviation, 0.04) if sides[0] else 0
