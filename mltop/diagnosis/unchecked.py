"""What could not be looked for, and why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from mltop.diagnosis.activity import is_idle
from mltop.diagnosis.device import BUSY_PCT
from mltop.diagnosis.memory import GROWTH_WATCH_S
from mltop.diagnosis.past import MEMORY_STEP_S
from mltop.diagnosis.stalls import SHORTEST_S, serves, standstill_s
from mltop.diagnosis.team import Scene, Suspect, Team
from mltop.diagnosis.words import OTHER_NODES, capital, inside, name
from mltop.model.finding import KINDS, Unchecked
from mltop.model.process import Process
from mltop.model.profile import NO_FRAMES, Op, Profile
from mltop.model.shares import by_site, share
from mltop.model.units import duration, numbered, plural, said_of, short_site

_Gap = tuple[Sequence[str], str]

_NEED_DEVICE = ("input_bound", "checkpoint_bound", "logging_bound", "recompiling", "host_bound", "stalled")
_NEED_STACKS = (*_NEED_DEVICE, "straggler", "communication_bound")
_NEED_LINES = ("input_bound", "checkpoint_bound", "logging_bound")
OF_JOBS = (*_NEED_STACKS, "rank_lost", "cpu_starved", "memory_growth")
_OF_GPUS = ("gpu_fault", "gpu_throttled", "low_sm_activity", "idle_allocation")
_OF_LINKS = ("link_down", "link_errors", "link_degraded", "tcp_fallback")
NO_JOB = "No ML process was found."
_UNLISTED = "The driver does not say which GPU it uses. In a container, share the host's PIDs: --pid=host, hostPID."
_WATCH = "mltop why watches for 10 s by default."
_NO_FRAMES = "frames that py-spy cannot read, as from a path that is not UTF-8, or outside Python"
_UNEXPLAINED_PCT, _MOSTLY_PCT = 25, 75


class Gaps:
    """A team that is waiting for its turn keeps those that it had."""

    def __init__(self) -> None:
        self._of_teams: dict[str, list[_Gap]] = {}

    def find(self, scene: Scene, suspects: Sequence[Suspect], exited: Sequence[Process]) -> tuple[Unchecked, ...]:
        """Return one reason for each kind. What has been found was checked, and absent hardware leaves no gap."""
        known = self._of_teams | {team.key: _of_job(team) for team in scene.examined}
        self._of_teams = {team.key: known[team.key] for team in scene.teams}
        found = {(each.finding.kind, team) for each in suspects for team in (None, *each.teams)}
        sources = [
            (None, _of_host(scene, exited)),
            *self._of_teams.items(),
            (None, _of_hardware_and_time(scene)),
        ]
        reasons: defaultdict[str, dict[str | None, str]] = defaultdict(dict)
        for team, gaps in sources:
            for kind, reason in ((kind, reason) for kinds, reason in gaps for kind in kinds):
                if (kind, team) not in found:
                    reasons[kind].setdefault(team, reason)
        return tuple(Unchecked(kind, _first_reason(reasons[kind])) for kind in KINDS if kind in reasons)


def _first_reason(by_team: Mapping[str | None, str]) -> str:
    (team, reason), *others = by_team.items()
    count = sum(each is not None and other != reason for each, other in others) if team else 0
    return f"{reason} {plural(count, 'other job')} could not be checked either." if count else reason


def _of_job(team: Team) -> list[_Gap]:
    return [*_of_stacks(team), *_of_team(team), *_of_code(team), *_of_standstill(team)]


def _of_hardware_and_time(scene: Scene) -> Iterator[_Gap]:
    return chain(_of_memory(scene), _of_gpus(scene), _of_links(scene))


def _who(team: Team, processes: Sequence[Process]) -> str:
    """Return their name, with a PID where ranks alone would not tell one job from another."""
    who = capital(name(processes))
    return f"{who} (PID {processes[0].pid})" if len(team.scene.teams) > 1 and not who.startswith("PID") else who


def _of_host(scene: Scene, exited: Sequence[Process]) -> Iterator[_Gap]:
    snapshot = scene.snapshot
    stacks, processes = snapshot.source("stacks"), snapshot.source("processes")
    if processes and processes.state != "ok":
        yield OF_JOBS, f"Processes cannot be read. {processes.detail}"
    if not scene.teams and not scene.joined:
        launchers = [
            f"PID {each.pid} is a launcher without ranks at the moment."
            for each in snapshot.processes
            if each.role == "launcher"
        ]
        yield OF_JOBS, next(iter(launchers), (scene.attached and stacks and stacks.detail) or NO_JOB)
    if exited:
        yield ["stalled"], f"{numbered('PID', (each.pid for each in exited))} exited during the watch."
    if rules := snapshot.source("rules"):
        yield _NEED_LINES, rules.detail or rules.state


def _of_stacks(team: Team) -> Iterator[_Gap]:
    sampled = {process.pid for process, _ in team.sampled}
    if not (unsampled := [each for each in team.members if each.pid not in sampled]):
        return
    if unsampled[0].profile_state == "off":
        stacks = team.scene.snapshot.source("stacks")
        yield _NEED_STACKS, (stacks and stacks.detail) or "Stacks are taken only of the job that is open."
    else:
        detail = unsampled[0].profile_detail or f"Too few samples. {_WATCH}"
        yield _NEED_STACKS, f"{_who(team, unsampled)}: {detail}"


def _of_code(team: Team) -> Iterator[_Gap]:
    """Yield gaps for time in source that cannot be read, or asleep in unknown code. A busy GPU excuses both."""
    for process, profile in team.sampled:
        device = team.device(process)
        if device and device.works and (device.util_pct or 0) >= BUSY_PCT:
            continue
        who, idle = _who(team, [process]), is_idle(team, process)
        unreadable = [op for op in profile.ops if _is_unreadable(op, process, profile, idle=idle)]
        if (pct := sum(op.pct for op in unreadable)) >= _UNEXPLAINED_PCT:
            file = short_site((unreadable[0].site or "").rpartition(":")[0])
            where = f"{file}, which cannot be read or no longer fits the running code" if file else _NO_FRAMES
            yield _NEED_LINES, f"{who}: {pct:.0f}% of its time is in {where}."
        elif not (device or idle) and (pct := min(share(profile, "other"), _asleep_pct(team, process))) >= _MOSTLY_PCT:
            where = f"in code that no rule knows, most of all {inside(by_site([profile], ['other'])[0])}"
            yield _NEED_LINES, f"{who}: it waits for {pct:.0f}% of the time, {where}. --rules can name it."


def _is_unreadable(op: Op, process: Process, profile: Profile, *, idle: bool) -> bool:
    """Whether its source could have shown that it loads data, or that it waits inside a training loop."""
    file = (op.site or "").rpartition(":")[0]
    if op.name == NO_FRAMES:  # Python's own prompt has none, but neither has a script that py-spy cannot read
        return not idle or ("-i" not in process.command and any(word[:1] != "-" for word in process.command[1:]))
    if file.startswith("<"):
        return op.phase == "other" and not idle
    return op.phase in ("other", "idle") and file in profile.unread_files


def _asleep_pct(team: Team, process: Process) -> float:
    """Return the share of time in which neither the process nor its children wanted a core."""
    return 100 - sum(team.mean(process, figure) or 0 for figure in ("cpu_pct", "starved_pct", "children_cpu_pct"))


def _of_standstill(team: Team) -> Iterator[_Gap]:
    who = _who(team, team.members)
    if team.watched_s < SHORTEST_S:
        yield ["stalled", "cpu_starved", "idle_allocation"], f"{who}: it takes {SHORTEST_S} s of watching. {_WATCH}"
    elif stopped := [each for each in team.members if each.halted]:
        yield ["stalled"], f"{_who(team, stopped)}: stopped when last seen, by a signal or a debugger."
    elif team.sampled and not serves(team):
        # It may have hung just now, unless a step takes that long.
        least_s = max(SHORTEST_S, *(team.lifelong(each).step_s or 0 for each in team.members))
        still_s = min(profile.unchanged_s for _, profile in team.sampled)
        # Figures that cover a longer time than the standstill cannot show that there is no work.
        if standstill_s(team, team.members, least_s) or least_s <= still_s < team.scene.past.interval_s:
            yield ["stalled"], f"{who}: it had not moved for {duration(round(still_s))} when last seen. It may hang."


def _of_memory(scene: Scene) -> Iterator[_Gap]:
    spans = (series.span_s for (process, _), series in scene.past.memory.items() if process)
    if scene.teams and all(span_s < GROWTH_WATCH_S - 2 * MEMORY_STEP_S for span_s in spans):
        yield ["memory_growth"], f"It takes {GROWTH_WATCH_S} s of watching: mltop why --duration {GROWTH_WATCH_S}"


def _of_team(team: Team) -> Iterator[_Gap]:
    who, devices = _who(team, team.members), [device for each in team.members if (device := team.device(each, 10))]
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
    if paused := [gpu for gpu in used if (gpu.activity_util_pct or 100) < BUSY_PCT <= (gpu.util_pct or 0)]:
        yield ["low_sm_activity"], f"{numbered('GPU', (gpu.index for gpu in paused))}: DCGM's mean covers a pause."
    if blind := [gpu for gpu in used if gpu.sm_active_pct is None and not gpu.instances]:
        detail = blind[0].activity_detail or "Its SM activity is not known yet."
        yield ["low_sm_activity"], f"{numbered('GPU', (gpu.index for gpu in blind))}: {said_of(blind, detail)}"


def _of_links(scene: Scene) -> Iterator[_Gap]:
    rdma = scene.snapshot.source("rdma")
    if rdma and rdma.state not in ("ok", "unavailable"):
        yield _OF_LINKS, rdma.detail or rdma.state
    ports = [link for link in scene.snapshot.links if link.rdma and link.state == "up"]
    if unread := next((port for port in ports if port.error_growth is None), None):
        yield ["link_errors"], f"{unread.name}: {unread.detail or 'Its error counters have not been read twice yet.'}"
    if uncounted := next((port for port in ports if port.tx_bytes is None), None):
        yield ["tcp_fallback"], f"{uncounted.name}: {uncounted.detail or 'Its traffic is unknown.'}"
