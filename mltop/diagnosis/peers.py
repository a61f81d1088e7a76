"""A rank as it is compared with its peers, on this host or across hosts."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mltop.diagnosis.device import Device
from mltop.diagnosis.loading import Loading, explain_loading
from mltop.diagnosis.team import Team
from mltop.model.finding import Evidence
from mltop.model.process import Process
from mltop.model.profile import Op, Profile
from mltop.model.shares import asleep_in_backward, share

NOTABLE_POINTS = 5
# Whether a figure reaches a threshold, which is lower for a finding that stands.
Reaches = Callable[[float, float], bool]


class Rank(NamedTuple):
    process: Process
    profile: Profile | None
    device: Device | None
    host: str
    cpu_pct: float | None
    peer_wait_pct: float  # on a CPU
    blocked_pct: float
    loading: Loading | None


class Verdict(NamedTuple):
    """On the ranks that the others wait for, the worst first."""

    causes: Sequence[Rank]
    severity: str
    reason: str
    advice: str
    evidence: Sequence[Evidence]
    op: Op | None = None


def ranks_of(team: Team) -> list[Rank]:
    profiles = {process.pid: profile for process, profile in team.sampled}

    def rank(process: Process, profile: Profile | None) -> Rank:
        loads = profile and share(profile, "data") >= NOTABLE_POINTS
        return Rank(
            process,
            profile,
            team.device(process),
            team.scene.snapshot.host.name,
            team.mean(process, "cpu_pct"),
            sum(op.pct for op in profile.ops if is_peer_wait(op)) if profile else 0,
            blocked_in_backward(team, process, profile) if profile else 0,
            explain_loading(team, process, profile) if profile and loads else None,
        )

    return [rank(each, profiles.get(each.pid)) for each in team.members]


def is_peer_wait(op: Op) -> bool:
    """On a CPU. DDP waits inside backward, in no code of the user's."""
    return op.phase == "communication" or (op.phase == "backward" and op.source == "rule")


def one_wait(rank: Rank, ranks: Iterable[Rank]) -> float:
    """Rank 0 may be evaluating in code that no rule knows. Then its peers wait once, and not in each step."""
    if rank.process.rank != 0:
        return 0
    profiles = (each.profile for each in ranks if each.profile and each is not rank)
    return min((100 * each.longest_stay_s / each.window_s for each in profiles), default=0)


def blocked_in_backward(team: Team, process: Process, profile: Profile) -> float:
    """On a CPU the training thread runs backward itself, so the time for which it sleeps there is DDP's wait."""
    ready_pct = main_ready_pct(team, process)
    return 0 if ready_pct is None else asleep_in_backward(profile, ready_pct)


def main_ready_pct(team: Team, process: Process) -> float | None:
    """The time for which its main thread runs, or waits for a core."""
    running = team.mean(process, "main_cpu_pct")
    running = team.mean(process, "cpu_pct") if running is None else running
    return None if running is None else running + (team.mean(process, "main_wait_pct") or 0)
