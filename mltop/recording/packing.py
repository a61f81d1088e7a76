"""The format of a stored line, with what it adds to a snapshot and what it leaves out, and the packing into it."""

from collections.abc import Hashable
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from mltop.model.codec import encode
from mltop.model.process import Process
from mltop.model.profile import Profile, Stack, StackFrame, TimedStack
from mltop.model.snapshot import Snapshot
from mltop.recording.limits import STACK_DEPTH
from mltop.recording.lines import with_checksum

# A line whose `details_age_s` is not 0 lacks these. They are as in the last line that had them.
PROCESS_DETAILS = ("workers", "threads", "tcp_peers", "nccl", "native", "groups", "last_collectives")
PROFILE_DETAILS = ("ops", "threads", "recurring", "unread_files")
LINK_DETAILS = ("errors", "error_growth", "error_window_s", "troubles")

# Details cover a trailing window, so they change little, yet take most of the room.
# The more processes a host has, the less often they are stored.
_HELD_S_EACH, _MOST_HELD_S = 4, 30
_DRIFT_POINTS = 15
_RATE_DIGITS = 3

Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class StackEntry(msgspec.Struct, frozen=True, array_like=True):
    frames: Annotated[tuple[Index, ...], msgspec.Meta(max_length=STACK_DEPTH)]
    phase: str
    op: str


class Stretch(msgspec.Struct, array_like=True):
    """Timed stacks without a gap between them."""

    thread: str
    start_ms: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
    stacks: list[Index]
    durations_ms: list[Index]


class PackedProfile(msgspec.Struct, array_like=True):
    pid: int
    timeline: list[Stretch] | None
    stacks: list[Index]
    hundredths: list[Index]  # of a percent


class Packed(msgspec.Struct):
    """A host's processes share a table of frames and one of stacks. Each line extends them, and a segment restarts."""

    known: tuple[int, int]  # their lengths before this line
    frames: list[StackFrame]
    stacks: list[StackEntry]
    profiles: list[PackedProfile]


class Packer:
    """Packs one host's snapshots into the lines of one segment."""

    def __init__(self) -> None:
        self._frames: dict[StackFrame, int] = {}
        self._stacks: dict[StackEntry, int] = {}
        self._whole: Snapshot | None = None

    def pack(self, snapshot: Snapshot, most_held_s: float) -> bytes:
        """Return the snapshot's line. It leaves out details that an earlier line has, for up to `most_held_s`."""
        age_s = (snapshot.time - self._whole.time).total_seconds() if self._whole else 0
        held_s = min(_HELD_S_EACH * (len(snapshot.processes) - 1), _MOST_HELD_S, most_held_s)
        if whole := self._whole is None or not 0.01 <= age_s < held_s or _differs(self._whole, snapshot):
            self._whole, age_s = snapshot, 0
        packed = Packed((len(self._frames), len(self._stacks)), [], [], [])
        packed.profiles += [
            self._pack_profile(each.pid, each.profile, packed, whole=whole)
            for process in snapshot.processes
            for each in (process, *process.workers)
            if each.profile
        ]
        processes = tuple(_without_stacks(each) for each in snapshot.processes)
        line = msgspec.to_builtins(replace(snapshot, processes=processes, details_age_s=round(age_s, 2)))
        for process in line["processes"]:
            for each in (process, *process["workers"]):
                _drop(each["profile"], ("frames", "stacks", "timeline"))
            if not whole:
                _drop(process["profile"], PROFILE_DETAILS)
                _drop(process, PROCESS_DETAILS)
        for link in () if whole else line["links"]:
            _drop(link, LINK_DETAILS)
        for record in (line["host"], *line["gpus"], *line["links"], *line["jobs"], *line["processes"]):
            _round_rates(record)
        return with_checksum(encode(line | {"packed": packed})) + b"\n"

    def _pack_profile(self, pid: int, profile: Profile, packed: Packed, *, whole: bool) -> PackedProfile:
        seen: dict[Hashable, int] = {}

        def number(stack: Stack | TimedStack) -> int:
            if (key := (stack.frames, stack.phase, stack.op)) not in seen:
                frames = (profile.frames[index] for index in stack.frames[-STACK_DEPTH:])
                numbers = tuple(_intern(each, self._frames, packed.frames) for each in frames)
                seen[key] = _intern(StackEntry(numbers, stack.phase, stack.op), self._stacks, packed.stacks)
            return seen[key]

        stretches: list[Stretch] = []
        end_ms = 0
        for span in profile.timeline or ():
            start_ms, stack = round(1000 * span.start_s), number(span)
            if not stretches or abs(start_ms - end_ms) > 1 or span.thread != stretches[-1].thread:
                stretches.append(Stretch(span.thread, start_ms, [], []))
                end_ms = start_ms
            last, duration_ms = stretches[-1], max(round(1000 * (span.start_s + span.duration_s)) - end_ms, 0)
            end_ms += duration_ms
            if last.stacks[-1:] == [stack]:
                last.durations_ms[-1] += duration_ms
            elif duration_ms:
                last.stacks.append(stack)
                last.durations_ms.append(duration_ms)
        stacks = profile.stacks if whole else ()
        timeline = None if profile.timeline is None else stretches
        return PackedProfile(pid, timeline, [*map(number, stacks)], [round(100 * each.pct) for each in stacks])


def _intern(entry: Any, table: dict[Any, int], new: list[Any]) -> int:
    if entry not in table:
        table[entry] = len(table)
        new.append(entry)
    return table[entry]


def _differs(before: Snapshot, now: Snapshot) -> bool:
    """Return whether so much has changed that the earlier details would mislead."""

    def shape(snapshot: Snapshot) -> object:
        return (
            [
                (each.key, each.profile is None, each.state == "stopped", len(each.groups or ()))
                for process in snapshot.processes
                for each in (process, *process.workers)
            ],
            [
                (link.name, link.state, [(each.kind, each.severity) for each in link.troubles])
                for link in snapshot.links
            ],
            [(finding.id, finding.severity) for finding in snapshot.findings],
            snapshot.reached,
        )

    return shape(before) != shape(now) or any(
        abs(pct - earlier.profile.phases.get(phase, 0)) > _DRIFT_POINTS
        for earlier, process in zip(before.processes, now.processes, strict=True)
        if earlier.profile and process.profile
        for phase, pct in process.profile.phases.items()
    )


def _without_stacks(process: Process) -> Process:
    profile = process.profile and replace(process.profile, frames=(), stacks=(), timeline=None)
    return replace(process, profile=profile, workers=tuple(map(_without_stacks, process.workers)))


def _drop(record: dict[str, Any] | None, names: tuple[str, ...]) -> None:
    if record:
        for name in names:
            del record[name]


def _round_rates(record: dict[str, Any]) -> None:
    """Round byte rates in place. Their last digits are noise, which does not compress."""
    for name, value in record.items():
        if value and name.endswith(("bytes_per_s", "bytes_per_step")):
            record[name] = type(value)(float(f"{value:.{_RATE_DIGITS}g}"))
