"""`cpu_starved`, and whether a job has cores to spare."""

import math
from collections.abc import Iterator

from mltop.diagnosis.device import BUSY_PCT, figure
from mltop.diagnosis.team import SHORTEST_WINDOW_S, Suspect, Team
from mltop.diagnosis.words import subject
from mltop.model.arithmetic import mean
from mltop.model.process import Process

_STARVED_PCT, _SMOTHERED_PCT, _THROTTLED_PCT = 42, 65, 50
# A job that fills its cores with its own work loses little by taking turns on them.
_OWN_SHARE = 0.7


def spare_cores(team: Team, process: Process) -> float | None:
    host = team.scene.snapshot.host
    host_pct = team.scene.past.host_cpu.mean(lambda pct: pct, team.scene.window_s)
    if host_pct is None or not host.cpu_count:
        return None
    if (team.mean(process, "throttled_pct") or 0) >= _THROTTLED_PCT:
        return 0
    if any((worker.cpu_wait_pct or 0) >= _STARVED_PCT for worker in process.workers):
        return 0
    allowed = min(process.allowed_cpu_count or host.cpu_count, process.cpu_limit_cores or host.cpu_count)
    return max(min(allowed - _own_cores(team, process), host.cpu_count * (1 - host_pct / 100)), 0)


def fills_its_cores(team: Team, process: Process) -> bool:
    """Whether the job itself uses most of the CPU time that the process may have."""
    limits = (process.allowed_cpu_count, process.cpu_limit_cores, team.scene.snapshot.host.cpu_count)
    allowed = min(filter(None, limits), default=math.inf)
    throttled = (team.mean(process, "throttled_pct") or 0) >= _THROTTLED_PCT
    return throttled or _own_cores(team, process) >= _OWN_SHARE * allowed


def check_cpu_starved(team: Team) -> Iterator[Suspect]:
    if team.watched_s < SHORTEST_WINDOW_S:
        return
    exposed = [each for each in team.members if _needs_its_core(team, each)]
    throttled = [
        each
        for each in exposed
        if team.reaches("cpu_starved", team.mean(each, "throttled_pct") or 0, _THROTTLED_PCT) and each.cpu_limit_cores
    ]
    starved = [each for each in exposed if team.reaches("cpu_starved", _usual_wait(team, each), _STARVED_PCT)]
    if not (causes := throttled or starved):
        return
    first = causes[0]
    wait_pct = mean(team.mean(each, "starved_pct") for each in causes)
    own, allowed, device = _own_cores(team, first), first.allowed_cpu_count, team.device(first)
    throttled_pct = team.mean(first, "throttled_pct")
    evidence = [
        *figure("time waiting for a core", wait_pct, "pct"),
        *figure("periods throttled", throttled_pct, "pct"),
        *figure("CPU quota", first.cpu_limit_cores, "cores"),
        *figure("CPUs allowed", allowed, "cores"),
        *figure("used by the job", own, "cores"),
        *(device.evidence() if device else ()),
    ]
    severity = "warning"
    if throttled:
        summary = (
            f"{subject(causes, 'is', 'are')} throttled: the cgroup's CPU quota of {first.cpu_limit_cores:g} "
            f"{'core' if first.cpu_limit_cores == 1 else 'cores'} runs out in {throttled_pct:.0f}% of its periods."
        )
        advice = (
            "Raise the container's CPU limit, or run fewer threads and loader workers: libraries count the host's "
            "cores, not the quota, unless OMP_NUM_THREADS is set."
        )
    else:
        summary = f"{subject(causes, 'waits', 'wait')} for a CPU core {wait_pct:.0f}% of the time."
        cpus = f"CPU{'s' * (allowed != 1)} {first.allowed_cpus}" if first.allowed_cpus else "its CPUs"
        pinned = bool(allowed and allowed < (team.scene.snapshot.host.cpu_count or 0))
        more = "Allow it more CPUs (taskset, or --cpus-per-task under Slurm)" if pinned else "Give it more CPUs"
        if fills_its_cores(team, first):
            severity = "warning" if (wait_pct or 0) >= _SMOTHERED_PCT else "info"
            advice = f"The job's own threads and workers fill {cpus}. {more}, or lower OMP_NUM_THREADS or num_workers."
        else:
            advice = f"Other processes compete for {cpus}: `top` names them. {more}, or move those elsewhere."
    yield team.suspect("cpu_starved", severity, summary, advice, evidence, causes, seen_s=team.watched_s)


def _usual_wait(team: Team, process: Process) -> float:
    series = team.scene.past.processes[process.key]
    return series.median(lambda moment: moment.starved_pct, team.scene.window_s) or 0


def _needs_its_core(team: Team, process: Process) -> bool:
    """A host that only spins while its GPU is busy loses nothing by waiting."""
    device = team.device(process, team.scene.window_s)
    return device is None or (device.idle_pct is not None and device.idle_pct > 100 - BUSY_PCT)


def _own_cores(team: Team, process: Process) -> float:
    """What the job uses of the CPUs that this process may run on."""
    sharing = (each for each in team.members if each.allowed_cpus == process.allowed_cpus)
    return sum(team.mean(each, name) or 0 for each in sharing for name in ("cpu_pct", "loaders_cpu_pct")) / 100
