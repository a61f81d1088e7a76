"""Whether a process whose stack does not change is working, waiting for work, or stuck."""

import re
from operator import attrgetter

from mltop.analysis.findings.device import IDLE_PCT
from mltop.analysis.findings.shares import share
from mltop.analysis.findings.team import Team
from mltop.model.process import Process
from mltop.model.profile import Op

# Where a rank waits for its peers. DDP does so in backward, and a GPU job wherever it waits for its device.
PEER_WAITS = ("communication", "sync", "transfer", "backward")
_HOST_WORK = ("compile", "checkpoint", "data", "logging")
_WORKING_CPU_PCT, _WORKING_CHILDREN_PCT = 5, 20
_WORKING_IO_BYTES_PER_S = 200e3  # above heartbeats and experiment trackers
_WORKING_MEMORY_BYTES = 16 * 2**20
_MOSTLY_PCT = 90
_SPIN = re.compile(r"(pass|continue)\b|while\b[^(#]*(#|$)")
_PROMPT = re.compile(r"(?<![\w.])input\(|\bstdin\b|\binteract\(")
_SLEEP = re.compile(r"\bsleep\(")
_TRAINING_NAME = re.compile(r"(?i)train|step|fit\b|epoch")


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
    spins = op is not None and bool(_SPIN.match(op.code or ""))
    computes = not spins and cpu_pct + (team.mean(process, "starved_pct", seconds) or 0) >= _WORKING_CPU_PCT
    if device is None:
        return computes
    if device.works is not False:
        return device.works
    # A wait for the GPU spins, and so does a thread of NCCL's. CPU time is work only where neither explains it.
    gpu_idle = device.util_pct is not None and device.util_pct < IDLE_PCT
    if op and op.phase in _HOST_WORK:
        return computes
    return computes and gpu_idle and not waits and not team.distributed


def is_idle(team: Team, process: Process) -> bool:
    """It waits for work or for its user, as a server or a notebook does."""
    profile, op = process.profile, current_op(process)
    if profile is None or op is None:
        return False
    if share(profile, "idle") >= _MOSTLY_PCT or (op.phase == "idle" and op.pct >= _MOSTLY_PCT / 2):
        return True
    if op.phase != "other" or op.pct < _MOSTLY_PCT / 2 or team.distributed:
        return False
    if _PROMPT.search(op.code or "") or process.pid in team.scene.parents:
        return True
    device = team.device(process)
    if team.lifelong(process).trains or process.workers or (device and (device.util_pct or 0) >= IDLE_PCT):
        return False
    frames = (profile.frames[index] for stack in profile.stacks[:1] for index in stack.frames)
    own = [frame for frame in frames if not frame.library and not frame.file.startswith("<")]
    if any(_TRAINING_NAME.search(frame.name) for frame in own):
        return False
    # Without code of the user's, it is a prompt or a pool's worker.
    return not own or (device is not None and bool(_SLEEP.search(op.code or "")))
