"""A profiler's trace, as its readers hand it on."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

LONGEST_NAME = 4096
LATEST_NS = 2**62  # no start or length lies beyond


class TraceError(Exception):
    """A trace cannot be read. The message continues a sentence that begins with its name."""

    @classmethod
    def truncated(cls) -> "TraceError":
        return cls("is truncated: it ends in the middle. Its writer may have been killed, or run out of disk.")


class Inputs(NamedTuple):
    """JSON lists with one entry for each argument of an op, unchecked, or empty. Few are ever decoded."""

    shapes: bytes
    types: bytes
    values: bytes
    strides: bytes


class HostSpan(NamedTuple):
    kind: str  # as TimedOp has it
    name: str
    thread: Hashable
    start_ns: int
    length_ns: int
    link: int = 0  # an op's id, or for a runtime call the id of its launch
    inputs: Inputs | None = None


class DeviceSpan(NamedTuple):
    is_copy: bool
    name: str
    device: int
    start_ns: int
    length_ns: int
    # Three ways to name its origin.
    launch_id: int = 0
    op_id: int = 0
    op: str | None = None


class Window(NamedTuple):
    """The time in which the profiler was on."""

    start_ns: int
    length_ns: int


Span = HostSpan | DeviceSpan | Window


@dataclass
class Trace:
    """A trace being read. `spans` yields in any order and can raise TraceError; the rest is complete after it."""

    spans: Iterator[Span]
    framework: str | None = None
    host: str | None = None
    rank: int | None = None
    device_names: dict[int, str] = field(default_factory=dict)
    device_units: dict[int, int] = field(default_factory=dict)
