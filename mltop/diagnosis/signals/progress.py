"""Tells whether a process whose stack does not change is working, waiting for work, or stuck."""

import re
from collections.abc import Iterator, Sequence
from operator import attrgetter

from mltop.diagnosis.candidate import figure
from mltop.diagnosis.context import HostContext, LocalRanks
from mltop.diagnosis.gpu_usage import mean_usage
from mltop.model.arithmetic import mean
from mltop.model.finding import Evidence
from mltop.model.gpu import IDLE_PCT
from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.shares import MODEL, is_hook, share
from mltop.model.source_code import POLLING_LINE, without_comment

SHORTEST_STANDSTILL_S, SHORTEST_STALL_S = 3, 4
SETTLING_S = 1.5  # figures lag behind the stacks
# Where a rank waits for its peers. DDP does so in backward, and a GPU job wherever it waits for its device.
PEER_WAITS = ("communication", "sync", "transfer", "backward")
_HOST_WORK = ("compile", "checkpoint", "data", "logging")
_WORKING_CPU_PCT, _WORKING_CHILDREN_PCT = 5, 20
_WORKING_IO_BYTES_PER_S = 200e3  # above heartbeats and experiment trackers
_WORKING_RDMA_BYTES_PER_S = 10e6
_WORKING_MEMORY_BYTES = 16 * 2**20
_MOSTLY_PCT, _NOTABLE_PCT = 90, 10
_TIMED = re.compile(r"time\b|sleep|clock|perf_counter|monotonic|\bnow\b")
_PROMPT = re.compile(r"(?<![\w.])input\(|\bstdin\b|\binteract\(")
_SLEEP = re.compile(r"\bsleep\(")


def current_op(process: Process) -> Op | None:
    return process.profile.current_op if process.profile and process.profile_state == "ok" else None


def worker_op(process: Process) -> Op | None:
    """Return the op of a loader worker that is in the user's code, and not waiting for work."""
    ops = (current_op(worker) for worker in process.workers)
    return next((op for op in ops if op and op.phase != "idle" and op.site), None)


def stopped_for_s(group: LocalRanks, process: Process) -> float:
    return group.series(process).true_for_s(lambda sample: sample.stopped)


def standstill_s(group: LocalRanks, processes: Sequence[Process]) -> float | None:
    """Return for how long none of them has moved or shown work, or None if that is under 3 s."""
    unchanged = [each.profile.unchanged_s for each in processes if each.profile and current_op(each)]
    still_s = min(unchanged, default=min(group.watched_s, group.host.window_s))
    still_s = min(still_s, *map(group.stepped_s, processes))
    if not has_lasted(still_s, SHORTEST_STANDSTILL_S, group.watched_s, group.host.window_s):
        return None
    seconds = _settled_s(still_s, group.host.window_s)
    if any((group.port_rate(port, seconds) or 0) >= _WORKING_RDMA_BYTES_PER_S for port in group.ports):
        return None
    still = (works(group, each, seconds) is False or gpu_work_unknown(group, each, still_s) for each in processes)
    return still_s if all(still) else None


def standing_step(process: Process) -> int | None:
    """Return the step at which its counter stands, or None if it has none or that moves."""
    progress = process.progress
    return progress.step if progress and (progress.unchanged_s or 0) >= SHORTEST_STANDSTILL_S - SETTLING_S else None


def has_lasted(still_s: float | None, least_s: float, watched_s: float, window_s: float) -> bool:
    """Return whether a standstill is that long, and the history of figures is long enough to back it."""
    return still_s is not None and still_s >= least_s and watched_s >= min(least_s, _settled_s(still_s, window_s))


def _settled_s(still_s: float, window_s: float) -> float:
    """Return how many of the last seconds have figures that fall wholly into the standstill."""
    return min(still_s, window_s) - SETTLING_S


def gpu_work_unknown(group: LocalRanks, process: Process, still_s: float) -> bool:
    """Return whether the process may be waiting for its GPU, while no figure tells if that GPU is doing its work."""
    seconds = _settled_s(still_s, group.host.window_s)
    return process.on_gpu and current_op(process) is not None and works(group, process, seconds) is None


def standstill_evidence(group: LocalRanks, processes: Sequence[Process], still_s: float) -> Iterator[Evidence]:
    seconds = _settled_s(still_s, group.host.window_s)
    yield from figure("stacks unchanged for" if any(map(current_op, processes)) else "no work for", still_s, "s")
    yield from figure("CPU use", mean(group.mean(each, "cpu_pct", seconds) for each in processes), "pct")
    if usages := [usage for each in processes if (usage := group.gpu_usage(each, seconds))]:
        yield from mean_usage(usages).evidence()
    yield from figure("RDMA traffic", mean(group.port_rate(port, seconds) for port in group.ports), "bytes_per_s")


