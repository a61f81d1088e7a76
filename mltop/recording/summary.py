"""What is known of a part of a recording without reading it."""

from datetime import datetime
from typing import Annotated

import msgspec

from mltop.model.finding import SEVERITIES
from mltop.model.snapshot import SCHEMA
from mltop.recording.checks import check_time
from mltop.recording.limits import RecordingError

LEVELS = 8
_NEW_S = 20


class Summary(msgspec.Struct):
    """`levels` and `alarms` have a character for each snapshot."""

    schema: int
    start: datetime
    end: datetime
    # How busy the GPUs were, or else the CPUs, from 0 to 8. Blank where that is unknown.
    levels: Annotated[str, msgspec.Meta(pattern=r"\A[0-8 ]+\Z")]
    # The first letter of the worst finding's severity, as a capital where a finding begins. Blank without any.
    alarms: Annotated[str, msgspec.Meta(pattern=r"\A[iwcIWC ]+\Z")]

    def __post_init__(self) -> None:
        check_schema(self.schema)
        check_time(self.start)
        check_time(self.end)
        if len(self.levels) != len(self.alarms):
            raise ValueError("the summary is damaged")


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


class _Version(msgspec.Struct):
    schema: int


class _Tables(msgspec.Struct):
    known: tuple[int, int]


class Glance(msgspec.Struct):
    """The little of a line that a summary needs."""

    schema: int
    time: datetime
    host: _Host
    gpus: tuple[_Gpu, ...] = ()
    findings: tuple[_Finding, ...] = ()
    packed: _Tables | None = None

    @property
    def stands_alone(self) -> bool:
        return self.packed is None or self.packed.known == (0, 0)


_GLANCE = msgspec.json.Decoder(Glance)


def glance_at(line: bytes) -> Glance | None:
    """None if the line is no snapshot."""
    try:
        found = _GLANCE.decode(line)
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


class Summarizer:
    def __init__(self) -> None:
        self.summary: Summary | None = None
        self._findings: set[str] | None = None

    def add(self, glance: Glance) -> None:
        level, alarm = _level(glance), self._alarm(glance)
        if self.summary is None:
            self.summary = Summary(SCHEMA, glance.time, glance.time, level, alarm)
        else:
            self.summary.end = glance.time
            self.summary.levels += level
            self.summary.alarms += alarm

    def _alarm(self, glance: Glance) -> str:
        before, self._findings = self._findings, {each.id for each in glance.findings}
        if not glance.findings:
            return " "
        if before is None:
            begins = any((glance.time - each.since).total_seconds() < _NEW_S for each in glance.findings)
        else:
            begins = not self._findings <= before
        present = {each.severity for each in glance.findings}
        letter = next((severity for severity in reversed(SEVERITIES) if severity in present), "warning")[0]
        return letter.upper() if begins else letter


def _level(glance: Glance) -> str:
    figures = (gpu.util_pct if gpu.sm_active_pct is None else gpu.sm_active_pct for gpu in glance.gpus)
    known = [pct for pct in figures if pct is not None]
    pct = sum(known) / len(known) if known else glance.host.cpu_pct
    return " " if pct is None else str(round(min(max(pct, 0), 100) * LEVELS / 100))
