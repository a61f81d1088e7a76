"""Keeps every process's samples, and puts their profiles into snapshots."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from mltop.analysis.attribution import Attributor
from mltop.analysis.breakdown import build_profile
from mltop.analysis.rulebook import Rulebook
from mltop.analysis.samples import Thread, TrailingSamples, leaves
from mltop.model.process import Process, ProcessKey
from mltop.model.profile import Profile
from mltop.model.readings import Frame, Gap, SourceLines, Span, StackReading
from mltop.model.snapshot import Snapshot

LIVE_WINDOW_S = 10


@dataclass
class _Sampled:
    samples: TrailingSamples
    leaves: set[Frame] = field(default_factory=set)
    new_spans: defaultdict[Thread, list[Span]] = field(default_factory=lambda: defaultdict(list))
    profile: Profile | None = None
    built_with: SourceLines | None = None  # None when the profile is out of date


class Profiles:
    def __init__(self, rulebook: Rulebook, window_s: float = LIVE_WINDOW_S, *, timeline: bool = False) -> None:
        self._attributor = Attributor(rulebook)
        self._window_s = window_s
        self._timeline = timeline
        self._sampled: dict[ProcessKey, _Sampled] = {}
        self._targets: dict[ProcessKey, Gap | None] = {}

    def add(self, reading: StackReading) -> None:
        self._targets = reading.targets
        for window in sorted(reading.windows, key=lambda window: window.start):
            sampled = self._sampled.setdefault(window.process, _Sampled(TrailingSamples(self._window_s)))
            new = sampled.samples.add(window)
            sampled.leaves, sampled.built_with = set(leaves(sampled.samples.times)), None
            if self._timeline:
                for thread, spans in new.items():
                    sampled.new_spans[thread] += spans

    def wanted_lines(self) -> dict[ProcessKey, set[Frame]]:
        return {key: sampled.leaves for key, sampled in self._sampled.items()}

    def attach(self, snapshot: Snapshot, lines: Mapping[ProcessKey, SourceLines], now: float) -> Snapshot:
        listed = {process.key for process in snapshot.processes}
        self._sampled = {key: sampled for key, sampled in self._sampled.items() if key in listed}
        processes = (self._attach(process, lines.get(process.key, {}), now) for process in snapshot.processes)
        return replace(snapshot, processes=tuple(processes))

    def _attach(self, process: Process, lines: SourceLines, now: float) -> Process:
        sampled, gap = self._sampled.get(process.key), self._targets.get(process.key)
        profile = self._profile(sampled, lines, now) if sampled else None
        state = gap.state if gap else "ok" if profile else "pending" if process.key in self._targets else "off"
        return replace(process, profile=profile, profile_state=state, profile_detail=gap.detail if gap else None)

    def _profile(self, sampled: _Sampled, lines: SourceLines, now: float) -> Profile | None:
        if sampled.built_with != lines:
            spans = sampled.new_spans if self._timeline else None
            sampled.profile = build_profile(sampled.samples, lines, self._attributor, spans, now)
            sampled.built_with = lines
            sampled.new_spans.clear()
        elif sampled.profile and sampled.profile.timeline:
            sampled.profile = replace(sampled.profile, timeline=())
        return sampled.profile and replace(sampled.profile, age_s=round(max(now - sampled.samples.end, 0), 2))
