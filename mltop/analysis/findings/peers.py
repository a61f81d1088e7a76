"""A rank as it is compared with its peers."""

from collections.abc import Sequence
from typing import NamedTuple

from mltop.analysis.findings.device import Device
from mltop.analysis.findings.shares import share
from mltop.analysis.findings.team import Team
from mltop.model.process import Process
from mltop.model.profile import Profile


class Rank(NamedTuple):
    process: Process
    profile: Profile | None
    device: Device | None


def one_wait(rank: Rank, peers: Sequence[Rank]) -> float:
    """Rank 0 may be evaluating in code that no rule knows. Then its peers wait once, and not in each step."""
    stays = [100 * each.profile.longest_stay_s / each.profile.window_s for each in peers if each.profile]
    return min(stays, default=0) if rank.process.rank == 0 else 0


def blocked_in_backward(team: Team, process: Process, profile: Profile) -> float:
    """On a CPU the training thread runs backward itself, so the time for which it sleeps there is DDP's wait."""
    running = team.mean(process, "main_cpu_pct")
    running = team.mean(process, "cpu_pct") if running is None else running
    if running is None:
        return 0
    waiting = sum(op.pct for op in profile.ops if op.phase == "backward" and op.source == "rule")
    return max(
        waiting - max(running + (team.mean(process, "main_wait_pct") or 0) - share(profile, "forward", "optimizer"), 0),
        0,
    )
