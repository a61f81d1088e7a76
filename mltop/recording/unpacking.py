"""Unpacks stored lines into snapshots. Lines of `mltop --json` pass through, once they are checked."""

from typing import TypeVar

import msgspec
from msgspec.structs import replace

from mltop.model.process import Process
from mltop.model.profile import Profile, Stack, StackFrame, TimedStack
from mltop.model.snapshot import Snapshot
from mltop.recording.checks import check_profile, check_snapshot
from mltop.recording.masking import mask_snapshot
from mltop.recording.packing import LINK_DETAILS, PROCESS_DETAILS, PROFILE_DETAILS, Packed, PackedProfile, StackEntry

S = TypeVar("S", bound=msgspec.Struct)


class _Line(msgspec.Struct):
    details_age_s: float = 0
    packed: Packed | None = None


class _Numbering:
    """Maps the host's shared frame numbers to one profile's own."""

    def __init__(self, frames: list[StackFrame], stacks: list[StackEntry]) -> None:
        self._frames, self._stacks = frames, stacks
        self._numbers: dict[int, int] = {}
        self._entries: dict[int, StackEntry] = {}
        self._own: tuple[StackFrame, ...] = ()
        self.stacks: tuple[Stack, ...] = ()

    @property
    def frames(self) -> tuple[StackFrame, ...]:
        if len(self._own) < len(self._numbers):
            self._own = tuple(self._frames[index] for index in self._numbers)
        return self._own

    def entry(self, number: int) -> StackEntry:
        if number not in self._entries:
            shared, numbers = self._stacks[number], self._numbers
            own = tuple(numbers.setdefault(index, len(numbers)) for index in shared.frames)
            self._entries[number] = StackEntry(own, shared.phase, shared.op)
        return self._entries[number]


class Unpacker:
    """Unpacks one host's lines in their order. A damaged line raises ValueError."""

    def __init__(self) -> None:
        self._frames: list[StackFrame] = []
        self._stacks: list[StackEntry] = []
        self._intact = True
        self._whole: Snapshot | None = None
        self._skipped_whole: tuple[bytes, Packed] | None = None
        self._numberings: dict[int, _Numbering] = {}
        self.lost_stacks = False

    def skip(self, line: bytes) -> None:
        """Skip a line, and keep only what later lines need of it."""
        skipped = _decode(line, _Line)
        if skipped.packed:
            self._extend(skipped.packed)
            self._skipped_whole = self._skipped_whole if skipped.details_age_s else (line, skipped.packed)

    def unpack(self, line: bytes) -> Snapshot:
        if skipped := self._skipped_whole:
            self._skipped_whole = None
            self._restore(*skipped)
        if packed := _decode(line, _Line).packed:
            self._extend(packed)
        return self._restore(line, packed)

    def _extend(self, tables: Packed) -> None:
        if tables.known == (0, 0):
            self._frames, self._stacks, self._intact = [], [], True
        # Lines are missing where someone has filtered them, as with `tail`.
        self._intact &= tables.known == (len(self._frames), len(self._stacks))
        self._frames += tables.frames
        self._stacks += tables.stacks

    def _restore(self, line: bytes, packed: Packed | None) -> Snapshot:
        snapshot = _decode(line, Snapshot)
        check_snapshot(snapshot)
        snapshot = mask_snapshot(snapshot)
        if packed is None:
            return snapshot
        if not snapshot.details_age_s:
            self._whole, self._numberings = snapshot, {}
        elif self._whole and abs((snapshot.time - self._whole.time).total_seconds() - snapshot.details_age_s) < 0.02:
            snapshot = _with_details(snapshot, self._whole)
        elif self._whole:  # the line with its details is lost, and older ones must not pass for them
            self._whole, self._numberings = None, {}
        if not self._intact:
            self.lost_stacks = True
            return snapshot
        profiles = {each.pid: each for each in packed.profiles}

        def restore(process: Process) -> Process:
            profile = process.profile
            if profile and process.pid in profiles:
                profile = self._with_stacks(profile, profiles[process.pid])
            return replace(process, profile=profile, workers=tuple(map(restore, process.workers)))

        try:
            return replace(snapshot, processes=tuple(map(restore, snapshot.processes)))
        except IndexError:
            raise ValueError("a stack refers to a frame that is not there") from None

    def _with_stacks(self, profile: Profile, packed: PackedProfile) -> Profile:
        if (own := self._numberings.get(packed.pid)) is None:
            own = self._numberings[packed.pid] = _Numbering(self._frames, self._stacks)
            own.stacks = tuple(
                Stack(frames=entry.frames, phase=entry.phase, op=entry.op, pct=hundredths / 100)
                for entry, hundredths in zip(map(own.entry, packed.stacks), packed.hundredths, strict=True)
            )
            check_profile(replace(profile, frames=own.frames, stacks=own.stacks))
        spans = []
        for stretch in packed.timeline or ():
            start_ms = stretch.start_ms
            for entry, duration_ms in zip(map(own.entry, stretch.stacks), stretch.durations_ms, strict=True):
                spans.append(
                    TimedStack(
                        thread=stretch.thread,
                        start_s=start_ms / 1000,
                        duration_s=duration_ms / 1000,
                        frames=entry.frames,
                        phase=entry.phase,
                        op=entry.op,
                    )
                )
                start_ms += duration_ms
        timeline = None if packed.timeline is None else tuple(spans)
        return replace(profile, frames=own.frames, stacks=own.stacks, timeline=timeline)


def _decode(line: bytes, struct: type[S]) -> S:
    try:
        return msgspec.json.decode(line, type=struct)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _with_details(snapshot: Snapshot, whole: Snapshot) -> Snapshot:
    def carry(now: S, before: S | None, names: tuple[str, ...]) -> S:
        return now if before is None else replace(now, **{name: getattr(before, name) for name in names})

    processes, links = {each.key: each for each in whole.processes}, {each.name: each for each in whole.links}

    def restore(process: Process) -> Process:
        before = processes.get(process.key)
        profile = process.profile and carry(process.profile, before.profile if before else None, PROFILE_DETAILS)
        return replace(carry(process, before, PROCESS_DETAILS), profile=profile)

    return replace(
        snapshot,
        processes=tuple(map(restore, snapshot.processes)),
        links=tuple(carry(link, links.get(link.name), LINK_DETAILS) for link in snapshot.links),
    )
