"""The finding for a hang, from the ranks' collectives alone. That is all that dumps hold."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from mltop.diagnosis.hangs.advice import advise
from mltop.diagnosis.hangs.columns import describe_hang
from mltop.diagnosis.hangs.ranks import unpack_ranks
from mltop.diagnosis.hangs.report import pack_calls
from mltop.diagnosis.hangs.roots import find_fault
from mltop.diagnosis.hangs.words import find_line, summarize
from mltop.model.finding import Evidence, Finding
from mltop.model.process import Process


def judge_collectives(processes: Sequence[Process], now: datetime, host: str) -> Finding | None:
    """Return the hang of one job's ranks, or None if none of them waits. Their PIDs are not used."""
    by_pid = {number: replace(each, pid=number) for number, each in enumerate(processes)}
    report = pack_calls(list(by_pid.values()))
    if not report or not (fault := find_fault(unpack_ranks([(report, by_pid)]))):
        return None
    line, waited_s = find_line(fault), fault.wait.waited_s
    return Finding(
        id="stalled:collectives",
        kind="stalled",
        severity="critical",
        since=now - timedelta(seconds=waited_s),
        summary=summarize(fault),
        evidence=(Evidence("in the collective for", waited_s, "s"),),
        advice=advise(fault),
        host=host,
        ranks=tuple(sorted(each.number for each in fault.odd or fault.wait.calls)),
        site=line.site if line else None,
        code=line.code if line else None,
        hang=describe_hang(fault),
    )
