"""Judges the dumps of PyTorch's flight recorder, with the analysis and the diagnosis that a running job gets."""

import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mltop.analysis.collectives.kinds import name_op
from mltop.analysis.collectives.tracker import ProcessCollectives
from mltop.analysis.profile.origins import Origins
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.flight_dumps.files import rank_of, read_dump
from mltop.diagnosis.hangs.judge import judge_collectives
from mltop.diagnosis.hangs.words import list_ranks
from mltop.diagnosis.verdict import decide
from mltop.diagnosis.words import capital
from mltop.model.finding import DumpFile, Finding, Verdict
from mltop.model.process import Process
from mltop.model.process_group import STANDSTILL_S
from mltop.model.text import printable
from mltop.model.units import duration, plural
from mltop.recording.limits import RecordingError

_CLOCKS_DIFFER_S = 5
_MISMATCHES = ("operation", "size", "dtype")  # these never end, however briefly the ranks have waited
_MISSING_ADVICE = (
    "A rank writes no dump if it was killed or its host froze, so read its log and dmesg first. Each host keeps its "
    "own ranks' dumps: if you have not gathered them all, do that and ask again."
)


class _Rank(NamedTuple):
    """What is kept of a dump. The entries of thousands would not fit in memory."""

    number: int
    path: Path
    process: Process
    fullness: tuple[bool, bool]  # it is NCCL's, and has stacks
    world_size: int | None
    first_at: float
    last_at: float
    written_at: float
    timeout_s: float
    wrapped: bool
    lacks_start: bool  # of its wait
    dated: bool
    waits: bool


def judge_dumps(
    paths: Sequence[Path], progress: Callable[[float], None]
) -> tuple[list[Finding], Verdict, list[DumpFile]]:
    """Raises RecordingError if none can be used."""
    name = functools.lru_cache(maxsize=8192)(functools.partial(name_op, origins=Origins(load_ruleset())))
    named_size = max(rank_of(path) or 0 for path in paths) + 1
    ranks, left_out = [], dict[Path, str]()
    for done, path in enumerate(paths):
        progress(done / len(paths))
        try:
            ranks.append(_read_rank(path, ProcessCollectives(name), named_size))
        except ValueError as error:
            left_out[path] = str(error)
    if not ranks:
        others = f". {plural(len(paths) - 1, 'more file')} cannot be used either" if len(paths) > 1 else ""
        raise RecordingError(f"cannot use {paths[0]} as a dump: {left_out[paths[0]]}{others}")
    left_out |= _find_strays(ranks)
    files = [DumpFile(path=printable(str(path)), rank=rank_of(path), left_out=left_out.get(path)) for path in paths]
    return *_judge([each for each in ranks if each.path not in left_out]), files


def _read_rank(path: Path, collectives: ProcessCollectives, named_size: int) -> _Rank:
    reading, world_size, timeout_s, dated = read_dump(path)
    if (rank := rank_of(path)) is None or rank >= (world_size or named_size):
        raise ValueError("its name does not end in a rank of its job, as in `rank_3`. A dump holds no rank of its own")
    first, last = reading.entries[0], reading.entries[-1]
    moved_at = max(each.ended_at or each.issued_at for each in reading.entries)
    waited_s = next((reading.read_at - each.issued_at for each in reading.entries if each.pending), 0)
    collectives.add(replace(reading, read_at=max(reading.read_at, moved_at + STANDSTILL_S + 0.1)))
    process = Process(pid=rank, start_time=_date(first.issued_at), rank=rank, world_size=world_size or named_size)
    return _Rank(
        number=rank,
        path=path,
        process=collectives.describe(process, {}),  # The paths in a dump are another host's, so no source is read.
        fullness=(reading.backend == "nccl", any(each.op.stack for each in reading.entries)),
        world_size=world_size,
        first_at=first.issued_at,
        last_at=last.issued_at,
        written_at=reading.read_at,
        timeout_s=timeout_s,
        wrapped=first.id > 0,
        lacks_start=first.id > 0 and first.pending,
        dated=dated,
        waits=waited_s > 0 and (reading.read_at - moved_at >= STANDSTILL_S or waited_s >= timeout_s),
    )


def _find_strays(ranks: Sequence[_Rank]) -> Iterator[tuple[Path, str]]:
    """Yield the dumps that are not of the newest job. PyTorch writes each job's over those of the last."""
    newest, kept = max(ranks, key=lambda each: each.last_at), dict[int, Path]()
    # No rank is silent for longer than the timeout while another goes on.
    began_at = newest.first_at - _CLOCKS_DIFFER_S - newest.timeout_s * newest.wrapped
    for each in sorted(ranks, key=lambda each: (each.fullness, each.last_at), reverse=True):
        if each.last_at < began_at:
            yield each.path, f"it is of an earlier job, {duration(newest.last_at - each.last_at)} before the newest"
        elif each.world_size and newest.world_size and each.world_size != newest.world_size:
            yield each.path, f"it is of another job, with {each.world_size:,} ranks in place of {newest.world_size:,}"
        elif kept.setdefault(each.number, each.path) != each.path:
            yield each.path, printable(f"{kept[each.number]} is of rank {each.number} too")


def _judge(ranks: Sequence[_Rank]) -> tuple[list[Finding], Verdict]:
    numbers = {each.number for each in ranks}
    missing = sorted(set(range(max(each.world_size or each.number + 1 for each in ranks))) - numbers)
    doubts = [f"{capital(list_ranks(missing))} left no usable dump."] if missing else []
    finding = judge_collectives([each.process for each in ranks], _date(max(each.written_at for each in ranks)), "")
    cause = finding.hang.cause if finding and finding.hang else None
    if not (finding and (cause in _MISMATCHES or any(each.waits for each in ranks))):
        if any(each.waits for each in ranks):
            doubts.append("Some calls have not ended, but the dumps do not say who takes part in them.")
        if not any(each.world_size for each in ranks):
            doubts.append("No call in these dumps hangs, but gloo's do not say whether the job had more ranks.")
        calm = (
            f"No collective of {list_ranks(sorted(numbers))} had stood still for {STANDSTILL_S} s when it was dumped."
        )
        return [], decide([], [], doubts, [calm])
    if cause == "unseen" and missing:
        summary = f"{doubts.pop()[:-1]}, and {'are the suspects' if len(missing) > 1 else 'is the suspect'}. "
        finding = replace(
            finding, summary=summary + finding.summary, advice=_MISSING_ADVICE, ranks=tuple(missing), site=None
        )
    if short := [each.number for each in ranks if each.lacks_start]:
        doubts.append(
            f"The first call that hung may be overwritten in {list_ranks(short)}. Raise TORCH_FR_BUFFER_SIZE."
        )
    timeout_s = min(each.timeout_s for each in ranks)
    if not all(each.dated for each in ranks):
        doubts.append(
            f"The files' dates are not the job's, so they are taken to be from its timeout of {duration(timeout_s)}."
        )
    elif cause not in _MISMATCHES and all(
        (group.waiting_s or 0) < timeout_s - 1 for each in ranks for group in each.process.groups or ()
    ):
        doubts.append(f"The dumps are from before the timeout of {duration(timeout_s)}, so the job may have gone on.")
    return [finding], decide([finding], [], doubts, [])


def _date(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, timezone.utc)
