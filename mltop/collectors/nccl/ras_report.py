"""The JSON status report of NCCL's RAS service."""

import re
from typing import Annotated, NamedTuple

import msgspec

from mltop.model.nccl import RasCommunicator, RasRank
from mltop.model.readings import SourceError

_IN_PROGRESS = 7
# 2.28.7 and 2.28.9 leave out this comma for a missing rank.
_LOST_COMMA = re.compile(rb'("nvml_dev": -?\d+)(?=\s+"status")')
_NOT_A_REPORT = "The reply is not a JSON status report. Check that NCCL_RAS_ADDR names NCCL's own port."

_Text = Annotated[str, msgspec.Meta(max_length=64)]
_Number = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)]
_Counts = Annotated[dict[_Text, Annotated[int, msgspec.Meta(ge=0, le=2**56)]], msgspec.Meta(max_length=32)]


class _Status(msgspec.Struct, gc=False):
    init_state: int = 0
    async_error: int = 0
    finalize_called: bool = False
    destroy_flag: bool = False
    abort_flag: bool = False
    considered_dead: bool = False


class _Rank(msgspec.Struct, gc=False):
    rank: _Number
    status: _Status
    host: _Text = "unknown"
    pid: _Number = -1
    nvml_dev: _Number = -1
    collective_counts: _Counts | None = None


class _Communicator(msgspec.Struct, gc=False):
    hash: _Text
    secondary_hash: _Text
    size: _Number
    ranks: list[_Rank]
    missing_ranks: list[_Rank]


class _Report(msgspec.Struct, gc=False):
    nccl_version: _Text
    communicators: list[_Communicator]


class RasReport(NamedTuple):
    version: str
    communicators: tuple[RasCommunicator, ...]  # with all their ranks, not yet compared


def parse_report(reply: bytes) -> RasReport:
    """Return the report in a reply. Raises SourceError."""
    try:
        report = msgspec.json.decode(_LOST_COMMA.sub(rb"\1,", reply), type=_Report)
    except (msgspec.DecodeError, ValueError, RecursionError):
        begun = not reply or (reply.lstrip().startswith(b"{") and b'"nccl_version"' in reply[:200])
        detail = "The status report is cut short or invalid. The job may have been ending." if begun else _NOT_A_REPORT
        raise SourceError("failed", detail) from None
    return RasReport(report.nccl_version, tuple(map(_communicator, report.communicators)))


def _communicator(reported: _Communicator) -> RasCommunicator:
    ranks = [_rank(rank, _state(rank.status)) for rank in reported.ranks]
    ranks += [_rank(rank, "dead" if rank.status.considered_dead else "missing") for rank in reported.missing_ranks]
    return RasCommunicator(
        id=f"{reported.hash}:{reported.secondary_hash}",
        size=reported.size,
        ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)),
        missing_count=len(reported.missing_ranks),
    )


def _rank(reported: _Rank, state: str) -> RasRank:
    return RasRank(
        rank=reported.rank,
        host=None if reported.host in ("", "unknown") else reported.host,
        pid=reported.pid if reported.pid > 0 else None,
        gpu=reported.nvml_dev if reported.nvml_dev >= 0 else None,
        state=state,
        counts=reported.collective_counts,
    )


def _state(status: _Status) -> str:
    if status.init_state not in (0, _IN_PROGRESS) or status.async_error not in (0, _IN_PROGRESS):
        return "error"
    if status.finalize_called or status.destroy_flag or status.abort_flag:
        return "ending"
    return "starting" if status.init_state else "ok"
