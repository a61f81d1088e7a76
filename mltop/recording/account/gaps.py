"""Gaps: the time in a run that mltop did not see."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta

from msgspec.structs import replace

from mltop.model.process import Process
from mltop.model.profile import TimedStack
from mltop.model.rounds import LEAST_GAP_S, interval_of, time_of
from mltop.model.run import JobRun
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import duration


def with_lost_time(rounds: Iterable[Round], has_lost: Callable[[], bool]) -> Iterator[Round]:
    """Yield the rounds, with the time of the snapshots that are lost before each as unseen.

    `has_lost` tells whether any are. If not, time that no snapshot covers is a step of the clock.
    """
    before: Round = ()
    for now in rounds:
        lost_s = (time_of(now) - time_of(before)).total_seconds() - interval_of(now) if before else 0
        if lost_s > LEAST_GAP_S and has_lost():
            yield tuple(
                replace(each, interval_s=each.interval_s + lost_s, unseen_s=each.unseen_s + lost_s)
                if each.interval_s
                else each
                for each in now
            )
        else:
            yield now
        before = now


def gap_of(snapshot: Snapshot) -> tuple[datetime, datetime]:
    """Return the start and the end of the snapshot's unseen time."""
    return snapshot.time - timedelta(seconds=snapshot.interval_s), snapshot.time - timedelta(seconds=snapshot.seen_s)


def without_samples_in(gap: tuple[datetime, datetime], process: Process, now: datetime) -> Process:
    """Return the process with the gap cut out of its timeline, into which a sampler runs on for a few seconds."""
    start_s, end_s = ((each - now).total_seconds() for each in gap)
    if not (profile := process.profile) or not any(span.start_s < end_s for span in profile.timeline or ()):
        return process
    kept: list[TimedStack] = []
    for span in profile.timeline or ():
        last_s = span.start_s + span.duration_s
        parts = ((span.start_s, min(last_s, start_s)), (max(span.start_s, end_s), last_s))
        kept += (replace(span, start_s=since, duration_s=until - since) for since, until in parts if until > since)
    return replace(process, profile=replace(profile, timeline=tuple(kept)))


def describe_gaps(job: JobRun) -> str:
    """Return a sentence on the job's unseen time. Empty if there is none."""
    unseen, whole = duration(round(job.unseen_s)), duration(round(job.wall_s))
    return f"mltop did not see {unseen} of {whole}. Phases and ops cover only the rest." if job.unseen_s else ""
