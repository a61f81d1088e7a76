"""Keeps one process's stacks and counters, and decides which estimate, if any, they support."""

import bisect
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from mltop.analysis.profile.breakdown import Attribute
from mltop.analysis.profile.rule_files import CounterEntry
from mltop.analysis.profile.samples import Thread
from mltop.analysis.profile.steps import laps, source
from mltop.analysis.profile.steps.counters import CounterNames
from mltop.analysis.profile.steps.counts import Count, agrees, find_pace, outruns
from mltop.analysis.profile.steps.laps import Stay
from mltop.analysis.profile.steps.loop import MODEL_FRAMES, Loop, Turn, find_loop, model_depth
from mltop.analysis.profile.steps.rhythm import find_period
from mltop.analysis.profile.steps.trail import LONGEST_S, Trail, Visit
from mltop.analysis.profile.steps.units import after_backward, find_unit
from mltop.model.readings import CounterDump, Frame, SourceLines, Span

_REFRESH_S, _RHYTHM_REFRESH_S = 1.5, 5
_REFRESH_A_VISIT_S = 0.0005  # an estimate costs time for each visit, so this bounds its share of the CPU
_MOST_DUMPS = 100
_DISAGREEMENT = 1.4
_MOST_PASSES_A_STEP = 2.2
_OVERDUE_STEPS, _OVERDUE_S = 4, 1.5
_PAUSE_WEIGHT = 0.25  # an evaluation or a checkpoint may take a while without being a hang
# Beyond this age, or that of three turns, the process is no longer being sampled.
_STALE_S = 15
# In code that no rule knows, a short look may see only layers, and a long lap may be an epoch.
_UNKNOWN_CODE_WATCH_S, _UNKNOWN_CODE_STEP_S = 2.5, 10


class Estimate(NamedTuple):
    step_s: float
    unit: str
    source: str


