"""Whether a process whose stack does not change is working, waiting for work, or stuck."""

import re
from operator import attrgetter

from mltop.diagnosis.device import IDLE_PCT
from mltop.diagnosis.team import Scene, Team
from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.shares import MODEL, is_hook, share
from mltop.model.source_code import POLLING_LINE, without_comment

# Where a rank waits for its peers. DDP does so in backward, and a GPU job wherever it waits for its device.
PEER_WAITS = ("communication", "sync", "transfer", "backward")
_HOST_WORK = ("compile", "checkpoint", "data", "logging")
_WORKING_CPU_PCT, _WORKING_CHILDREN_PCT = 5, 20
_WORKING_IO_BYTES_PER_S = 200e3  # above heartbeats and experiment trackers
_WORKING_MEMORY_BYTES = 16 * 2**20
_MOSTLY_PCT = 90
_TIMED = re.compile(r"time\b|sleep|clock|perf_counter|monotonic|\bnow\b")
_PROMPT = re.compile(r"(?<![\w.])input\(|\bstdin\b|\binteract\(")
_SLEEP = re.compile(r"\bsleep\(")


def current_op(process: Process) -> Op | None:
    return process.profile.current_op if process.profile and process.profile_state == "ok" else None


def works(team: Team, process: Process, seconds: float) -> bool | None:
    """Whether anything besides its stack has shown work in that time. None where that cannot be told."""
    op, device = current_op(process), team.device(process, seconds)
    memory = team.scene.past.processes[process.key].known(attrgetter("memory_bytes"), seconds)
    waits = op is not None and op.phase in PEER_WAITS
    if (team.mean(process, "io_bytes_per_s", seconds) or 0) >= _WORKING_IO_BYTES_PER_S:
        return True
    if not waits and (team.mean(process, "children_cpu_pct", seconds) or 0) >= _WORKING_CHILDREN_PCT:
        return True
    if not waits and memory and max(memory) - min(memory) >= _WORKING_MEMORY_BYTES:
        return True
    if (cpu_pct := team.mean(process, "cpu_pct", seconds)) is None:
        return None
    computes = not _spins(process) and cpu_pct + (team.mean(process, "starved_pct", seconds) or 0) >= _WORKING_CPU_PCT
    if device is None:
        return computes
    gpu_works = team.gpu_works(process, seconds)
    may_wait_for_gpu = op is None or (op.phase in (*PEER_WAITS, *MODEL) and not is_hook(op))
    if gpu_works or (gpu_works is None and may_wait_for_gpu):
        return gpu_works
    # A wait for the GPU spins, and so does a thread of NCCL's. CPU time is work only where neither explains it.
    gpu_idle = device.util_pct is not None and device.util_pct < IDLE_PCT
    if op and op.phase in _HOST_WORK:
        return computes
    if computes and gpu_works is None:
        return None
    return computes and gpu_idle and not waits and not team.distributed


def _spins(process: Process) -> bool:
    """In a loop that only tests a condition. One that watches the clock ends by itself."""
    if not (process.profile and (op := current_op(process))) or op.phase != "other":
        return False
    lines = [without_comment(each.code or "") for each in (op, *process.profile.ops) if each.pct >= 10 or each is op]
    return bool(POLLING_LINE.match(lines[0])) and not any(map(_TIMED.search, lines))


def is_idle(team: Team, process: Process) -> bool:
    """It waits for work or for its user, as a server or a notebook does."""
    profile, op = process.profile, current_op(process)
    if profile is None or op is None:
        return False
    if is_orphan(team.scene, process):
        return True
    supervises = process.pid in team.scene.parents and not team.distributed
    if share(profile, "idle") >= _MOSTLY_PCT or (op.phase == "idle" and op.pct >= _MOSTLY_PCT / 2):
        return supervises or not profile.in_training
    if op.phase != "other" or op.pct < _MOSTLY_PCT / 2 or team.distributed:
        return False
    if _PROMPT.search(op.code or "") or supervises:
        return True
    device = team.device(process)
    if _has_trained(team, process) or (device and (device.util_pct or 0) >= IDLE_PCT):
        return False
    frames = (profile.frames[index] for stack in profile.stacks[:1] for index in stack.frames)
    # Without code of the user's, it is a prompt or a pool's worker.
    return all(frame.library or frame.file.startswith("<") for frame in frames) or bool(
        device and sleeps(team, process)
    )


def sleeps(team: Team, process: Process) -> bool:
    """By its own choice, and with no sign of training."""
    op = current_op(process)
    return bool(op and _SLEEP.search(op.code or "") and not team.distributed and not _has_trained(team, process))


def is_orphan(scene: Scene, process: Process) -> bool:
    """A helper whose parent has died."""
    if process.ppid in scene.pids:
        return False
    if process.role == "loader":
        return True
    frames = process.profile.frames if process.profile else ()
    helper = any(frame.file.endswith("multiprocessing/process.py") and "_bootstrap" in frame.name for frame in frames)
    return helper and process.ppid == 1 and process.rank is None and (process.cpu_pct or 0) < _WORKING_CPU_PCT


def _has_trained(team: Team, process: Process) -> bool:
    return bool(team.lifelong(process).trains or process.workers or (process.profile and process.profile.in_training))
