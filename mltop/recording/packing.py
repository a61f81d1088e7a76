"""The format of a stored line, with what it adds to a snapshot and what it leaves out, and the packing into it."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import asdict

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
_STACKS = ("frames", "stacks", "timeline")

T = TypeVar("T")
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


class _Table(dict[T, int]):
    """Numbers its entries in the order in which they are first looked up."""

    def __init__(self) -> None:
        self.new: list[T] = []

    def __missing__(self, entry: T) -> int:
        self.new.append(entry)
        return self.setdefault(entry, len(self))


class Packer:
    """Packs one host's snapshots into the lines of one segment."""

    def __init__(self) -> None:
        self._frames, self._stacks = _Table[StackFrame](), _Table[StackEntry]()
        self._whole: Snapshot | None = None

    def pack(self, snapshot: Snapshot, most_held_s: float) -> bytes:
        """Return the snapshot's line. It leaves out details that an earlier line has, for up to `most_held_s`."""
        age_s = (snapshot.time - self._whole.time).total_seconds() if self._whole else 0
        held_s = min(_HELD_S_EACH * (len(snapshot.processes) - 1), _MOST_HELD_S, most_held_s)
        if whole := self._whole is None or not 0.01 <= age_s < held_s or _differs(self._whole, snapshot):
            self._whole, age_s = snapshot, 0
        packed = Packed((len(self._frames), len(self._stacks)), [], [], [])
        self._frames.new, self._stacks.new = packed.frames, packed.stacks
        packed.profiles += [
            self._pack_profile(each.pid, each.profile, whole=whole)
            for process in snapshot.processes
            for each in (process, *process.workers)
            if each.profile
        ]
        line = asdict(snapshot) | {
            "details_age_s": round(age_s, 2),
            "host": _stored_fields(snapshot.host),
            "gpus": [*map(_stored_fields, snapshot.gpus)],
            "links": [_stored_fields(each, () if whole else LINK_DETAILS) for each in snapshot.links],
            "jobs": [*map(_stored_fields, snapshot.jobs)],
            "processes": [_stored_process(each, whole=whole) for each in snapshot.processes],
            "packed": packed,
        }
        return with_checksum(encode(line)) + b"\n"

    def _pack_profile(self, pid: int, profile: Profile, *, whole: bool) -> PackedProfile:
        frame_numbers = [self._frames[each] for each in profile.frames]

        def numbers_of(stacks: Sequence[Stack | TimedStack]) -> list[int]:
            keys = [(each.frames, each.phase, each.op) for each in stacks]
            numbers = dict.fromkeys(keys, 0)
            for frames, phase, op in numbers:
                shared = tuple([frame_numbers[index] for index in frames[-STACK_DEPTH:]])
                numbers[frames, phase, op] = self._stacks[StackEntry(shared, phase, op)]
            return [numbers[key] for key in keys]

        timeline = None if profile.timeline is None else _stretches(profile.timeline, numbers_of(profile.timeline))
        stacks = profile.stacks if whole else ()
        return PackedProfile(pid, timeline, numbers_of(stacks), [round(100 * each.pct) for each in stacks])


def _stretches(spans: Sequence[TimedStack], stacks: Sequence[int]) -> list[Stretch]:
    """Return the spans in whole milliseconds. `stacks` has the number of each one's stack."""
    stretches: list[Stretch] = []
    end_ms, thread, previous = 0, None, None
    for span, stack in zip(spans, stacks, strict=True):
        if span.thread != thread or not -1.5 < 1000 * span.start_s - end_ms < 1.5:
            end_ms, thread, previous = round(1000 * span.start_s), span.thread, None
            stretches.append(last := Stretch(thread, end_ms, [], []))
        if (duration_ms := round(1000 * (span.start_s + span.duration_s)) - end_ms) <= 0:
            continue
        if stack == previous:
            last.durations_ms[-1] += duration_ms
        else:
            last.stacks.append(stack)
            last.durations_ms.append(duration_ms)
        end_ms, previous = end_ms + duration_ms, stack
    return stretches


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


def _stored_process(process: Process, *, whole: bool) -> dict[str, Any]:
    """Return its fields without stacks, which are packed, and without details unless `whole`."""
    fields = _stored_fields(process, () if whole else PROCESS_DETAILS)
    if process.profile:
        fields["profile"] = _stored_fields(process.profile, _STACKS if whole else _STACKS + PROFILE_DETAILS)
    if whole:
        fields["workers"] = [_stored_process(each, whole=True) for each in process.workers]
    return fields


def _stored_fields(record: msgspec.Struct, left_out: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return its fields, with byte rates rounded. Their last digits are noise, which does not compress."""
    fields = asdict(record)
    for name in left_out:
        del fields[name]
    for name in _rates_among(record.__struct_fields__):
        if value := fields[name]:
            fields[name] = type(value)(float(f"{value:.{_RATE_DIGITS}g}"))
    return fields


@functools.cache
def _rates_among(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.endswith(("bytes_per_s", "bytes_per_step"))]
