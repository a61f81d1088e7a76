"""The one rule for an all-clear: there is no finding to worry about, and mltop could see every job that it watched."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from mltop.diagnosis.gathering import gather_findings, gather_unchecked
from mltop.diagnosis.unchecked import NO_JOB
from mltop.diagnosis.words import capital, job_name, name
from mltop.model.arithmetic import mean
from mltop.model.finding import Finding, Unchecked
from mltop.model.hosts import host_ranges
from mltop.model.process import SERVERS, Process
from mltop.model.run import JobRun, Run, shows_damage
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import duration, estimate, percent, plural
from mltop.model.verdict import Verdict
from mltop.recording.account.episodes import gather_episodes
from mltop.recording.account.hosts import describe_absences

# These are unchecked whenever stacks, source lines or a GPU's figures are missing.
_ESSENTIAL_KINDS = ("stalled", "input_bound", "gpu_fault")
# As `info`, these say what a job does and that mltop is not sure of it. Other kinds are then only worth knowing.
_UNSURE_KINDS = ("stalled", "straggler", "input_bound", "checkpoint_bound", "logging_bound", "low_sm_activity")
# A recording holds the findings of a stream, which take this long to come.
_SHORTEST_RECORDED_S = 8
_MOST_UNSEEN_SHARE = 0.25
# A process that came and went, such as a script that only imports PyTorch, is not what the recording is about.
_MINOR_JOB_SHARE = 0.1

Job = list[tuple[Snapshot, Process]]


class _Observations(NamedTuple):
    findings: Sequence[Finding]
    unchecked: Sequence[Unchecked]
    doubts: list[str]  # those that only a round, or only a run, can have
    grounds: list[str]


def judge(watched: Round | Run) -> Verdict:
    """Return the verdict on the last snapshots of some hosts, or on a recorded run."""
    seen = _observe_run(watched) if isinstance(watched, Run) else _observe_round(watched)
    unsure = (each for each in seen.findings if each.severity == "info" and each.kind in _UNSURE_KINDS)
    blind = (each.reason for each in seen.unchecked if each.kind in _ESSENTIAL_KINDS)
    doubts = tuple(dict.fromkeys([*seen.doubts, *(each.summary for each in unsure), *blind]))
    if any(each.severity != "info" for each in seen.findings):
        return Verdict(state="problem", doubts=doubts)
    if doubts or not seen.grounds:
        return Verdict(state="unknown", doubts=doubts or (NO_JOB,))
    return Verdict(state="clear", grounds=tuple(seen.grounds))


def find_jobs(snapshots: Round) -> list[Job]:
    """Return each job's processes with their hosts' snapshots. Servers and evaluators are apart from the workers."""
    jobs: dict[object, Job] = {}
    for snapshot in snapshots:
        for process in snapshot.processes:
            if process.role not in ("launcher", "loader"):
                role = process.role if process.role in SERVERS else None
                jobs.setdefault((process.job or (snapshot.host.name, process.pid), role), []).append(
                    (snapshot, process)
                )
    return list(jobs.values())


def _observe_round(snapshots: Round) -> _Observations:
    reached = tuple(each for each in snapshots if each.reached)
    silent = host_ranges(each.host.name for each in snapshots if not each.reached)
    return _Observations(
        gather_findings(snapshots),
        gather_unchecked(reached) if reached else (),
        [f"{silent} could not be reached."] if silent else [],
        [_live_grounds(job) for job in find_jobs(snapshots)],
    )


def _observe_run(run: Run) -> _Observations:
    absent = [each for each in run.hosts if each.unreached_s >= _MOST_UNSEEN_SHARE * (each.wall_s + each.unreached_s)]
    longest_s = max((job.wall_s for job in run.jobs), default=0)
    jobs = [job for job in run.jobs if job.wall_s >= _MINOR_JOB_SHARE * longest_s]
    doubts = [*describe_absences(absent, reasons=False), *(each for job in jobs for each in _recorded_doubts(job))]
    doubts += filter(shows_damage, run.losses)  # a gap counts by its length
    unchecked = run.unchecked if any(each.wall_s for each in run.hosts) or not run.hosts else ()
    return _Observations(gather_episodes(run), unchecked, doubts, [_recorded_grounds(job) for job in jobs])


def _recorded_doubts(job: JobRun) -> Iterator[str]:
    who, sampled_s, whole_s = job_name(job), _sampled_s(job), job.wall_s
    if whole_s < _SHORTEST_RECORDED_S:
        yield f"{who}: only {duration(whole_s)} were recorded, and findings take {_SHORTEST_RECORDED_S} s to show."
    elif sampled_s < (1 - _MOST_UNSEEN_SHARE) * whole_s:
        yield f"{who}: the recording has stacks for only {_rounded(sampled_s)} of {_rounded(whole_s)}."


def _rounded(seconds: float) -> str:
    return duration(round(seconds, 0))


def _sampled_s(job: JobRun) -> float:
    return job.wall_s * (1 - (job.budget.get("unknown") or 0) / 100)


def _live_grounds(job: Job) -> str:
    members = [process for _, process in job]
    profiles = [each.profile for each in members if each.profile]
    where = f" on {host_ranges(snapshot.host.name for snapshot, _ in job)}" if job[0][0].remote else ""
    used = (gpu for snapshot, each in job for gpu in snapshot.gpus if any(use.index == gpu.index for use in each.gpus))
    window_s = min((each.window_s for each in profiles), default=0)
    return _grounds(
        capital(name(members)) + where,
        f"{plural(sum(each.samples for each in profiles), 'stack sample')} over {_rounded(window_s)}",
        median(steps) if (steps := [each.step_s for each in profiles if each.step_s]) else None,
        (gpu.util_pct for gpu in used),
        (each.cpu_pct for each in members),
    )


def _recorded_grounds(job: JobRun) -> str:
    stacks = f"stack samples over {_rounded(_sampled_s(job))}"
    utils, cpus = (each.util_pct for each in job.members), (each.cpu_pct for each in job.members)
    return _grounds(job_name(job), stacks, job.step_s, utils, cpus)


def _grounds(
    who: str, stacks: str, step_s: float | None, utils: Iterable[float | None], cpus: Iterable[float | None]
) -> str:
    """Return a sentence of what was seen of a job. Its CPU use counts only without a GPU, since waits for one spin."""
    facts = [stacks, *([f"steps of {estimate(step_s)}"] if step_s else [])]
    if (util_pct := mean(utils)) is not None:
        facts.append(f"GPU utilization of {percent(util_pct)}")
    elif (cpu_pct := mean(cpus)) is not None:
        facts.append(f"CPU use of {percent(cpu_pct)}")
    return f"{who}: {', '.join(facts)}."
