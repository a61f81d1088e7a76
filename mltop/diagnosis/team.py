"""What a check looks at: the processes that step together, and the host around them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from mltop.diagnosis.device import Device, measure
from mltop.diagnosis.past import Lifelong, Past
from mltop.diagnosis.pipelines import are_stages
from mltop.diagnosis.words import OTHER_NODES
from mltop.model.finding import Evidence, Finding
from mltop.model.gpu import Gpu
from mltop.model.job import Job
from mltop.model.link import Link
from mltop.model.process import Process
from mltop.model.profile import Op, Profile
from mltop.model.rank_groups import rank_order
from mltop.model.snapshot import Snapshot
from mltop.model.units import said_of

SHORTEST_WINDOW_S = 2.5
_FEWEST_SAMPLES = 20
# A finding that stands stays until its figure is well below the threshold that raised it.
_HELD_SHARE = 0.75
# A rank can have a small context on another rank's GPU.
_MAIN_GPU_SHARE = 0.25
_CONTEXT_BYTES = 2**29  # about what CUDA takes for itself


def reaches(value: float, threshold: float, *, stands: bool) -> bool:
    return value >= threshold * (_HELD_SHARE if stands else 1)


class Suspect(NamedTuple):
    """A finding before it is weighed against the others."""

    finding: Finding
    teams: frozenset[str] = frozenset()  # those that it slows down


@dataclass
class Scene:
    snapshot: Snapshot
    past: Past
    window_s: float
    standing: Collection[str] = ()  # the ids of the findings that are up
    attached: bool = False
    joined: bool = False  # a hub also watches other hosts, and says what is missing among them
    _devices: dict[tuple[object, ...], Device] = field(default_factory=dict)

    @cached_property
    def examined(self) -> list["Team"]:
        """All teams, unless some are waiting for their turn."""
        return self.teams

    @cached_property
    def teams(self) -> list["Team"]:
        """Servers and evaluators keep their own pace, and launchers and loader workers have none."""
        members: defaultdict[str, list[Process]] = defaultdict(list)
        for process in self.snapshot.processes:
            if process.role not in ("launcher", "loader"):
                role = "" if process.role in (None, "chief", "worker") else f"/{process.role}"
                members[f"{process.job}{role}" if process.job else str(process.pid)].append(process)
        return [Team(self, key, sorted(each, key=rank_order)) for key, each in members.items()]

    @cached_property
    def gpus(self) -> dict[int, Gpu]:
        return {gpu.index: gpu for gpu in self.snapshot.gpus}

    @cached_property
    def pids(self) -> set[int]:
        return {each.pid for each in self.snapshot.processes}

    @cached_property
    def parents(self) -> set[int]:
        return {each.ppid for each in self.snapshot.processes if each.role != "loader"}

    @cached_property
    def jobs(self) -> dict[int, Job]:
        return {pid: job for job in self.snapshot.jobs for pid in job.pids}

    @cached_property
    def users(self) -> dict[int, list[Process]]:
        """By GPU."""
        users = defaultdict(list)
        for process in self.snapshot.processes:
            for index in {use.index for use in process.gpus}:
                users[index].append(process)
        return users

    @cached_property
    def blind_driver(self) -> str | None:
        """Why it is unknown which processes use a GPU."""
        sources = (each for each in self.snapshot.sources if each.name in ("nvml", "amdgpu"))
        return next((each.detail or each.state for each in sources if each.state in ("stalled", "failed")), None)

    @cached_property
    def unseen(self) -> list[tuple[int, int | None]]:
        """The GPUs that are in use, though not by any process that the driver names: this is a container.

        Some drivers list the host's PIDs there, and others nothing. Empty if more are in use than the processes here
        have contexts, as the figures would then be partly somebody else's.
        """
        contexts = sum(each.gpu_context_count for each in self.snapshot.processes if not each.gpus)
        used: list[tuple[int, int | None]] = [
            (gpu.index, None)
            for gpu in self.snapshot.gpus
            if not gpu.pids and (gpu.unresolved_pids or (contexts and (gpu.memory_used_bytes or 0) >= _CONTEXT_BYTES))
        ]
        return [] if 0 < contexts < len(used) else used

    def device(self, parts: Sequence[tuple[int, int | None]], seconds: float) -> Device:
        """`parts` are indices, each with its MIG instance."""
        if (name := (seconds, *parts)) not in self._devices:
            used = [(self.gpus[index], instance) for index, instance in parts if index in self.gpus]
            series = [self.past.gpus[key] for gpu, instance in used if (key := (gpu.key, instance)) in self.past.gpus]
            self._devices[name] = measure([gpu for gpu, _ in used], series, seconds)
        return self._devices[name]

    def suspect(
        self,
        kind: str,
        about: str,
        severity: str,
        summary: str,
        advice: str,
        evidence: Iterable[Evidence] = (),
        *,
        seen_s: float = 0,
        processes: Sequence[Process] = (),
        gpus: Iterable[int] = (),
        links: Iterable[str] = (),
        op: Op | None = None,
        teams: Iterable[str] = (),
    ) -> Suspect:
        finding = Finding(
            id=f"{kind}:{about}",
            kind=kind,
            severity=severity,
            since=self.snapshot.time - timedelta(seconds=seen_s),
            summary=summary,
            evidence=tuple(evidence),
            advice=advice,
            host=self.snapshot.host.name,
            pids=tuple(each.pid for each in processes),
            ranks=tuple(each.rank for each in processes if each.rank is not None),
            gpus=tuple(sorted(set(gpus))),
            links=tuple(links),
            site=op.site if op else None,
            code=op.code if op else None,
        )
        return Suspect(finding, frozenset(teams))


@dataclass
class Team:
    """The ranks of a job on this host, or a lone process."""

    scene: Scene
    key: str
    members: list[Process]
    _devices: dict[tuple[int, float], Device | None] = field(default_factory=dict, init=False)

    @cached_property
    def sampled(self) -> list[tuple[Process, Profile]]:
        """Those with enough fresh samples to judge by."""
        return [
            (each, profile)
            for each in self.members
            if (profile := each.profile)
            and each.profile_state == "ok"
            and profile.window_s >= SHORTEST_WINDOW_S
            and profile.samples >= _FEWEST_SAMPLES
        ]

    @cached_property
    def is_pipeline(self) -> bool:
        return are_stages([profile for _, profile in self.sampled])

    @property
    def job(self) -> Job | None:
        return self.scene.jobs.get(self.members[0].pid)

    @property
    def missing_ranks(self) -> tuple[int, ...]:
        return self.job.missing_ranks if self.job else ()

    @property
    def unwatched_count(self) -> int:
        """Ranks on this host that --pid, --user or --gpu leaves out."""
        return len(set(self.job.pids) - self.scene.pids) if self.job else 0

    @property
    def remote_count(self) -> int:
        here = len(self.members) + self.unwatched_count + len(self.missing_ranks)
        return max((self.members[0].world_size or 0) - here, 0)

    @property
    def other_nodes(self) -> str:
        """Advice to look there."""
        return "" if self.scene.joined else f" {OTHER_NODES}"

    @property
    def distributed(self) -> bool:
        return len(self.members) > 1 or (self.members[0].world_size or 0) > 1

    @cached_property
    def ports(self) -> list[Link]:
        """The RDMA ports that it holds, or else those that it may: nobody is known to."""
        ports = [link for link in self.scene.snapshot.links if link.rdma]
        if self.job and self.job.ports:
            return [port for port in ports if port.name in self.job.ports]
        return [port for port in ports if not port.users and self.distributed]

    def port_rate(self, port: Link, seconds: float) -> float | None:
        return self.scene.past.links[port.name].mean(lambda rate: rate, seconds)

    def lifelong(self, process: Process) -> Lifelong:
        return self.scene.past.lifelong[process.key]

    def mean(self, process: Process, figure: str, seconds: float | None = None) -> float | None:
        """`figure` is a field of ProcessMoment."""
        return self.scene.past.processes[process.key].mean(attrgetter(figure), seconds or self.scene.window_s)

    def device(self, process: Process, seconds: float | None = None) -> Device | None:
        """None where it runs on the CPU, and without figures where its GPU is unknown.

        By default over the time that its profile covers.
        """
        seconds = seconds or (process.profile.window_s if process.profile else self.scene.window_s)
        if (process.pid, seconds) not in self._devices:
            self._devices[process.pid, seconds] = self._measure(process, seconds)
        return self._devices[process.pid, seconds]

    def _measure(self, process: Process, seconds: float) -> Device | None:
        scene = self.scene
        most = max((use.memory_bytes or 0 for use in process.gpus), default=0)
        parts = [(use.index, use.instance) for use in process.gpus if (use.memory_bytes or 0) >= _MAIN_GPU_SHARE * most]
        if not parts and not scene.unseen:
            unknown = process.on_gpu or scene.blind_driver or self.lifelong(process).gpus or self.lacks_its_gpu(process)
            return Device(()) if unknown else None
        device = scene.device(parts, seconds) if parts else scene.device(scene.unseen, seconds)._replace(assumed=True)
        own_pct = self.mean(process, "gpu_util_pct", seconds)
        if (
            own_pct is not None
            and device.util_pct is not None
            and own_pct < device.util_pct / 2
            and self._shares(device)
        ):
            return Device(device.gpus, own_pct, own_pct)  # the GPU's figures are mostly somebody else's
        return device

    def gpu_works(self, process: Process, seconds: float) -> bool | None:
        """Whether its own kernels did work. None where that is unknown, as while another job keeps the GPU busy."""
        if (device := self.device(process, seconds)) is None:
            return False
        own = {each.pid for each in self.members}
        others = (each for gpu in device.gpus for each in self.scene.users.get(gpu.index, ()) if each.pid not in own)
        # MIG instances have figures of their own.
        rivals = any(use.sm_util_pct and use.instance is None for each in others for use in each.gpus)
        return None if device.works and rivals else device.works

    def lacks_its_gpu(self, process: Process) -> bool:
        """Its peers have GPUs, and one that cannot be read may be its own."""
        unread = any(gpu.state in ("lost", "stalled") for gpu in self.scene.snapshot.gpus)
        return unread and not self.lifelong(process).gpus and any(each.gpus for each in self.members)

    def reaches(self, kind: str, value: float, threshold: float) -> bool:
        return reaches(value, threshold, stands=f"{kind}:{self.key}" in self.scene.standing)

    def suspect(
        self,
        kind: str,
        severity: str,
        summary: str,
        advice: str,
        evidence: Iterable[Evidence],
        causes: Sequence[Process],
        op: Op | None = None,
        seen_s: float | None = None,
    ) -> Suspect:
        if seen_s is None:
            seen_s = min((profile.window_s for _, profile in self.sampled), default=self.watched_s)
        devices = (device for each in causes if (device := self.device(each, 1)) and not device.assumed)
        return self.scene.suspect(
            kind,
            self.key,
            severity,
            summary,
            said_of(causes, advice),
            evidence,
            seen_s=seen_s,
            processes=causes,
            gpus=(gpu.index for device in devices for gpu in device.gpus),
            op=op,
            teams=[self.key],
        )

    @cached_property
    def watched_s(self) -> float:
        return min(self.scene.past.processes[each.key].span_s for each in self.members)

    def _shares(self, device: Device) -> bool:
        own = {each.pid for each in self.members}
        return any(gpu.unresolved_pids or not own.issuperset(gpu.pids or ()) for gpu in device.gpus)
