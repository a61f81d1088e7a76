"""The one rule for an all-clear: there is no finding to worry about, and mltop could see every job that it watched."""

from collections.abc import Iterable, Sequence

from mltop.diagnosis.checks import kind_named
from mltop.diagnosis.gathering import gather_findings, gather_unchecked
from mltop.diagnosis.signals.health import PROGRESS
from mltop.diagnosis.signals.progress import SHORTEST_STANDSTILL_S
from mltop.diagnosis.signals.serving import describe_load, name_server
from mltop.diagnosis.words import NO_JOB, capital, name
from mltop.model.arithmetic import mean
from mltop.model.finding import Finding, Unchecked, Verdict
from mltop.model.hosts import host_ranges
from mltop.model.process import Process
from mltop.model.rank_groups import RankGroup, group_ranks
from mltop.model.snapshot import Round
from mltop.model.step_time import median_step_s, step_time
from mltop.model.units import duration, percent, plural


def decide(
    findings: Sequence[Finding], unchecked: Sequence[Unchecked], doubts: Sequence[str], grounds: Sequence[str]
) -> Verdict:
    """Return the verdict. `grounds` has a sentence on what was seen of each job."""
    doubts = tuple(dict.fromkeys([*doubts, *find_doubts(findings, unchecked)]))
    if any(each.severity != "info" for each in findings):
        return Verdict(state="problem", doubts=doubts)
    if doubts or not grounds:
        return Verdict(state="unknown", doubts=doubts or (NO_JOB,))
    return Verdict(state="clear", grounds=tuple(grounds))


def find_doubts(findings: Sequence[Finding], unchecked: Sequence[Unchecked]) -> list[str]:
    """Return the reasons why the lack of a problem would prove nothing."""
    unsure = (each.summary for each in findings if each.severity == "info" and kind_named(each.kind).info_is_doubt)
    unseen = (each.reason for each in unchecked if each.kind == PROGRESS or kind_named(each.kind).essential)
    return [*unsure, *unseen]


def unchecked_in_round(snapshots: Round) -> tuple[Unchecked, ...]:
    """Return what the hosts that answer could not check. Nothing shows that the jobs of the others make progress."""
    reached = tuple(each for each in snapshots if each.reached)
    silent = host_ranges(each.host.name for each in snapshots if not each.reached)
    unheard = [Unchecked(PROGRESS, f"{silent} could not be reached.")] if silent else []
    return *unheard, *(gather_unchecked(reached) if reached else ())


def judge_round(snapshots: Round) -> Verdict:
    groups = group_ranks(snapshots, whole_servers=True)
    return decide(
        gather_findings(snapshots),
        unchecked_in_round(snapshots),
        [],
        [*map(_describe_group, groups), *(end.summary for each in snapshots for end in each.endings)],
    )


def _describe_group(group: RankGroup) -> str:
    processes, members = group.processes, group.members
    profiles = [each.profile for each in processes if each.profile]
    where = f" on {host_ranges(each.host for each in members)}" if members[0].snapshot.remote else ""
    window_s = min((each.window_s for each in profiles), default=0)
    samples = plural(sum(each.samples for each in profiles), "stack sample")
    step_s = median_step_s(processes)
    seen = f"{_describe_counter(processes, step_s)}{samples} over {duration(round(window_s, 0))}"
    return describe_seen(
        (name_server(processes) if processes[0].server else capital(name(processes))) + where,
        describe_load(processes) if processes[0].server else seen,
        step_time(step_s) if step_s else "",
        (gpu.util_pct for each in members for gpu in each.gpus),
        (each.cpu_pct for each in processes),
    )


def _describe_counter(processes: Sequence[Process], step_s: float | None) -> str:
    """Return `step 12,480 and counting, `, or for how long it has stood if that is longer than a step."""
    if not (progress := next((each.progress for each in processes if each.progress and each.progress.step), None)):
        return ""
    stood_s = progress.unchanged_s or 0
    if step_s and stood_s < max(2 * step_s, SHORTEST_STANDSTILL_S):
        return f"step {progress.step:,} and counting, "
    return f"at step {progress.step:,}{f' for {duration(round(stood_s))}' if stood_s >= 1 else ''}, "


def describe_seen(
    who: str, stacks: str, steps: str, utils: Iterable[float | None], cpus: Iterable[float | None]
) -> str:
    """Return a sentence of what was seen of a job. Its CPU use counts only without a GPU, since waits for one spin."""
    facts = [stacks, *([f"steps of {steps}"] if steps else [])]
    if (util_pct := mean(utils)) is not None:
        facts.append(f"GPU utilization of {percent(util_pct)}")
    elif (cpu_pct := mean(cpus)) is not None:
        facts.append(f"CPU use of {percent(cpu_pct)}")
    return f"{who}: {', '.join(facts)}."
