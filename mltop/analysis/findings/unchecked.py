"""What could not be looked for, and why."""

from collections.abc import Iterator, Sequence
from itertools import chain

from mltop.analysis.findings.memory import GROWTH_WATCH_S
from mltop.analysis.findings.past import MEMORY_STEP_S
from mltop.analysis.findings.stalls import SHORTEST_S
from mltop.analysis.findings.team import Scene, Team
from mltop.analysis.findings.words import OTHER_NODES, capital, name
from mltop.model.finding import KINDS, Unchecked
from mltop.model.run import Run
from mltop.model.snapshot import Snapshot
from mltop.model.units import plural, ranges

_Gap = tuple[Sequence[str], str]

_NEED_DEVICE = ("input_bound", "checkpoint_bound", "logging_bound", "recompiling", "host_bound", "stalled")
_NEED_STACKS = (*_NEED_DEVICE, "straggler", "communication_bound")
OF_JOBS = (*_NEED_STACKS, "rank_lost", "cpu_starved", "memory_growth")
_OF_GPUS = ("gpu_fault", "gpu_throttled", "low_sm_activity", "idle_allocation")
_OF_LINKS = ("link_down", "link_errors", "link_degraded", "tcp_fallback")
NO_JOB = "No ML process was found."
_UNLISTED = "The driver does not say which GPU it uses. In a container, share the host's PIDs: --pid=host, hostPID."
_WATCH = "Watch for longer: mltop why"


class Gaps:
    """A team that is waiting for its turn keeps those that it had."""

    def __init__(self) -> None:
        self._of_teams: dict[str, list[_Gap]] = {}

    def find(self, scene: Scene) -> tuple[Unchecked, ...]:
        """One reason for each kind. Hardware that is absent leaves nothing unchecked."""
        known = self._of_teams | {team.key: [*_of_stacks(team), *_of_team(team)] for team in scene.examined}
        self._of_teams = {team.key: known[team.key] for team in scene.teams}
        of_teams = chain(*self._of_teams.values())
        reasons: dict[str, str] = {}
        for kinds, reason in (*_of_host(scene), *of_teams, *_of_time(scene), *_of_gpus(scene), *_of_links(scene)):
            for kind in kinds:
                reasons.setdefault(kind, reason)
        return tuple(Unchecked(kind, reasons[kind]) for kind in KINDS if kind in reasons)


def was_assessed(watched: Snapshot | Run) -> bool:
    """Whether the absence of findings means anything. These two are unchecked when stacks or a driver are missing."""
    return not any(each.kind in ("stalled", "gpu_fault") for each in watched.unchecked)


def _of_host(scene: Scene) -> Iterator[_Gap]:
    snapshot = scene.snapshot
    stacks, processes = snapshot.source("stacks"), snapshot.source("processes")
    if processes and processes.state != "ok":
        yield OF_JOBS, f"Processes cannot be read. {processes.detail}"
    if not scene.teams and not scene.joined:
        yield OF_JOBS, (scene.attached and stacks and stacks.detail) or NO_JOB


def _of_stacks(team: Team) -> Iterator[_Gap]:
    sampled = {process.pid for process, _ in team.sampled}
    if not (unsampled := [each for each in team.members if each.pid not in sampled]):
        return
    if unsampled[0].profile_state == "off":
        stacks = team.scene.snapshot.source("stacks")
        yield _NEED_STACKS, (stacks and stacks.detail) or "Stacks are taken only of the job that is open."
    else:
        detail = unsampled[0].profile_detail or f"Too few samples. {_WATCH}"
        yield _NEED_STACKS, f"{capital(name(unsampled))}: {detail}"


def _of_time(scene: Scene) -> Iterator[_Gap]:
    if scene.teams and any(team.watched_s < SHORTEST_S for team in scene.teams):
        yield ["stalled", "cpu_starved", "idle_allocation"], f"It takes {SHORTEST_S} s of watching. {_WATCH}"
    spans = (series.span_s for (process, _), series in scene.past.memory.items() if process)
    if scene.teams and all(span_s < GROWTH_WATCH_S - 2 * MEMORY_STEP_S for span_s in spans):
        yield ["memory_growth"], f"It takes {GROWTH_WATCH_S} s of watching: mltop why --duration {GROWTH_WATCH_S}"


