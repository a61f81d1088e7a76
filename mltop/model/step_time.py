"""The time of a step: exact from the job's own counter, or marked as an estimate."""

from collections.abc import Sequence
from statistics import median, median_low

from mltop.model.process import Process
from mltop.model.profile import Profile
from mltop.model.run import JobRun
from mltop.model.units import duration, estimate


class Counted(float):
    """A step time from the job's own counter. Any other number is shown as an estimate."""


def step_time_s(process: Process) -> float | None:
    if not (profile := process.profile) or not profile.step_s:
        return None
    # A recording can have the source `counter` without progress. That counter was only sampled.
    return Counted(profile.step_s) if profile.step_source == "counter" and process.progress else profile.step_s


def median_step_s(ranks: Sequence[Process]) -> float | None:
    """Return the median of the ranks' counted step times, or without any, of their estimates."""
    steps = list(filter(None, map(step_time_s, ranks)))
    counted = [each for each in steps if isinstance(each, Counted)]
    return median_low(counted) if counted else median(steps) if steps else None


def step_time(seconds: float) -> str:
    """Return `5.12 ms` for a counted step time, and `~5 ms` for an estimate."""
    if not isinstance(seconds, Counted):
        return estimate(seconds)
    if seconds >= 99.95:
        return duration(seconds)
    number, unit = (seconds * 1000, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{number:.{(number < 99.95) + (number < 9.995)}f} {unit}"


def step_word(of: Profile | JobRun | None) -> str:
    return "micro-batch" if of and of.step_unit == "microbatch" else "step"


def run_step_time(job: JobRun, seconds: float) -> str:
    """Return one of the job's step times, marked if it is an estimate."""
    return step_time(Counted(seconds) if job.steps_counted else seconds)


def step_range(job: JobRun) -> str:
    """Return `365 ms`, or if its speed changed `158 ms to 597 ms`, with the earlier of the extremes first."""
    times = [each.step_s for each in job.step_periods] or [each for each in (job.step_s,) if each]
    extremes = sorted({min(times), max(times)}, key=times.index) if times else []
    return " to ".join(run_step_time(job, each) for each in extremes)
