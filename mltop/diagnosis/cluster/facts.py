"""What a node knows from its past, and a hub needs beside the snapshot to compare ranks across hosts.

These types travel between hosts, so a change to them, `Device`, `Loading` or `Master` may need a new PROTOCOL.
"""

from collections.abc import Iterable, Iterator

from mltop.diagnosis import stalls
from mltop.diagnosis.device import Device
from mltop.diagnosis.loading import Loading
from mltop.diagnosis.peers import main_ready_pct, ranks_of
from mltop.diagnosis.team import Scene, Suspect, Team
from mltop.model.job import Master
from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.record import Record

# Waits for a peer are on a condition variable. Most kernels' names for that contain this.
LOCK_WAIT = "futex"


class RankFacts(Record, frozen=True, kw_only=True, omit_defaults=True):
    pid: int
    team: str
    watched_s: float
    sampled: bool = False
    pipeline: bool = False
    serves: bool = False
    device: Device | None = None  # without its GPUs, which the snapshot has
    gpus: tuple[int, ...] = ()
    cpu_pct: float | None = None
    peer_wait_pct: float = 0
    blocked_pct: float = 0
    loading: Loading | None = None
    step_s: float | None = None
    stopped_s: float = 0
    still_s: float | None = None  # None while it moves or shows work
    gpu_util_pct: float = 0  # just now
    in_worker: Op | None = None
    # What /proc shows of the main thread without the right to attach.
    waits_in: str | None = None
    ready_pct: float | None = None  # running, or waiting for a core
    asleep_pct: float | None = None  # on anything but a lock


class Facts(Record, frozen=True):
    ranks: tuple[RankFacts, ...] = ()
    teams: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (msgspec copies it); by finding, those that it slows down
    masters: dict[str, Master] = {}  # noqa: RUF012 (likewise); by job


def gather_facts(scene: Scene, suspects: Iterable[Suspect]) -> Facts:
    ranks = tuple(facts for team in scene.teams for facts in _of_team(team))
    return Facts(ranks, {each.finding.id: tuple(each.teams) for each in suspects})


def _of_team(team: Team) -> Iterator[RankFacts]:
    pipeline, serves, watched_s = team.is_pipeline, stalls.serves(team), team.watched_s
    for rank in ranks_of(team):
        process, stand = rank.process, stalls.stand_of(team, rank.process)
        yield RankFacts(
            pid=process.pid,
            team=team.key,
            watched_s=watched_s,
            sampled=rank.profile is not None,
            pipeline=pipeline,
            serves=serves and not team.lifelong(process).trains,
            device=rank.device and rank.device._replace(gpus=()),
            gpus=tuple(gpu.index for gpu in rank.device.gpus) if rank.device else (),
            cpu_pct=rank.cpu_pct,
            peer_wait_pct=rank.peer_wait_pct,
            blocked_pct=rank.blocked_pct,
            loading=rank.loading,
            step_s=team.lifelong(process).step_s,
            stopped_s=stalls.stopped_for_s(team, process),
            still_s=stalls.standstill_s(team, [process], stalls.LOST_S),
            gpu_util_pct=stand.gpu_util_pct,
            in_worker=stalls.stuck_worker(process),
            waits_in=stand.waits_in,
            ready_pct=main_ready_pct(team, process),
            asleep_pct=_asleep_pct(team, process),
        )


def _asleep_pct(team: Team, process: Process) -> float | None:
    return team.scene.past.processes[process.key].mean(
        lambda moment: (
            None if moment.waits_in is None else 100 * bool(moment.waits_in and LOCK_WAIT not in moment.waits_in)
        ),
        team.scene.window_s,
    )