def works(group: LocalRanks, process: Process, seconds: float) -> bool | None:
    """Return whether anything besides its stack has shown work in that time, or None if that cannot be told."""
    op, gpu = current_op(process), group.gpu_usage(process, seconds)
    memory = group.series(process).known(attrgetter("memory_bytes"), seconds)
    waits = op is not None and op.phase in PEER_WAITS
    if (group.mean(process, "io_bytes_per_s", seconds) or 0) >= _WORKING_IO_BYTES_PER_S:
        return True
    if not waits and (group.mean(process, "children_cpu_pct", seconds) or 0) >= _WORKING_CHILDREN_PCT:
        return True
    if not waits and memory and max(memory) - min(memory) >= _WORKING_MEMORY_BYTES:
        return True
    if (cpu_pct := group.mean(process, "cpu_pct", seconds)) is None:
        return None
    computes = not _polls(process) and cpu_pct + (group.mean(process, "starved_pct", seconds) or 0) >= _WORKING_CPU_PCT
    if gpu is None:
        return computes
    gpu_works = group.gpu_works(process, seconds)
    may_wait_for_gpu = op is None or (op.phase in (*PEER_WAITS, *MODEL) and not is_hook(op))
    if gpu_works or (gpu_works is None and may_wait_for_gpu):
        return gpu_works
    # A wait for the GPU spins, and so does a thread of NCCL's. CPU time is work only where neither explains it.
    gpu_idle = gpu.util_pct is not None and gpu.util_pct < IDLE_PCT
    if op and op.phase in _HOST_WORK:
        return computes
    if computes and gpu_works is None:
        return None
    return computes and gpu_idle and not waits and not group.distributed


def _polls(process: Process) -> bool:
    """Return whether it spins in a loop that only tests a condition. One that watches the clock ends by itself."""
    if not (process.profile and (op := current_op(process))) or op.phase != "other":
        return False
    ops = (op, *(each for each in process.profile.ops if each.pct >= _NOTABLE_PCT))
    lines = [without_comment(each.code or "") for each in ops]
    return bool(POLLING_LINE.match(lines[0])) and not any(map(_TIMED.search, lines))


def is_idle(group: LocalRanks, process: Process) -> bool:
    """Return whether it waits for work or for its user, as a server or a notebook does."""
    profile, op = process.profile, current_op(process)
    if profile is None or op is None:
        return False
    if is_orphan(group.host, process):
        return True
    supervises = process.pid in group.host.parent_pids and not group.distributed
    if share(profile, "idle") >= _MOSTLY_PCT or (op.phase == "idle" and op.pct >= _MOSTLY_PCT / 2):
        return supervises or not profile.in_training
    if op.phase != "other" or op.pct < _MOSTLY_PCT / 2 or group.distributed:
        return False
    if _PROMPT.search(op.code or "") or supervises:
        return True
    gpu = group.gpu_usage(process)
    if _has_trained(group, process) or (gpu and (gpu.util_pct or 0) >= IDLE_PCT):
        return False
    frames = (profile.frames[index] for stack in profile.stacks[:1] for index in stack.frames)
    # Without code of the user's, it is a prompt or a pool's worker.
    no_own_code = all(frame.library or frame.file.startswith("<") for frame in frames)
    return no_own_code or bool(gpu and sleeps_by_choice(group, process))


def serves(group: LocalRanks) -> bool:
    """Return whether the ranks wait for requests. A server's first rank does, and the others wait for that rank."""
    idle = [is_idle(group, each) for each in group.processes]
    ops = [current_op(each) for each, waits in zip(group.processes, idle, strict=True) if not waits]
    listening = all(op and op.name.startswith(("broadcast", "recv")) for op in ops)
    return all(idle) or (idle[0] and listening and not any(group.traits(each).trains for each in group.processes))


def sleeps_by_choice(group: LocalRanks, process: Process) -> bool:
    """Return whether it is in a call of `sleep`, with no sign of training."""
    op = current_op(process)
    return bool(op and _SLEEP.search(op.code or "") and not group.distributed and not _has_trained(group, process))


def is_orphan(host: HostContext, process: Process) -> bool:
    """Return whether it is a loader worker or a multiprocessing child whose parent has died."""
    if process.ppid in host.pids:
        return False
    if process.role == "loader":
        return True
    frames = process.profile.frames if process.profile else ()
    child = any(frame.file.endswith("multiprocessing/process.py") and "_bootstrap" in frame.name for frame in frames)
    return child and process.ppid == 1 and process.rank is None and (process.cpu_pct or 0) < _WORKING_CPU_PCT


def _has_trained(group: LocalRanks, process: Process) -> bool:
    return bool(group.traits(process).trains or process.workers or (process.profile and process.profile.in_training))
