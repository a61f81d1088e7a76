"""The tracks that both trace formats use: one clock, each thread's spans without overlaps, and their names."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from mltop.model.hosts import host_ranges
from mltop.model.process import SERVERS, Process, ProcessKey
from mltop.model.profile import Profile, StackFrame, TimedStack
from mltop.model.snapshot import Round, Snapshot
from mltop.model.text import printable

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=timezone.utc), timedelta(microseconds=1)
# Snapshots carry wall time, so the same instant can differ by this much between two of them.
_JOIN_US = 2000
_SHORTEST_US = 2
_LONGEST_NAME, _UNRANKED = 300, 10**6


class Window(NamedTuple):
    since: datetime | None = None
    until: datetime | None = None


WHOLE = Window()


@dataclass(eq=False)
class ProcessTracks:
    """The tracks of one process. Its name and order are the latest known, since a rank can be learned late."""

    pid: int
    name: str = ""
    sort_key: tuple[str, int, int, bool] = ("", 0, 0, False)
    tracks: dict[str, "Track"] = field(default_factory=dict)

    def track(self, thread: str) -> "Track":
        if thread not in self.tracks:
            self.tracks[thread] = Track(self, label(thread))
        return self.tracks[thread]


@dataclass(eq=False)
class Track:
    group: ProcessTracks
    name: str
    end_us: int | None = None


class Span(NamedTuple):
    track: Track
    start_us: int
    end_us: int
    gap_us: int  # since the track's previous span
    stack: TimedStack


class Tracks:
    """The tracks of a trace. Times are microseconds of Unix time, shifted forward where the wall clock went back."""

    def __init__(self, window: Window) -> None:
        self._since_us = max(_microseconds(window.since or _EPOCH), 0)
        self._until_us = _microseconds(window.until) if window.until else 2**63
        self._groups: dict[tuple[int, ProcessKey], ProcessTracks] = {}
        self._shift_us = self._now_us = self._host_index = 0
        self._ends_us: dict[int, int] = {}  # of each host's latest snapshot
        self.latest: Round = ()
        self.lacked_timelines = False
        self.interval_us = (0, 0)  # the part of the snapshot's interval that is in the window

    @property
    def title(self) -> str:
        names = label(host_ranges(each.host.name for each in self.latest))
        return names + next(filter(None, map(_simulated, self.latest)), "")

    @property
    def groups(self) -> list[ProcessTracks]:
        """The processes by rank, each trainer followed by its workers, and servers last."""
        return sorted(self._groups.values(), key=lambda group: group.sort_key)

    def notes(self, no_timelines: str) -> list[str]:
        """Return the notes for the user, with `no_timelines` among them if any stacks had no timeline."""
        went_back = f"The clock went back by {self._shift_us / 1e6:.1f} s in all. Later times are moved on by that."
        return ([went_back] if self._shift_us else []) + ([no_timelines] if self.lacked_timelines else [])

    def advance(self, snapshots: Round) -> Iterator[Snapshot]:
        """Yield the snapshot of each host that was reached. The other methods refer to the one yielded last."""
        self.latest = snapshots
        reached = {index: each for index, each in enumerate(snapshots) if each.reached}
        ends_us = self._ends_us
        behind = [
            (ends_us[index] - _microseconds(each.time), each) for index, each in reached.items() if index in ends_us
        ]
        # All hosts are on the hub's clock. If only some go back, their offset has changed, and the clock has not.
        if behind and all(by_us >= self._shift_us for by_us, _ in behind):
            self._shift_us = max(by_us + round(each.interval_s * 1e6) for by_us, each in behind)
        for index, snapshot in reached.items():
            self._host_index, wall_us = index, _microseconds(snapshot.time)
            now_us = self._now_us = wall_us + self._shift_us
            began_us = max(ends_us.get(self._host_index, -(2**63)), now_us - round(snapshot.seen_s * 1e6))
            ends_us[self._host_index] = max(now_us, began_us)
            self.interval_us = self._clip(began_us), self._clip(ends_us[self._host_index])
            yield snapshot

    def covers(self, time: datetime) -> bool:
        return self._since_us <= _microseconds(time) <= self._until_us

    def time_us(self, time: datetime) -> int:
        return self._clip(_microseconds(time) + self._shift_us)

    def sampled(self, snapshot: Snapshot) -> Iterator[tuple[ProcessTracks, Process, Profile]]:
        for trainer in snapshot.processes:
            for process in (trainer, *trainer.workers):
                if process.profile:
                    self.lacked_timelines |= process.profile.timeline is None and bool(process.profile.stacks)
                    if (group := self._groups.get((self._host_index, process.key))) is None:
                        group = self._groups[self._host_index, process.key] = ProcessTracks(process.pid)
                    where = f" on {label(snapshot.host.name)}" if snapshot.remote else ""
                    group.name = _process_name(process, trainer) + where + _simulated(snapshot)
                    rank = _UNRANKED if trainer.rank is None else min(max(trainer.rank, 0), _UNRANKED)
                    role = trainer.role if trainer.role in SERVERS else ""
                    group.sort_key = role or "", rank, self._host_index, process is not trainer
                    yield group, process, process.profile

    def spans(self, group: ProcessTracks, timeline: tuple[TimedStack, ...]) -> Iterator[Span]:
        now_us, first_us, last_us = self._now_us, self._since_us + self._shift_us, self._until_us + self._shift_us
        for stack in timeline:
            track, start_us = group.track(stack.thread), now_us + round(stack.start_s * 1e6)
            end_us, start_us = min(start_us + round(stack.duration_s * 1e6), last_us), max(start_us, first_us)
            if end_us <= start_us:
                continue
            gap_us = 0 if track.end_us is None else start_us - track.end_us
            if gap_us <= _JOIN_US:
                start_us, gap_us = start_us - gap_us, 0
            if end_us - start_us >= _SHORTEST_US:
                track.end_us = end_us
                yield Span(track, start_us, end_us, gap_us, stack)

    def _clip(self, time_us: int) -> int:
        return min(max(time_us, self._since_us + self._shift_us), self._until_us + self._shift_us)


def label(text: str) -> str:
    return printable(text[:_LONGEST_NAME]) or "?"


def frame_name(frame: StackFrame) -> str:
    return f"{label(frame.name)} ({label(frame.file.rpartition('-packages/')[2])}:{frame.line})"


def _process_name(process: Process, trainer: Process) -> str:
    if process is not trainer:
        owner = f"PID {trainer.pid}" if trainer.rank is None else _process_name(trainer, trainer)
        return f"{'loader worker' if process.role == 'loader' else 'subprocess'} of {owner}"
    if process.rank is None:
        return label(process.name or "process")
    return label(f"{'rank' if process.role in (None, 'chief', 'worker') else process.role} {process.rank}")


def host_name(snapshot: Snapshot) -> str:
    return label(snapshot.host.name) + _simulated(snapshot)


def _simulated(snapshot: Snapshot) -> str:
    return " (SIMULATED)" if snapshot.simulated else ""


def _microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND
