"""Times single steps, from one entry into a half of the loop to the next. It needs several samples in each half."""

import math
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from mltop.analysis.profile.steps.history import Interval
from mltop.analysis.profile.steps.loop import Loop, Position

# Samples per half. Below this, many steps pass unseen and the measured times are multiples of the step.
_MIN_SAMPLES = 2.6
_MIN_STEPS = 4
# Three in four steps must be this near to the median. Chance alone, as in a random order of lines, gives about 0.7.
_MAX_SPREAD = 0.42
_SPREAD_PER_STEP = 0.014
_TRUSTED_FACTOR = 1.4
_GLITCH_SAMPLES, _GLITCH_SHARE, _MAX_GLITCH_RATE = 5, 0.15, 0.025


class Segment(NamedTuple):
    """An unbroken time in one half of the loop."""

    start: float
    end: float
    inside: bool
    samples: float
    after_gap: bool


def find_segments(intervals: Iterable[Interval], loop: Loop) -> list[Segment]:
    """Return the segments of the half that is entered most often. Sampling can miss an entry, but not invent one."""
    runs: list[tuple[float, float, Position, float, bool]] = []
    broken = True
    for start, end, ref, rate_hz, after_gap in intervals:
        broken = broken or after_gap or ref in loop.paused
        position = loop.positions.get(ref)
        if not broken and (position is None or position == runs[-1][2]):
            began, _, same, samples, gap = runs[-1]
            runs[-1] = began, end, same, samples + (end - start) * rate_hz, gap
        elif position is not None:
            runs.append((start, end, position, (end - start) * rate_hz, broken))
            broken = False

    def segments_of(half: Collection[Position]) -> list[Segment]:
        parts = ((start, end, position in half, count, gap) for start, end, position, count, gap in runs)
        return _without_glitches(_join(parts))

    return max(map(segments_of, loop.halves), key=len, default=[])


def median_step_s(segments: Sequence[Segment], trusted: bool) -> float | None:
    """Return the median step time, or None if the steps vary too much for their number. `trusted` allows more."""
    durations = sorted(
        third.start - first.start
        for first, second, third in zip(segments, segments[1:], segments[2:], strict=False)
        if not (first.after_gap or second.after_gap or third.after_gap)
    )
    if len(durations) < _MIN_STEPS:
        return None
    samples = [fmean(each.samples for each in segments if each.inside == inside) for inside in (False, True)]
    # A mean over few segments can be high by chance.
    if min(samples) < _MIN_SAMPLES + 3 / math.sqrt(len(durations)):
        return None
    missed = sum(math.exp(-count) for count in samples)
    median = _quantile(durations, (1 - missed) / 2)
    spread = _quantile(sorted(abs(duration / median - 1) for duration in durations), 0.75 if len(durations) > 8 else 1)
    # A few steps can agree by chance, so they must agree closely.
    limit = min(_MAX_SPREAD * math.sqrt(len(durations) / 80), _SPREAD_PER_STEP * len(durations))
    return median if spread <= min(limit * (_TRUSTED_FACTOR if trusted else 1), _MAX_SPREAD) else None


def _quantile(ordered: Sequence[float], share: float) -> float:
    index = share * (len(ordered) - 1)
    low = ordered[math.floor(index)]
    return low + (ordered[math.ceil(index)] - low) * (index % 1)


def _join(parts: Iterable[tuple[float, float, bool, float, bool]]) -> list[Segment]:
    segments: list[Segment] = []
    for start, end, inside, samples, after_gap in parts:
        if segments and (last := segments[-1]).inside == inside and not after_gap:
            segments[-1] = Segment(last.start, end, inside, last.samples + samples, last.after_gap)
        else:
            segments.append(Segment(start, end, inside, samples, after_gap))
    return segments


def _without_glitches(segments: list[Segment]) -> list[Segment]:
    """Merge single samples in the wrong half into their neighbours. Torn stacks and `with` exits cause them."""
    limits = []
    for inside in (False, True):
        counts = [segment.samples for segment in segments if segment.inside == inside]
        typical = sum(count * count for count in counts) / (sum(counts) or 1)
        limits.append(min(_GLITCH_SAMPLES, _GLITCH_SHARE * typical))
    glitches = [segment.samples < limits[segment.inside] and not segment.after_gap for segment in segments]
    if not 0 < sum(glitches) <= 1 + _MAX_GLITCH_RATE * sum(segment.samples for segment in segments):
        return segments
    parts: list[Segment] = []
    for segment, glitch in zip(segments, glitches, strict=True):
        parts.append(segment._replace(inside=parts[-1].inside) if glitch and parts else segment)
    return _join(parts)
