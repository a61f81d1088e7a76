"""The few fields of a line that grouping, seeking and summarizing need. They decode much faster than a snapshot."""

import contextlib
from datetime import datetime
from typing import Annotated

import msgspec

from mltop.model.snapshot import SCHEMA
from mltop.recording.checks import check_time
from mltop.recording.limits import ROUND_LINES, RecordingError


class _Host(msgspec.Struct):
    name: str
    cpu_pct: float | None = None


class _Gpu(msgspec.Struct):
    util_pct: float | None = None
    sm_active_pct: float | None = None


class _Finding(msgspec.Struct):
    id: str
    severity: str
    since: datetime


class _Remote(msgspec.Struct):
    round: int
    host_count: Annotated[int, msgspec.Meta(ge=1, le=ROUND_LINES)]


class _Version(msgspec.Struct):
    schema: int


class _Tables(msgspec.Struct):
    known: tuple[int, int]


class LineHeader(msgspec.Struct):
    schema: int
    time: datetime
    host: _Host
    interval_s: float = 0
    unseen_s: float | None = None
    remote: _Remote | None = None
    gpus: tuple[_Gpu, ...] = ()
    findings: tuple[_Finding, ...] = ()
    packed: _Tables | None = None

    @property
    def host_key(self) -> str:
        """The host's name, or an empty string for the local host, whose name may change during a run."""
        return self.host.name if self.remote else ""

    @property
    def stands_alone(self) -> bool:
        """True if the line needs no earlier line's tables."""
        return self.packed is None or self.packed.known == (0, 0)


_HEADER = msgspec.json.Decoder(LineHeader)
_UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)


def read_header(line: bytes) -> LineHeader | None:
    """Return the line's header, or None if the line is no snapshot."""
    try:
        found = _HEADER.decode(line)
        check_schema(found.schema)
        for time in (found.time, *(each.since for each in found.findings)):
            check_time(time)
    except _UNDECODABLE:
        with contextlib.suppress(*_UNDECODABLE):  # a newer schema can differ in anything but that field
            check_schema(msgspec.json.decode(line, type=_Version).schema)
        return None
    return found


def check_schema(schema: int) -> None:
    if schema > SCHEMA:
        raise RecordingError(f"it has the newer schema {schema}, and this mltop reads up to {SCHEMA}. Upgrade mltop")
