"""Keeps every process's samples, and puts their profiles into snapshots."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from mltop.analysis.profile.attribution import Attribution, Attributor
from mltop.analysis.profile.autograd import join_autograd_threads
from mltop.analysis.profile.breakdown import Attribute, build_profile, describe_op, find_working_thread
from mltop.analysis.profile.frameworks import driving, framework_shares, in_use, most_specific
from mltop.analysis.profile.recurrence import Recurrences
from mltop.analysis.profile.ruleset import RuleSet
from mltop.analysis.profile.samples import Thread, TrailingSamples, root_of
from mltop.analysis.profile.stack_age import Stays
from mltop.analysis.profile.steps import tracker
from mltop.analysis.profile.steps.counters import CounterNames
from mltop.analysis.profile.training_loop import is_in_training, wanted_loops
from mltop.model.arithmetic import to_digits
from mltop.model.process import Process, ProcessKey
from mltop.model.profile import LIVE_WINDOW_S, Profile
from mltop.model.readings import SHOWN, Frame, Gap, SourceLines, Span, StackReading
from mltop.model.snapshot import Snapshot

_WAITING_PCT = 15
_STANDING_S, _HOLE_S = 2, 1
_STARVING_PCT, _SAMPLES_A_STEP = 30, 6


@dataclass
class _Sampled:
    samples: TrailingSamples
    steps: tracker.StepTracker
    recurrences: Recurrences = field(default_factory=Recurrences)
    stays: Stays = field(default_factory=Stays)
    thread: Thread | None = None
    wanted_lines: frozenset[Frame] = frozenset()
    new_spans: defaultdict[Thread, list[Span]] = field(default_factory=lambda: defaultdict(list))
    frameworks: set[str] = field(default_factory=set)
    shares: Mapping[str, float] = field(default_factory=dict)
    driving: tuple[str, ...] = ()  # whose guesses from source lines apply; until known, those of all that are loaded
    phases: dict[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)  # of the working thread, by its root
    profile: Profile | None = None
    built_with: SourceLines | None = None  # None when the profile is out of date


class Profiles:
    def __init__(self, ruleset: RuleSet, window_s: float = LIVE_WINDOW_S, *, timeline: bool = False) -> None:
        self._attributor = Attributor(ruleset)
        self.counter_names = CounterNames(ruleset)
        self._window_s = window_s
        self._timeline = timeline
        self._sampled: dict[ProcessKey, _Sampled] = {}
        self._targets: dict[ProcessKey, Gap | None] = {}
        self._resumed_at, self._unseen_s = -math.inf, 0.0  # the end and the length of the last gap

    def set_window(self, window_s: float) -> None:
        if window_s != self._window_s:
            self._window_s = window_s
            for sampled in self._sampled.values():
                sampled.samples.set_window(window_s)
                sampled.built_with = None

    def resume(self, now: float, unseen_s: float) -> None:
        """Note that nobody has looked for a while. Samples before that gap are not joined with those after it."""
        self._resumed_at, self._unseen_s = now, unseen_s

    def add(self, reading: StackReading) -> None:
        # The same stack before and after a time in which it was not followed does not mean that it stood there.
        for key in (reading.targets.keys() - self._targets.keys()) & self._sampled.keys():
            self._sampled[key].stays = Stays(since=self._sampled[key].samples.end)
        self._targets = reading.targets
        for window in sorted(reading.windows, key=lambda window: window.start):
            if window.process not in self._sampled:
                samples = TrailingSamples(self._window_s, self._attributor.trim)
                self._sampled[window.process] = _Sampled(samples, tracker.StepTracker(self.counter_names))
            sampled = self._sampled[window.process]
            if sampled.samples.end < self._resumed_at:
                if window.start < self._resumed_at and window.end - window.start >= self._unseen_s:
                    continue  # its sampler was frozen too, and credits one stack with the whole gap
                if window.start > sampled.samples.end + _HOLE_S:
                    sampled.samples = TrailingSamples(self._window_s, self._attributor.trim)
                    sampled.stays, sampled.profile = Stays(since=window.start), None
            new = sampled.samples.add(join_autograd_threads(window, self._is_work))
            stacks = {span.stack for spans in new.values() for span in spans}
            fresh = {frame for stack in stacks for frame in self._attributor.wanted_lines(stack)}
            if new:
                sampled.steps.add(new, window.samples / (window.end - window.start))
                fresh |= self._lines_for_steps(max(new.values(), key=len), fresh)
                fresh |= {frame for spans in new.values() for frame in wanted_loops(spans, self._attributor)}
            # Lines stay wanted until they have been read, and the reader remembers them from then on.
            sampled.wanted_lines, sampled.built_with = sampled.wanted_lines | fresh, None
            for thread, spans in new.items():
                sampled.new_spans[thread] += spans
        for dump in reading.dumps:
            if dump.process in self._sampled:
                self._sampled[dump.process].steps.add_dump(dump)

    def wants_counters(self, process: ProcessKey) -> bool:
        sampled = self._sampled.get(process)
        return sampled is not None and sampled.steps.wants_counters and not self._targets.get(process)

    def waits_for_data(self, process: ProcessKey) -> bool:
        sampled = self._sampled.get(process)
        return bool(sampled and sampled.profile and sampled.profile.phases["data"] >= _WAITING_PCT)

    def wanted_lines(self) -> dict[ProcessKey, frozenset[Frame]]:
        return {key: sampled.wanted_lines for key, sampled in self._sampled.items()}

    def stack_times(self) -> dict[ProcessKey, dict[tuple[Frame, ...], float]]:
        """Return the time in each recent stack, of the processes whose source files are about to be read."""
        return {
            key: {stack: time for times in sampled.samples.times.values() for stack, time in times.items()}
            for key, sampled in self._sampled.items()
            if sampled.wanted_lines or (sampled.profile and sampled.profile.unread_files)
        }

    def attach(self, snapshot: Snapshot, lines: Mapping[ProcessKey, SourceLines], now: float) -> Snapshot:
        listed = {each.key for process in snapshot.processes for each in (process, *process.workers)}
        listed -= {each.key for each in snapshot.processes if each.role == "launcher"}  # its samples would go stale
        self._sampled = {key: sampled for key, sampled in self._sampled.items() if key in listed}
        return replace(snapshot, processes=tuple(self._attach(each, lines, now) for each in snapshot.processes))

    def _is_work(self, stack: tuple[Frame, ...]) -> bool:
        own = any(not self._attributor.origins.is_library(frame.file) for frame in stack)
        return own or self._attributor.attribute(stack, {}, ()).phase not in ("idle", "other")

    def _lines_for_steps(self, spans: list[Span], frames: set[Frame]) -> set[Frame]:
        own = {frame for frame in frames if frame.name != SHOWN and not self._attributor.origins.is_library(frame.file)}
        return set(tracker.wanted_lines(spans, own, functools.partial(self._attributor.attribute, lines={}, loaded=())))

    def _attach(self, process: Process, lines: Mapping[ProcessKey, SourceLines], now: float) -> Process:
        sampled, gap = self._sampled.get(process.key), self._targets.get(process.key)
        profile, framework = None, process.framework
        if sampled:
            profile = self._profile(sampled, process, lines.get(process.key, {}), now)
            framework = most_specific(sampled.frameworks, sampled.shares, process.loaded_frameworks, self._attributor)
        fresh = profile and sampled and sampled.samples.end >= self._resumed_at
        state = "ok" if fresh else "pending" if process.key in self._targets else "off"
        return replace(
            process,
            framework=framework,
            profile=profile,
            profile_state=gap.state if gap else state,
            profile_detail=gap.detail if gap else None,
            workers=tuple(self._attach(worker, lines, now) for worker in process.workers),
        )

    def _profile(self, sampled: _Sampled, process: Process, lines: SourceLines, now: float) -> Profile | None:
        if sampled.built_with is not lines and sampled.built_with != lines:
            self._rebuild(sampled, process, lines, now)
        elif sampled.profile and sampled.profile.timeline:
            sampled.profile = replace(sampled.profile, timeline=())
        if not sampled.profile or not sampled.thread:
            return None
        profile = replace(sampled.profile, age_s=round(max(now - sampled.samples.end, 0), 2))
        # A loader worker's loop is over samples, not steps.
        if process.role != "loader" and (
            found := sampled.steps.estimate(
                sampled.thread, self._attribute(sampled, process, lines), lines, self._window_s, now
            )
        ):
            if found.source == "sequence" and _comes_in_bursts(process, profile, found.step_s):
                return profile
            step_s, steps_per_s = to_digits(found.step_s), to_digits(1 / found.step_s)
            return replace(
                profile, step_s=step_s, steps_per_s=steps_per_s, step_unit=found.unit, step_source=found.source
            )
        return profile

    def _attribute(self, sampled: _Sampled, process: Process, lines: SourceLines) -> Attribute:
        loaded = sampled.driving or process.loaded_frameworks

        @functools.cache
        def attribute(stack: tuple[Frame, ...]) -> Attribution:
            return self._attributor.attribute(stack, lines, loaded + sampled.phases.get(root_of(stack), ()))

        return attribute

    def _rebuild(self, sampled: _Sampled, process: Process, lines: SourceLines, now: float) -> None:
        attributor, samples, attribute = self._attributor, sampled.samples, self._attribute(sampled, process, lines)
        if thread := find_working_thread(samples, attribute):
            shares = sampled.shares = framework_shares(samples.times[thread], attribute, attributor)
            sampled.frameworks |= in_use(shares)
            learned = driving(shares, process.loaded_frameworks), _phases_seen(sampled, thread, attribute)
            if learned != (sampled.driving, sampled.phases):
                sampled.driving, sampled.phases = learned
                attribute = self._attribute(sampled, process, lines)
            sampled.thread = thread
            spans = sampled.new_spans if self._timeline else None
            profile = build_profile(samples, thread, attribute, lines, attributor.origins, spans, now)
            sampled.profile = _with_order(profile, sampled, sampled.new_spans[thread], attribute, lines)
            if (stays := sampled.stays).current and stays.unchanged_s >= _STANDING_S:
                in_training = is_in_training(stays.stack, stays.current, lines, attributor)
                sampled.profile = replace(sampled.profile, in_training=in_training)
        sampled.wanted_lines = frozenset(frame for frame in sampled.wanted_lines if frame not in lines)
        sampled.built_with = lines
        sampled.new_spans.clear()


def _comes_in_bursts(process: Process, profile: Profile, step_s: float) -> bool:
    """Slow loader workers deliver together. If samples cannot tell the steps in a burst apart, it looks like one."""
    loaders, data_pct = sum(each.role == "loader" for each in process.workers), profile.phases["data"]
    samples = (1 - data_pct / 100) * step_s * profile.samples / max(profile.window_s, 0.01)
    return loaders > 1 and data_pct >= _STARVING_PCT and samples < _SAMPLES_A_STEP * loaders


def _with_order(
    profile: Profile, sampled: _Sampled, spans: list[Span], attribute: Attribute, lines: SourceLines
) -> Profile:
    """Adds what only the order of the samples tells."""
    attributed, stays = [(span, attribute(span.stack)) for span in spans], sampled.stays
    sampled.recurrences.add(attributed)
    stays.add(attributed, lines)
    stayed = min(stays.unchanged_s / max(profile.window_s, 0.01), 1)
    return replace(
        profile,
        recurring=sampled.recurrences.summarize(profile.window_s),
        current_op=stays.current and describe_op(stays.current, stayed, lines),
        unchanged_s=round(stays.unchanged_s, 2),
        longest_stay_s=round(stays.longest_s(profile.window_s), 2),
    )


def _phases_seen(sampled: _Sampled, thread: Thread, attribute: Attribute) -> dict[tuple[str, ...], tuple[str, ...]]:
    """They are remembered, so that a loop which starves for a whole window is still known to train."""
    times = sampled.samples.times[thread]
    root = root_of(times.most_common(1)[0][0])
    return {root: tuple(sorted({*sampled.phases.get(root, ()), *(attribute(stack).phase for stack in times)}))}