class StepTracker:
    def __init__(self, names: CounterNames) -> None:
        self._names = names
        self._trails: dict[Thread, Trail] = {}
        self._dumps: deque[CounterDump] = deque(maxlen=_MOST_DUMPS)
        self._end = self._estimated_at = self._period_at = -math.inf
        self._turn_s = 0.0
        self._window_s = 0.0
        self._estimate: Estimate | None = None
        self._period_s: float | None = None
        self._has_counters = self._certain = False

    @property
    def wants_counters(self) -> bool:
        return self._has_counters and not self._certain

    def add(self, spans: Mapping[Thread, Sequence[Span]], rate_hz: float) -> None:
        end = max((each[-1].end for each in spans.values() if each), default=self._end)
        self._turn_s = max(end - self._end, 0.9 * self._turn_s) if self._trails else 0
        self._end = end
        for thread, new in spans.items():
            self._trails.setdefault(thread, Trail()).add(new, rate_hz)
        for trail in self._trails.values():
            trail.expire(end)
        self._trails = {thread: trail for thread, trail in self._trails.items() if trail.visits}
        self._has_counters = self._has_counters or any(
            self._names.in_frame(frame.file, frame.name)
            for new in spans.values()
            for span in new
            for frame in span.stack
        )

    def add_dump(self, dump: CounterDump) -> None:
        self._dumps.append(dump)

    def estimate(
        self, thread: Thread, attribute: Attribute, lines: SourceLines, window_s: float, now: float
    ) -> Estimate | None:
        newest = max(self._end, self._dumps[-1].read_at if self._dumps else -math.inf)
        trail = self._trails.get(thread) or Trail()
        refresh_s = _REFRESH_S + len(trail.visits) * _REFRESH_A_VISIT_S
        if newest - self._estimated_at >= refresh_s or window_s != self._window_s:
            self._estimated_at, self._window_s = newest, window_s
            self._estimate = self._decide(list(trail.visits), attribute, lines)
        return None if self._is_stale(now - newest) else self._estimate

    def _is_stale(self, age_s: float) -> bool:
        return age_s > max(_STALE_S, 3 * self._turn_s)

    def _decide(self, visits: list[Visit], attribute: Attribute, lines: SourceLines) -> Estimate | None:
        self._certain = False
        loop = find_loop(visits, attribute, lines)
        if loop is None:
            return None
        phases = {place: attribute(place.stack) for place in {visit.place for visit in visits}}
        recent = [visit for visit in visits if visit.end > visits[-1].end - self._window_s]
        if 2 * _seconds([visit for visit in recent if phases[visit.place].phase == "idle"]) > _seconds(recent):
            return None
        evaluates = {"compute", "evaluation"} <= {found.phase for found in phases.values()}
        if evaluates and not loop.training and (rounds := self._follow_rounds(visits, attribute, lines)):
            return rounds
        half, stays = laps.find_stays(visits, loop)
        if _is_overdue(visits, loop, stays):
            self._period_s = None
            if loop.training:
                return None
            step_s = None
        else:
            step_s = self._follow_sequence(visits, loop, half, stays)
        # Loader workers deliver in bursts, whose short steps can pass for tears. A GAN does have two passes a step.
        if step_s and len(after_backward(recent, phases)) > _MOST_PASSES_A_STEP * (_seconds(recent) / step_s + 1):
            step_s = None
        if step_s and loop.training:
            unit = find_unit(visits, phases, step_s)
            self._certain = unit != "unknown"
            if self._certain:
                return Estimate(step_s, unit, "sequence")
        counted = self._follow_counters(visits, loop, stays)
        if counted and step_s:
            return _reconcile(step_s, counted, loop)
        if counted and loop.training and counted.unit != "optimizer":
            seen = find_unit(visits, phases, counted.step_s)
            return counted if seen == "unknown" else counted._replace(unit=seen)
        if step_s and not loop.training and self._is_multiple(loop, step_s):
            return None
        return Estimate(step_s, "unknown", "sequence") if step_s else counted

    def _is_multiple(self, loop: Loop, step_s: float) -> bool:
        """Few samples can show the rhythm of the epochs. A framework's counter tells, even when it gives no pace."""
        since = self._end - self._window_s
        recent = (
            [each for each in counts if each.time >= since]
            for entry, counts in self._counters(loop)
            if not entry.own_code
        )
        return any(outruns(counts, step_s) for counts in recent)

    def _follow_sequence(
        self, visits: list[Visit], loop: Loop, half: frozenset[Turn], stays: list[Stay]
    ) -> float | None:
        if not loop.known and _seconds(visits) < _UNKNOWN_CODE_WATCH_S:
            return None
        if step_s := self._time_laps(loop, stays):
            self._period_at = -math.inf
        else:
            if self._end - self._period_at >= min(_RHYTHM_REFRESH_S, _seconds(visits) / 3):
                self._period_at, self._period_s = self._end, find_period(visits, loop, half, stays)
            step_s = self._period_s
        return step_s if step_s and (loop.known or step_s < _UNKNOWN_CODE_STEP_S) else None

    def _follow_rounds(self, visits: list[Visit], attribute: Attribute, lines: SourceLines) -> Estimate | None:
        """Boosting evaluates in every round. Only a framework's counter tells that from once an epoch."""
        loop = find_loop(visits, attribute, lines, pauses=("compile", "checkpoint"))
        if loop is None or _is_overdue(visits, loop, stays := laps.find_stays(visits, loop)[1]):
            return None
        step_s = self._time_laps(loop, stays)
        for entry, counts in self._counters(loop):
            if step_s and not entry.own_code and agrees(counts, step_s):
                return Estimate(step_s, entry.unit, "sequence")
        counted = self._follow_counters(visits, loop, stays)
        return counted if counted and laps.count_steps(stays) > 0.3 * _seconds(stays) / counted.step_s else None

    def _time_laps(self, loop: Loop, stays: list[Stay]) -> float | None:
        horizons = self._horizons(stays[0].start) if stays else ()
        found = (
            laps.time_laps([stay for stay in stays if stay.start >= since], trusted=loop.training) for since in horizons
        )
        return next(filter(None, found), None)

    def _horizons(self, start: float) -> Iterator[float]:
        """Ever further back, since the shortest time that suffices follows a change of pace soonest."""
        length_s = max(self._window_s, 1) + 1
        while self._end - length_s > start:
            yield self._end - length_s
            length_s *= 2
        yield start

    def _follow_counters(self, visits: list[Visit], loop: Loop, stays: list[Stay]) -> Estimate | None:
        pauses = [visit for visit in visits if visit.place in loop.paused]
        starts, totals = [each.start for each in pauses], [0.0, *accumulate(each.end - each.start for each in pauses)]

        def paused_s(start: float, end: float) -> float:
            first, last = bisect.bisect(starts, start), bisect.bisect(starts, end)
            begun = max(min(pauses[first - 1].end, end) - start, 0) if first else 0
            return totals[last] - totals[first] + begun

        seen_s = _seconds(stays)
        for entry, counts in self._counters(loop):
            for since in self._horizons(counts[0].time):
                pace = find_pace([each for each in counts if each.time >= since], paused_s, guessed=entry.own_code)
                if pace is None:
                    continue
                read_at = self._dumps[-1].read_at
                waited_s = read_at - pace.advanced_at - (1 - _PAUSE_WEIGHT) * paused_s(pace.advanced_at, read_at)
                if waited_s > _OVERDUE_STEPS * pace.step_s + _OVERDUE_S:
                    break
                # The stacks went round more often than it counted, so it counts epochs.
                if entry.own_code and loop.training and laps.count_steps(stays) > 20 * (seen_s / pace.step_s + 1):
                    break
                # The stacks show every step, and show that they are irregular.
                all_seen = laps.is_resolved(stays) and laps.count_steps(stays) > max(20, 0.7 * seen_s / pace.step_s)
                if all_seen and not loop.training and self._time_laps(loop, stays) is None:
                    break
                return Estimate(pace.step_s, entry.unit, "counter")
        return None

    def _counters(self, loop: Loop) -> list[tuple[CounterEntry, list[Count]]]:
        """The most trusted first. One that is known only by name must be in the loop's frame or outside it."""
        if not self._dumps or self._is_stale(self._end - self._dumps[-1].read_at):
            return []
        depths = {frame[:2]: depth for depth, frame in enumerate(loop.path)}
        series: dict[tuple[int, int, str, str], tuple[CounterEntry, list[Count]]] = {}
        for dump in self._dumps:
            for local in dump.locals if self._end - dump.read_at < LONGEST_S else ():
                rank, entry = self._names.in_frame(local.file, local.function)[local.name]
                depth = depths.get((local.function, local.file))
                if depth is not None or not entry.own_code:
                    key = rank, -(depth or 0), local.function, local.file
                    series.setdefault(key, (entry, []))[1].append(Count(dump.read_at, local.value))
        return [series[key] for key in sorted(series)]


