"""The account of a run."""

from collections import defaultdict
from datetime import timedelta
from typing import Any

from mltop.analysis.exits import EXITED
from mltop.analysis.rates import total
from mltop.analysis.run.buckets import Buckets
from mltop.analysis.run.episodes import Episodes
from mltop.analysis.run.job import JobAccount
from mltop.model.process import Process
from mltop.model.run import Run
from mltop.model.snapshot import Snapshot

GPU_FIGURES = ("util_pct", "sm_active_pct", "tensor_active_pct", "dram_active_pct", "memory_used_bytes", "power_w")
HOST_FIGURES = (
    "cpu_pct",
    "memory_used_bytes",
    "network_rx_bytes_per_s",
    "network_tx_bytes_per_s",
    "rdma_rx_bytes_per_s",
    "rdma_tx_bytes_per_s",
)
_MOST_JOBS, _BUCKETS = 64, 480


class Account:
    """`buckets` has the host's figures by name, and each GPU's by (index, name)."""

    def __init__(self, first: Snapshot) -> None:
        self.buckets = Buckets(_BUCKETS)
        self.last = self.last_with_job = self._first = first
        self._jobs: dict[str, JobAccount] = {}
        self._episodes = Episodes()
        self._count, self._wall_s, self._gpu_s = 0, 0.0, 0.0
        self._energy_j: float | None = None
        self.add(first)

    @property
    def jobs(self) -> list[JobAccount]:
        """In the order of a Run's."""
        return sorted(self._jobs.values(), key=lambda job: -job.worked_s)[:_MOST_JOBS]

    def add(self, snapshot: Snapshot) -> None:
        interval_s, answering = snapshot.interval_s, [gpu for gpu in snapshot.gpus if gpu.state == "ok"]
        self.last = snapshot
        if any(each.state != EXITED for each in snapshot.processes) or not self.last_with_job.processes:
            self.last_with_job = snapshot
        self._count, self._wall_s = self._count + 1, self._wall_s + interval_s
        self._gpu_s += interval_s * len(snapshot.gpus)
        if (power_w := total(gpu.power_w for gpu in answering)) is not None:
            self._energy_j = (self._energy_j or 0) + power_w * interval_s
        figures: dict[Any, float | None] = {name: getattr(snapshot.host, name) for name in HOST_FIGURES}
        figures |= {(gpu.index, name): getattr(gpu, name) for gpu in answering for name in GPU_FIGURES}
        self.buckets.next(snapshot.time).add_figures(figures, interval_s or 1)
        self._episodes.add(snapshot)

        teams = _teams(snapshot)
        if len(self._jobs) > 2 * _MOST_JOBS:
            kept = {job.key for job in self.jobs}
            self._jobs = {key: job for key, job in self._jobs.items() if key in kept or key in teams}
        for key, members in teams.items():
            if key not in self._jobs and len(self._jobs) < 4 * _MOST_JOBS:
                self._jobs[key] = JobAccount(key, members[0])
            if key in self._jobs:
                self._jobs[key].add(snapshot, members)

    def result(self, losses: tuple[str, ...] = ()) -> Run:
        first = self._first
        return Run(
            host=first.host.name,
            simulated=first.simulated or self.last.simulated,
            start=first.time - timedelta(seconds=first.interval_s),
            end=self.last.time,
            wall_s=round(self._wall_s, 2),
            snapshot_count=self._count,
            gpu_hours=round(self._gpu_s / 3600, 5),
            energy_wh=None if self._energy_j is None else round(self._energy_j / 3600, 3),
            jobs=tuple(job.result() for job in self.jobs),
            findings=self._episodes.findings,
            unchecked=self._episodes.unchecked,
            losses=losses,
        )


def _teams(snapshot: Snapshot) -> dict[str, list[Process]]:
    teams = defaultdict(list)
    for process in sorted(snapshot.processes, key=lambda each: each.rank or 0):
        if process.role not in ("launcher", "loader"):
            role = "" if process.role in (None, "chief", "worker") else f"/{process.role}"
            teams[
                f"{process.job}{role}" if process.job else f"{process.pid}@{process.start_time.timestamp():.0f}"
            ].append(process)
    return teams
