"""The format of a stored line: what it adds to a snapshot's fields, and which of those it may leave out."""

from typing import Annotated

import msgspec

from mltop.model.profile import StackFrame
from mltop.recording.limits import STACK_DEPTH

# A line whose `details_age_s` is not 0 lacks these. They are as in the last line that had them.
PROCESS_DETAILS = ("workers", "threads", "tcp_peers", "nccl", "native")
PROFILE_DETAILS = ("ops", "threads", "recurring", "unread_files")
LINK_DETAILS = ("errors", "error_growth", "error_window_s", "troubles")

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


class Tables(msgspec.Struct):
    """A host's processes share a table of frames and one of stacks. Each line extends them, and a segment restarts."""

    known: tuple[int, int]  # their lengths before this line
    frames: list[StackFrame]
    stacks: list[StackEntry]


class Packed(Tables):
    profiles: list[PackedProfile]