def wanted_lines(spans: Sequence[Span], own: set[Frame], attribute: Attribute) -> Iterator[Frame]:
    """The source around these frames can matter: the user's `own`, and those of a model that only runs forward."""
    for frame in own:
        yield from source.lines_above(frame, source.CONDITION_LINES)
    longest = sorted(spans, key=lambda span: span.start - span.end)[:5]
    if all(attribute(span.stack).phase == "forward" for span in longest):
        for span in longest:
            start = model_depth(span.stack, "forward", attribute) or len(span.stack)
            for frame in span.stack[start : start + MODEL_FRAMES]:
                yield from source.lines_above(frame, source.FUNCTION_LINES)


def _reconcile(sequence_s: float, counted: Estimate, loop: Loop) -> Estimate | None:
    if sequence_s > _DISAGREEMENT * counted.step_s:
        # The stacks saw only something that comes every so many steps, unless they saw forward and backward.
        return Estimate(sequence_s, "unknown", "sequence") if loop.training else counted
    if counted.step_s < _DISAGREEMENT * sequence_s:
        return Estimate(sequence_s, counted.unit, "sequence")
    if not loop.known:
        return None  # either it counts epochs, or the stacks showed layers
    return Estimate(
        sequence_s, "microbatch" if loop.training and counted.unit == "optimizer" else "unknown", "sequence"
    )


def _seconds(stretches: Sequence[Visit] | Sequence[Stay]) -> float:
    return sum(each.end - each.start for each in stretches)


def _is_overdue(visits: Sequence[Visit], loop: Loop, stays: Sequence[Stay]) -> bool:
    """Counts only time that was watched: between turns, steps pass unseen."""
    changes = [stay.start for stay in stays if not stay.after_gap]
    if len(changes) < 2:
        return False
    waited_s = sum(
        (visit.end - max(visit.start, changes[-2])) * (_PAUSE_WEIGHT if visit.place in loop.paused else 1)
        for visit in visits
        if visit.end > changes[-2]
    )
    recent = [stay for stay in stays if stay.start < changes[-2]][-40:]
    usual_s = _seconds(recent) / max(laps.count_steps(recent), 1)
    # Where steps are seen only by chance, long waits come by chance too.
    return waited_s > _OVERDUE_S + usual_s * _OVERDUE_STEPS * (1 if laps.is_resolved(stays) else 1.5)
