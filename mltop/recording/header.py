"""The little of a line that it takes to find one's way in a recording."""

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
    def seat(self) -> str:
        """What tells it from the other lines of its round."""
        return self.host.name if self.remote else ""

    @property
    def stands_alone(self) -> bool:
        return self.packed is None or self.packed.known == (0, 0)


_HEADER = msgspec.json.Decoder(LineHeader)


def read_header(line: bytes) -> LineHeader | None:
    """None if the line is no snapshot."""
    try:
        found = _HEADER.decode(line)
        check_schema(found.schema)
        for time in (found.time, *(each.since for each in found.findings)):
            check_time(time)
    except (msgspec.DecodeError, ValueError, RecursionError):
        check_version(line)
        return None
    return found


def check_version(line: bytes) -> None:
    """A newer schema can differ in anything but that field."""
    try:
        check_schema(msgspec.json.decode(line, type=_Version).schema)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return


def check_schema(schema: int) -> None:
    if schema > SCHEMA:
        raise RecordingError(f"it has the newer schema {schema}, and this mltop reads up to {SCHEMA}. Upgrade mltop")
