"""Readings of a small node on which no PID, job, user, GPU, link or peer ever comes back."""

import random
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

from msgspec.structs import replace

from mltop.feeds.demo import programs
from mltop.feeds.demo.gpus import read_gpu
from mltop.feeds.demo.script import SCRIPT, Rank
from mltop.model.link import Link
from mltop.model.process import Owner, Process, ProcessKey
from mltop.model.readings import (
    ConnectionReading,
    Frame,
    GpuReading,
    LinkReading,
    ProcessReading,
    Readings,
    StackReading,
    StackWindow,
    TcpSocket,
    Total,
)
from mltop.model.snapshot import Source
from mltop.model.units import GIB

_EPOCH = datetime(2030, 1, 1, tzinfo=timezone.utc)
_CYCLE_S, _JOB_S, _HEALTHY_S = 300, 120, 40
_LASTING_PID = 2
# Of the demo's eight ranks, one that is never at fault and the one that is.
_RANKS_OF_SCENE = {
    "healthy": (0, 1),
    "straggler": (0, 3),
    "input_bound": (0, 1),
    "stalled": (0, 3),
    "rank_lost": (0, 5),
    "gpu_throttled": (0, 6),
    "gpu_fault": (0, 2),
    "link_down": (0, 4),
}
_RATE_HZ = 8
_SOURCES = tuple(Source(name=name, state="ok", age_s=0, detail=None) for name in ("nvml", "processes", "rdma", "tcp"))


class SimulatedNode:
    """A job of two ranks runs into trouble and goes, with its GPUs and link, and later the next one comes.

    One process outlasts them all."""

    def __init__(self) -> None:
        self.now = 0
        self.made = Counter[str]()
        self._chance = random.Random(0)
        self._lasting = self._describe(_LASTING_PID, _EPOCH)
        self._replace_job()

    def advance(self) -> Readings:
        self.now += 1
        if self.now % _CYCLE_S == 0:
            self._replace_job()
        age_s = self.now % _CYCLE_S
        situation = SCRIPT[self._scene]._replace(onset_s=_HEALTHY_S, passes=False).between(age_s - 1, age_s)
        ranks = [situation.ranks[each] for each in _RANKS_OF_SCENE[self._scene] if age_s < _JOB_S]
        self._running = {each.key: rank for each, rank in zip(self._job, ranks, strict=False) if not rank.exited}
        self._progress += situation.pace
        processes = [self._read_rank(number, rank) for number, rank in enumerate(ranks) if not rank.exited]
        lasting = ProcessReading(process=self._lasting, read_at=self.now, cpu_s=self.now, python=True)
        socket = TcpSocket(f"peer{self.now // 10}", False, 10**6 * self.now, 10**6 * self.now, 0, 1e-4)
        return Readings(
            time=_EPOCH + timedelta(seconds=self.now),
            now=self.now,
            hostname="soak",
            simulated=True,
            host={
                "cpu_pct": Total(self.now, 8 * self.now),
                "cpu_count": 8,
                "memory_used_bytes": GIB,
                "memory_total_bytes": 8 * GIB,
            },
            gpus=tuple(self._read_gpu(number, rank, situation.pace) for number, rank in enumerate(ranks)),
            processes=(lasting, *processes),
            links=(self._read_link(cut=situation.cut_rail is not None),) if ranks else (),
            connections={self._lasting.key: ConnectionReading(read_at=self.now, sockets={self.now // 10: socket})},
            sources=_SOURCES,
        )

    def stacks(self, seconds: float) -> StackReading:
        def sample(key: ProcessKey, step: Sequence[programs.Activity]) -> StackWindow:
            return programs.sample(key, step, self.now - seconds, self.now, _RATE_HZ, self._chance)

        self.made["threads"] += 1
        lasting, other = (sample(self._lasting.key, self._new_step()) for _ in range(2))
        thread = replace(other.threads[0], id=self.now, name=f"Thread-{self.now}", main=False)
        windows = [replace(lasting, threads=(*lasting.threads, thread))]
        windows += [sample(key, rank.step) for key, rank in self._running.items()]
        return StackReading(tuple(windows), {each.process: None for each in windows})

    def _new_step(self) -> list[programs.Activity]:
        """As in a notebook, whose cells each have a file name of their own."""
        self.made["functions"] += 1
        cell = Frame(f"cell_{self.now}", f"/srv/run{self.made['functions']}/cell.py", 1)
        return [programs.Activity((Frame("<module>", "/srv/kernel.py", 1), cell), 1)]

    def _replace_job(self) -> None:
        self.made.update({"jobs, users and links": 1, "processes": 2, "GPUs": 2})
        self._number, self._progress, self._cpu_s = self.now // _CYCLE_S, 0.0, [0.0, 0.0]
        self._scene = [*_RANKS_OF_SCENE][self._number % len(_RANKS_OF_SCENE)]
        self._started = _EPOCH + timedelta(seconds=self.now)
        self._job = [self._describe(100 + 2 * self._number + rank, self._started) for rank in range(2)]

    def _describe(self, pid: int, started: datetime) -> Process:
        return Process(
            pid=pid,
            ppid=1,
            start_time=started,
            user=f"user{pid // 2}",
            name="python",
            command=("python", f"train{pid // 2}.py"),
            state="running",
            rss_bytes=GIB,
            anonymous_bytes=GIB,
            owner=Owner(slurm_job=str(pid // 2)),
            framework="pytorch",
            loaded_frameworks=("pytorch",),
        )

    def _read_rank(self, number: int, rank: Rank) -> ProcessReading:
        self._cpu_s[number] += rank.cores
        variables = {"RANK": number, "WORLD_SIZE": 2, "MASTER_ADDR": f"head{self._number}", "MASTER_PORT": 29500}
        return ProcessReading(
            process=self._job[number],
            read_at=self.now,
            cpu_s=self._cpu_s[number],
            environment={name: str(value) for name, value in variables.items()},
            python=True,
        )

    def _read_gpu(self, number: int, rank: Rank, pace: float) -> GpuReading:
        reading = read_gpu(number, self._job[number].pid, rank, pace, self.now, self._started, self._chance)
        return replace(reading, gpu=replace(reading.gpu, uuid=f"GPU-{self._number}-{number}"))

    def _read_link(self, *, cut: bool) -> LinkReading:
        sent = round(19e9 * self._progress)
        link = Link(
            name=f"mlx5_{self._number}:1",
            kind="infiniband",
            rdma=True,
            state="down" if cut else "up",
            speed_bits_per_s=400 * 10**9,
            tx_bytes=sent,
            rx_bytes=sent,
            errors={"link_downed": int(cut)},
        )
        return LinkReading(link=link, read_at=self.now, health_read_at=self.now)
