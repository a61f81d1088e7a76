"""The entry point of this package: keeps a profiler for each sampled process, and puts profiles into snapshots."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from mltop.analysis.profile.attribution import Attributor
from mltop.analysis.profile.process_profiler import ProcessProfiler
from mltop.analysis.profile.ruleset import RuleSet
from mltop.analysis.profile.stack_age import StackAge
from mltop.model.process import Process, ProcessKey
from mltop.model.profile import LIVE_WINDOW_S
from mltop.model.readings import DefaultGroup, Frame, Gap, SourceLines, StackReading
from mltop.model.rendezvous import Rendezvous
from mltop.model.snapshot import Snapshot

_WAITING_PCT = 15
_GAP_S = 1


class Profiles:
    def __init__(self, ruleset: RuleSet, window_s: float = LIVE_WINDOW_S, *, timeline: bool = False) -> None:
        self.attributor = Attributor(ruleset)
        self._window_s = window_s
        self._timeline = timeline
        self._profilers: dict[ProcessKey, ProcessProfiler] = {}
        self._targets: dict[ProcessKey, Gap | None] = {}
        self._unread: dict[ProcessKey, str] = {}
        self.default_groups: dict[ProcessKey, DefaultGroup] = {}  # as of the latest reading
        self.rendezvous: dict[ProcessKey, Rendezvous] = {}
        self._resumed_at, self._unseen_s = -math.inf, 0.0  # the end and the length of the last gap

    def set_window(self, window_s: float) -> None:
        if window_s != self._window_s:
            self._window_s = window_s
            for profiler in self._profilers.values():
                profiler.set_window(window_s)

    def shorten_windows(self) -> None:
        """Drop the older samples of a low rate. They would dilute and backdate what has just begun."""
        for profiler in self._profilers.values():
            profiler.samples.shorten()

    def resume(self, now: float, unseen_s: float) -> None:
        """Note that mltop itself was paused. Samples before that gap are not joined with those after it."""
        self._resumed_at, self._unseen_s = now, unseen_s

    def add(self, reading: StackReading) -> None:
        # The same stack before and after a time without sampling does not mean that the thread was stuck there.
        for key in (reading.targets.keys() - self._targets.keys()) & self._profilers.keys():
            self._profilers[key].stack_age = StackAge(since=self._profilers[key].samples.end)
        self._targets, self._unread, self.default_groups = reading.targets, reading.unread, reading.default_groups
        self.rendezvous = reading.rendezvous
        for key in self._profilers.keys() | reading.exceptions.keys():
            self._profiler(key).note_exception(reading.exceptions.get(key), known=key in reading.exceptions)
        for key, profiler in self._profilers.items():
            profiler.accumulator = reading.accumulators.get(key)
        for job in reading.jobs:
            self._profiler(job.process).progress.add(job, self._resumed_at)
            self._profiler(job.process).engine_loop.add(job)
        for key, samples in reading.switches.items():
            self._profiler(key).switches.add_samples(samples)
        for window in sorted(reading.windows, key=lambda window: window.start):
            profiler = self._profiler(window.process)
            if profiler.samples.end < self._resumed_at:
                if window.start < self._resumed_at and window.end - window.start >= self._unseen_s:
                    continue  # its sampler was frozen too, and credits one stack with the whole gap
                if window.start > profiler.samples.end + _GAP_S:
                    profiler.restart(window.start)
            profiler.add(window)

    def waits_for_data(self, process: ProcessKey) -> bool:
        profiler = self._profilers.get(process)
        return bool(profiler and profiler.latest and profiler.latest.phases["data"] >= _WAITING_PCT)

    def want_lines(self, wanted: Mapping[ProcessKey, set[Frame]]) -> None:
        for key in wanted.keys() & self._profilers.keys():
            self._profilers[key].wanted_lines |= wanted[key]

    def wanted_lines(self) -> dict[ProcessKey, frozenset[Frame]]:
        return {key: profiler.wanted_lines for key, profiler in self._profilers.items()}

    def stack_times(self) -> dict[ProcessKey, dict[tuple[Frame, ...], float]]:
        """Return the time in each recent stack, of the processes whose source files are about to be read."""
        return {
            key: {stack: time for times in profiler.samples.times.values() for stack, time in times.items()}
            for key, profiler in self._profilers.items()
            if profiler.wanted_lines or (profiler.latest and profiler.latest.unread_files)
        }

    def attach(self, snapshot: Snapshot, lines: Mapping[ProcessKey, SourceLines], now: float) -> Snapshot:
        # The samples of a launcher, and of a worker that is no longer sampled, would go stale.
        listed = {each.key for each in snapshot.processes if each.role != "launcher"}
        listed |= {each.key for process in snapshot.processes for each in process.workers} & self._targets.keys()
        self._profilers = {key: profiler for key, profiler in self._profilers.items() if key in listed}
        return replace(snapshot, processes=tuple(self._attach(each, lines, now) for each in snapshot.processes))

    def _profiler(self, key: ProcessKey) -> ProcessProfiler:
        if key not in self._profilers:
            self._profilers[key] = ProcessProfiler(self.attributor, self._window_s, timeline=self._timeline)
        return self._profilers[key]

    def _attach(self, process: Process, lines: Mapping[ProcessKey, SourceLines], now: float) -> Process:
        profiler, gap = self._profilers.get(process.key), self._targets.get(process.key)
        if profiler:
            process = profiler.describe(process, lines.get(process.key, {}), now)
        fresh = profiler and process.profile and profiler.samples.end >= self._resumed_at
        state = "ok" if fresh else "pending" if process.key in self._targets else "off"
        return replace(
            process,
            progress_detail=self._unread.get(process.key) or process.progress_detail,
            profile_state=gap.state if gap else state,
            profile_detail=gap.detail if gap else None,
            workers=tuple(self._attach(worker, lines, now) for worker in process.workers),
        )
