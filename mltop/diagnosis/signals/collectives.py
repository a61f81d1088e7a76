"""A rank's waits for its peers, as its own host can measure them."""

from mltop.diagnosis.context import LocalRanks
from mltop.model.process import Process
from mltop.model.profile import Op, Profile
from mltop.model.shares import asleep_in_backward


def is_peer_wait(op: Op) -> bool:
    """Return whether a CPU job waits for its peers in that op. DDP does so in backward, in no code of the user's."""
    return op.phase == "communication" or (op.phase == "backward" and op.source == "rule")


def backward_wait_pct(group: LocalRanks, process: Process, profile: Profile) -> float:
    """Return DDP's wait on a CPU. The training thread runs backward itself, so this is the time it sleeps there."""
    pct = runnable_pct(group, process)
    return 0 if pct is None else asleep_in_backward(profile, pct)


def runnable_pct(group: LocalRanks, process: Process) -> float | None:
    """Return the share of time for which its main thread runs, or waits for a core."""
    running = group.mean(process, "main_cpu_pct")
    running = group.mean(process, "cpu_pct") if running is None else running
    return None if running is None else running + (group.mean(process, "main_wait_pct") or 0)
