"""How many CPU cores a job uses, and how many it has to spare."""

import math

from mltop.diagnosis.context import LocalRanks
from mltop.model.process import Process

STARVED_PCT, THROTTLED_PCT = 42, 50
# A job that fills its cores with its own work loses little by taking turns on them.
_OWN_SHARE = 0.7


def spare_cores(group: LocalRanks, process: Process) -> float | None:
    host = group.host.snapshot.host
    host_pct = group.host.history.host_cpu.mean(lambda pct: pct, group.host.window_s)
    if host_pct is None or not host.cpu_count:
        return None
    if (group.mean(process, "throttled_pct") or 0) >= THROTTLED_PCT:
        return 0
    if any((worker.cpu_wait_pct or 0) >= STARVED_PCT for worker in process.workers):
        return 0
    allowed = allowed_cores(group, process)
    return max(min(allowed - used_cores(group, process), host.cpu_count * (1 - host_pct / 100)), 0)


def fills_its_cores(group: LocalRanks, process: Process) -> bool:
    """Return whether the job itself uses most of the CPU time that the process may have."""
    throttled = (group.mean(process, "throttled_pct") or 0) >= THROTTLED_PCT
    return throttled or used_cores(group, process) >= _OWN_SHARE * allowed_cores(group, process)


def allowed_cores(group: LocalRanks, process: Process) -> float:
    limits = (process.allowed_cpu_count, process.cpu_limit_cores, group.host.snapshot.host.cpu_count)
    return min(filter(None, limits), default=math.inf)


def used_cores(group: LocalRanks, process: Process) -> float:
    """Return how many of the cores that this process may run on the job uses."""
    sharing = (each for each in group.processes if each.allowed_cpus == process.allowed_cpus)
    return sum(group.mean(each, name) or 0 for each in sharing for name in ("cpu_pct", "loaders_cpu_pct")) / 100
