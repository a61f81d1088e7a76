"""Turns the evidence on one job's end into an Ending and, for a failure, a finding. Logs and live jobs share it."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from msgspec.structs import replace

from mltop.diagnosis.checks import kind_named
from mltop.diagnosis.endings.events import OF_WHOLE_JOB, SCHEDULED
from mltop.diagnosis.endings.exit import Exit
from mltop.diagnosis.endings.failure import Failure, find_failure
from mltop.diagnosis.endings.failure_words import Death, list_symptoms, name_process, signal_name
from mltop.diagnosis.endings.identity import ranks_of
from mltop.diagnosis.endings.sifting import sift
from mltop.diagnosis.endings.statuses import as_events, has_finished, was_stopped
from mltop.diagnosis.verdict import decide
from mltop.diagnosis.words import capital
from mltop.model.ending import FINISHED, SERVER_STOPPED, UNKNOWN, Ending
from mltop.model.finding import Finding, Verdict
from mltop.model.log import CAUSES, SYMPTOMS, LogDigest, LogEvent, LogLine
from mltop.model.rank_ranges import MOST_RANKS
from mltop.model.units import numbered, plural

_MOST_LINES = 6
_UNSEEN_S = 3  # a counter is read once a second, so a log can be this far ahead of it


class Conclusion(NamedTuple):
    ending: Ending
    finding: Finding | None = None

    def adding(self, sentence: str) -> "Conclusion":
        """Return the conclusion with one more sentence in its summary."""
        ending = replace(self.ending, summary=f"{self.ending.summary} {sentence}")
        return Conclusion(ending, self.finding and replace(self.finding, summary=ending.summary, ending=ending))


def judge_logs(logs: Sequence[LogDigest]) -> Conclusion:
    """Return how the job that wrote these logs ended."""
    return judge_job("log", logs)


def judge_conclusion(conclusion: Conclusion) -> Verdict:
    ending, finding = conclusion
    doubts = [ending.summary] if ending.outcome == UNKNOWN else []
    return decide([finding] if finding else [], (), doubts, [ending.summary])


def judge_job(name: str, logs: Sequence[LogDigest], exits: Sequence[Exit] = (), restarts: int = 0) -> Conclusion:
    """Return how one start of a job ended. `exits` are in the order of their times, and `name` sets its ids apart."""
    sifted = sift(logs, as_events(exits, logs))
    members = [each for each in exits if each.role != "launcher"] or exits
    size = max([0, *(each.world_size or 0 for each in logs), *(each.world_size or 0 for each in exits)])
    ranks = {*range(min(size, MOST_RANKS)), *ranks_of(sifted.events), *(rank for log in logs for rank in log.ranks)}
    if len(ranks) > 1:  # one may never have written. A log that begins at rank 8 can be a single node's.
        ranks.update(range(min(ranks) if min(ranks) > 1 else 0, min(max(ranks), MOST_RANKS)))
    finished = has_finished(exits) or was_stopped(exits)
    # A job may save a checkpoint at the scheduler's SIGTERM, and exit with 0.
    events = [each for each in sifted.events if each.what in SCHEDULED or not finished]
    failure = find_failure(events, ranks)
    first = _find_exit(failure, exits) if failure else None
    known = first or next(iter(members), None)
    step, total_steps = _last_step(logs, members)
    finished = finished or sifted.finished
    ending = Ending(
        id=name,
        outcome=FINISHED if finished else UNKNOWN,
        summary="",
        time=next((each.reading.time for each in ([first] if first else []) + [*members] if each.reading.time), None),
        step=step,
        total_steps=total_steps,
        restarts=max(restarts, sifted.restarts),
    )
    if known:
        ending = replace(ending, job=known.job, command=known.command, host=known.host)
        ending = replace(ending, last_op=known.last_op, last_op_s=known.last_op_s)
        pids = {pid for each in exits if each.host == known.host for pid in (each.pid, each.parent) if pid > 1}
        gpus = {gpu for each in exits if each.host == known.host for gpu in each.gpus}
        ending = replace(ending, pids=tuple(sorted(pids)), user=known.user, gpus=tuple(sorted(gpus)))
    if failure:
        return _conclude_failure(
            ending, failure, first, distributed=len(ranks) > 1 or len(members) > 1 or bool(ranks and not members)
        )
    if known and not (finished and len(members) > 1):
        ending = replace(ending, pid=known.pid, rank=known.rank, role=known.role, exit_code=known.reading.exit_code)
    return Conclusion(replace(ending, summary=_describe_without_failure(ending, members, logs)))


def _conclude_failure(ending: Ending, failure: Failure, exit: Exit | None, *, distributed: bool) -> Conclusion:
    cause, kind = failure.cause, kind_named(CAUSES[failure.cause.what])
    assert kind.describe_ending
    blames_rank = cause.what not in (*OF_WHOLE_JOB, *SYMPTOMS)
    ranks = sorted(failure.silent) or ([cause.rank] if blames_rank and cause.rank is not None else [])
    own_exit = exit if not failure.silent else None
    words = kind.describe_ending(Death(failure, own_exit, name_process(cause, own_exit, distributed=distributed)))
    alike = f" {numbered('Rank', failure.alike)} went the same way." if failure.alike else ""
    step = cause.step if ending.step is None else ending.step
    ending = replace(
        ending,
        outcome=kind.name,
        cause=cause.what,
        summary=f"{words.summary}{alike}{_describe_step(step, ending.total_steps)}{_describe_restarts(ending)}",
        time=ending.time or cause.time,
        host=exit.host if exit else ending.host or cause.host,
        pid=exit.pid if exit else cause.pid if blames_rank and not cause.in_worker else None,
        rank=ranks[0] if ranks else None,
        role="loader" if cause.in_worker else exit and exit.role,
        exit_code=exit.reading.exit_code if exit and failure.silent else cause.exit_code,
        signal=signal_name(exit.reading.signal if exit and failure.silent else cause.signal),
        error_type=cause.error_type,
        message=cause.message,
        step=step,
    )
    # A rank that left no traceback is best known by where it last stood.
    place = ending.last_op if ending.last_op_s and (failure.silent or not cause.site) else None
    finding = Finding(
        id=f"{kind.name}:{ending.id}",
        kind=kind.name,
        severity=words.severity,
        since=ending.time or datetime.now(timezone.utc),
        summary=ending.summary,
        evidence=words.evidence,
        advice=words.advice,
        host=ending.host or "",
        pids=(ending.pid,) if ending.pid else (),
        ranks=tuple(ranks),
        gpus=exit.gpus if exit else (),
        site=place.site if place else cause.site,
        code=place.code if place else cause.code,
        ending=ending,
        lines=tuple(dict.fromkeys(each for each in _quote_lines(failure) if each.text))[:_MOST_LINES],
        symptoms=list_symptoms(_others_symptoms(failure)),
    )
    return Conclusion(ending, finding)


def _others_symptoms(failure: Failure) -> list[LogEvent]:
    own = failure.cause.rank
    return [each for each in failure.symptoms if own is None or ranks_of([each]) != {own}]


def _quote_lines(failure: Failure) -> Iterator[LogLine]:
    """Yield the lines of the cause, the last ordinary one before it, and the first of each kind of symptom."""
    yield from (each.line for each in (failure.cause, *failure.support))
    if failure.cause.before:
        yield failure.cause.before
    symptoms = [each for each in _others_symptoms(failure) if each.what in (*SYMPTOMS, *SCHEDULED, "teardown")]
    yield from reversed({each.what: each.line for each in reversed(symptoms)}.values())


def _find_exit(failure: Failure, exits: Sequence[Exit]) -> Exit | None:
    cause = failure.cause
    if cause.what in SCHEDULED:
        return None
    if cause.what in SYMPTOMS and not failure.silent and len(exits) > 1:
        return None
    ranks = failure.silent or {cause.rank} - {None}
    matches = (
        *(each for each in exits if not failure.silent and each.pid == cause.pid and cause.host in (None, each.host)),
        *(each for each in exits if each.rank in ranks and each.role != "launcher"),
    )
    members = [each for each in exits if each.role != "launcher"]
    is_alone = len(members) == 1 and (not ranks or members[0].rank is None)
    # A rank that still runs may only be waiting for the one that failed.
    is_alone = is_alone and bool(members[0].reading.time or members[0].exception or members[0].rank is None)
    return next(iter(matches), members[0] if is_alone else None)


def _last_step(logs: Sequence[LogDigest], members: Sequence[Exit]) -> tuple[int | None, int | None]:
    """Return the last step and the total. A log's count is taken beside a counter only if it continues that."""
    logged = next((log for log in reversed(logs) if log.step is not None), None)
    seen = max((each for each in members if each.step is not None), key=lambda each: each.step or 0, default=None)
    if not seen:
        return (logged.step, logged.total_steps) if logged else (None, None)
    ahead = logged.step - (seen.step or 0) if logged and logged.step is not None else None
    leeway = 1 + _UNSEEN_S / seen.step_s if seen.step_s else 1
    if logged and ahead is not None and (abs(ahead) <= leeway or (seen.total_steps or -1) == logged.total_steps):
        return (seen.step or 0) + max(ahead, 0), seen.total_steps or logged.total_steps
    return seen.step, seen.total_steps


def _describe_step(step: int | None, total: int | None) -> str:
    return "" if step is None else f" The last step seen was {step:,}{f' of {total:,}' if total else ''}."


def _describe_restarts(ending: Ending) -> str:
    return f" It had been restarted {_times(ending.restarts)}." if ending.restarts else ""


def _times(count: int) -> str:
    return "once" if count == 1 else plural(count, "time")


def _describe_without_failure(ending: Ending, members: Sequence[Exit], logs: Sequence[LogDigest]) -> str:
    ranks = [each.rank for each in members if each.rank is not None and (each.world_size or 2) > 1]
    who = capital(numbered("rank", ranks) or (f"PID {members[0].pid}" if members else "the job"))
    after = f"{_describe_step(ending.step, ending.total_steps)}{_describe_restarts(ending)}"
    if ending.outcome == FINISHED and members and all(each.server for each in members):
        return f"{SERVER_STOPPED}{after}"
    if ending.outcome == FINISHED:
        return f"{who} finished.{after}"
    if members:
        unread = "its log shows no failure" if logs else "its output went to no file"
        return f"{who} exited, and it is unknown why: the exit status could not be read, and {unread}.{after}"
    return f"How the job ended is unknown: the log shows no failure, and no finish. It may still run.{after}"