def _of_team(team: Team) -> Iterator[_Gap]:
    who, devices = capital(name(team.members)), [device for each in team.members if (device := team.device(each, 10))]
    if any(device.idle_pct is None for device in devices):
        details = (gpu.detail for each in devices for gpu in each.gpus if gpu.detail)
        detail = _why_no_gpus(team.scene) or next(details, "" if devices[0].gpus else _UNLISTED)
        kinds = (*_NEED_DEVICE, "low_sm_activity", *(("straggler", "communication_bound") * team.distributed))
        yield kinds, f"{who}: it is unknown how busy the GPU is. {detail}".strip()
    elif len(team.members) > 1 and any(device.assumed for device in devices):
        yield ["straggler"], f"{who}: a slower GPU cannot be traced to its rank. {_UNLISTED}"
    standing = [each for each, profile in team.sampled if profile.unchanged_s >= SHORTEST_S]
    if any(team.gpu_works(each, SHORTEST_S) is None for each in standing):
        yield ["stalled"], f"{who}: the GPU's figures do not tell whether this job's kernels work."
    if team.unwatched_count:
        others = plural(team.unwatched_count, "other rank")
        yield ["straggler", "communication_bound"], f"{who}: --pid, --user or --gpu leaves out {others} on this host."
    elif team.distributed and team.is_pipeline:
        yield ["straggler", "communication_bound"], f"{who}: pipeline stages differ, and wait unequally by design."
    elif team.remote_count and not team.scene.joined:
        elsewhere = plural(team.remote_count, "rank")
        yield ["straggler", "rank_lost"], f"The job has {elsewhere} on other nodes. {OTHER_NODES}"
    if team.distributed and (hidden := next((each for each in team.members if each.tcp_detail), None)):
        yield ["tcp_fallback"], f"{who}: {hidden.tcp_detail}"
    if team.watched_s >= SHORTEST_S and all(team.mean(each, "starved_pct") is None for each in team.members):
        yield ["cpu_starved"], "This kernel does not count the time that processes wait for a core."


def _why_no_gpus(scene: Scene) -> str | None:
    """A missing driver library means a host without GPUs, unless a process is using one."""
    if not scene.snapshot.gpus and any(each.on_gpu for each in scene.snapshot.processes):
        nvml = scene.snapshot.source("nvml")
        return (nvml and nvml.detail) or "The driver shows no GPU."
    return scene.blind_driver


def _of_gpus(scene: Scene) -> Iterator[_Gap]:
    if detail := _why_no_gpus(scene):
        yield _OF_GPUS, detail
    used = [
        gpu for gpu in scene.snapshot.gpus if gpu.state == "ok" and (gpu.index in scene.users or gpu.unresolved_pids)
    ]
    if blind := [gpu for gpu in used if gpu.sm_active_pct is None and not gpu.instances]:
        detail = blind[0].activity_detail or "Its SM activity is not known yet."
        yield ["low_sm_activity"], f"GPU {ranges(gpu.index for gpu in blind)}: {detail}"


def _of_links(scene: Scene) -> Iterator[_Gap]:
    rdma = scene.snapshot.source("rdma")
    if rdma and rdma.state not in ("ok", "unavailable"):
        yield _OF_LINKS, rdma.detail or rdma.state
    ports = [link for link in scene.snapshot.links if link.rdma and link.state == "up"]
    if unread := next((port for port in ports if port.error_growth is None), None):
        yield ["link_errors"], f"{unread.name}: {unread.detail or 'Its error counters have not been read twice yet.'}"
    if uncounted := next((port for port in ports if port.tx_bytes is None), None):
        yield ["tcp_fallback"], f"{uncounted.name}: {uncounted.detail or 'Its traffic is unknown.'}"
