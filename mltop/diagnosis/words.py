"""The parts that findings' sentences share."""

from collections.abc import Sequence

from mltop.model.hosts import host_ranges
from mltop.model.process import SERVERS, Process
from mltop.model.profile import Op
from mltop.model.run import JobRun
from mltop.model.units import ranges, short_site

PHASE_WORDS = {
    "data": "data loading",
    "transfer": "copies to or from the GPU",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "compute": "the step",
    "communication": "collectives",
    "sync": "waits for the device",
    "optimizer": "the optimizer",
    "compile": "compilation",
    "checkpoint": "checkpoints",
    "evaluation": "evaluation",
    "logging": "logging",
    "idle": "waiting for work",
    "other": "code outside the model",
}
OTHER_NODES = "To see all of its nodes, run: mltop why --slurm JOBID, or --hosts with their names."
WITH_STACKS = "With its stacks, mltop would name the line too."
_MOST_NAMED = 8


def name(processes: Sequence[Process]) -> str:
    """`rank 3`, `ranks 0-2`, `parameter server 0` or `PID 812`."""
    many = "s" if processes[1:] else ""
    roles = {each.role for each in processes}
    if len(roles) == 1 and (role := roles.pop()) in SERVERS and all(each.rank is not None for each in processes):
        return f"{'parameter server' if role == 'ps' else role}{many} {ranges(each.rank or 0 for each in processes)}"
    if all(each.rank is not None and (each.world_size or 2) > 1 for each in processes):
        return f"rank{many} {ranges(each.rank or 0 for each in processes)}"
    more = f" and {len(processes) - _MOST_NAMED} more" if processes[_MOST_NAMED:] else ""
    return f"PID{many} {ranges(each.pid for each in processes[:_MOST_NAMED])}{more}"


def job_name(job: JobRun) -> str:
    """Return `Ranks 0-7 on node[1-2]` or `PID 812`, for the start of a sentence."""
    ranks = [each.rank for each in job.members if each.rank is not None]
    hosts = host_ranges(each.host for each in job.members if each.host)
    who = f"Ranks {ranges(ranks)}" if ranks[1:] else f"PID {job.members[0].pid}"
    return who + f" ({job.role})" * bool(job.role) + f" on {hosts}" * bool(hosts)


def subject(processes: Sequence[Process], one: str, many: str) -> str:
    """The start of a sentence, with the verb that fits."""
    return f"{capital(name(processes))} {many if processes[1:] else one}"


def their(processes: Sequence[Process]) -> str:
    return "their" if processes[1:] else "its"


def others_wait(count: int, what: str = "it") -> str:
    return f"The other rank waits for {what}." if count == 1 else f"The other {count} ranks wait for {what}."


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def at(op: Op | None) -> str:
    return f" ({short_site(op.site)})" if op and op.site else ""


def inside(op: Op) -> str:
    return f"in {op.name}{at(op)}"
