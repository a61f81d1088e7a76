"""A rank as it is compared with its peers."""

from collections.abc import Sequence
from typing import NamedTuple

from mltop.analysis.findings.device import Device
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
