"""The account of a run."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from datetime import timedelta

from mltop.model.arithmetic import mean, total
from mltop.model.exits import EXITED
from mltop.model.hosts import host_ranges
from mltop.model.process import SERVERS
from mltop.model.rounds import interval_of, time_of, unseen_of
from mltop.model.run import Run
from mltop.model.snapshot import Round, Snapshot
from mltop.recording.account.buckets import Buckets
from mltop.recording.account.episodes import Episodes
from mltop.recording.account.gaps import without_gap
from mltop.recording.account.hosts import GPU_FIGURES, HOST_FIGURES, HostAccounts, figures_of
from mltop.recording.account.job import JobAccount, role_of
from mltop.recording.account.unchecked import UncheckedKinds
from mltop.recording.account.waits import Placed

MOST_HOSTS_APART = 8
SPREAD = ("highest", "mean", "lowest")
_MOST_JOBS, _MOST_LAUNCHERS, _BUCKETS = 64, 4096, 480


class Account:
    """Of one host, `buckets` has its figures by name, and each GPU's by (index, name). Of several, it has those of
    `figures_of` by (the host's number, name), and of more than MOST_HOSTS_APART by (one of SPREAD, name)."""

    def __init__(self, first: Round) -> None:
        first = tuple(map(without_gap, first))
        self.buckets = Buckets(_BUCKETS)
        self.last = self.last_with_job = first
        self._start = time_of(first) - timedelta(seconds=interval_of(first))
        self._jobs: dict[str, JobAccount] = {}
        self._launchers: set[str] = set()  # the keys of those that may have an account as a job
        self._hosts = HostAccounts()
        self._episodes, self._unchecked = Episodes(), UncheckedKinds()
        self._count, self._wall_s, self._gpu_s, self._simulated = 0, 0.0, 0.0, False
        self._unseen_s = 0.0
        self._energy_j: float | None = None
        self.add(first)

    @property
    def jobs(self) -> list[JobAccount]:
        """In the order of a Run's. Servers come after their workers, however many they are."""

        def order(job: JobAccount) -> tuple[float, bool]:
            workers = self._jobs.get(job.key.removesuffix(f"/{job.role}"), job) if job.role in SERVERS else job
            return -min(job.worked_s, workers.worked_s), workers is not job

        # Before and after its ranks, a launcher looks like a job. It is one only if it runs a model itself.
        jobs = (job for job in self._jobs.values() if job.key not in self._launchers or job.runs_model)
        return sorted(jobs, key=order)[:_MOST_JOBS]

    def add(self, snapshots: Round) -> None:
        self.last = snapshots
        reached, round_s = [each for each in snapshots if each.reached], self._hosts.add(snapshots)
        self._unseen_s += (unseen_s := unseen_of(snapshots))
        self.last_with_job = tuple(map(_with_job, self.last_with_job, snapshots))
        self._count, self._wall_s = self._count + 1, self._wall_s + round_s
        self._simulated |= any(each.simulated for each in snapshots)
        for snapshot in reached:
            self._gpu_s += snapshot.interval_s * len(snapshot.gpus)
            if (power_w := total(gpu.power_w for gpu in snapshot.gpus if gpu.state == "ok")) is not None:
                self._energy_j = (self._energy_j or 0) + power_w * snapshot.seen_s
        graphed = _of_hosts(snapshots) if snapshots[1:] else _of_host(reached[0]) if reached else {}
        self.buckets.next(time_of(snapshots)).add_figures(graphed, round_s - unseen_s or 1)
        self._episodes.add(snapshots)
        self._unchecked.add(snapshots)

        teams = _teams(reached)
        launchers = (
            Placed(each, process) for each in reached for process in each.processes if process.role == "launcher"
        )
        if len(self._launchers) > _MOST_LAUNCHERS:
            self._launchers &= self._jobs.keys()
        self._launchers.update(map(_lone_key, launchers))
        if len(self._jobs) > 2 * _MOST_JOBS:
            kept = {job.key for job in self.jobs}
            self._jobs = {key: job for key, job in self._jobs.items() if key in kept or key in teams}
        silent = {each.host.name for each in snapshots if not each.reached}
        findings = [finding for each in snapshots for finding in each.findings]
        for key, members in teams.items():
            # Many hosts' lone processes must not crowd out a distributed job.
            if key not in self._jobs and len(self._jobs) < (8 if members[1:] else 4) * _MOST_JOBS:
                self._jobs[key] = JobAccount(key, members[0].process)
            if key in self._jobs:
                self._jobs[key].add(members, findings, silent)

    def result(self, losses: tuple[str, ...] = ()) -> Run:
        # With several jobs, a kind can have been found in one and not looked for in another.
        found = {each.kind for each in self._episodes.findings} if len(self._jobs) == 1 else set()
        return Run(
            host=host_ranges(each.host.name for each in self.last),
            hosts=self._hosts.result(),
            simulated=self._simulated,
            start=self._start,
            end=time_of(self.last),
            wall_s=round(self._wall_s, 2),
            unseen_s=round(self._unseen_s, 2),
            snapshot_count=self._count,
            gpu_hours=round(self._gpu_s / 3600, 5),
            energy_wh=None if self._energy_j is None else round(self._energy_j / 3600, 3),
            jobs=tuple(job.result() for job in self.jobs),
            findings=self._episodes.findings,
            unchecked=self._unchecked.result(self.last, found),
            losses=losses,
        )


def _with_job(before: Snapshot, now: Snapshot) -> Snapshot:
    if not now.reached:
        return before if before.reached else now
    running = any(each.state != EXITED and each.role != "launcher" for each in now.processes)
    return now if running or not (before.processes and before.reached) else before


def _of_host(snapshot: Snapshot) -> Mapping[Hashable, float | None]:
    figures: dict[Hashable, float | None] = {name: getattr(snapshot.host, name) for name in HOST_FIGURES}
    answering = (gpu for gpu in snapshot.gpus if gpu.state == "ok")
    return figures | {(gpu.index, name): getattr(gpu, name) for gpu in answering for name in GPU_FIGURES}


def _of_hosts(snapshots: Round) -> Mapping[Hashable, float | None]:
    figures = list(map(figures_of, snapshots))
    if len(figures) <= MOST_HOSTS_APART:
        return {(number, name): value for number, own in enumerate(figures) for name, value in own.items()}
    spread: dict[Hashable, float | None] = {}
    for name in next(filter(None, figures), ()):
        if known := [value for own in figures if (value := own.get(name)) is not None]:
            spread.update(zip(((each, name) for each in SPREAD), (max(known), mean(known), min(known)), strict=True))
    return spread


def _lone_key(placed: Placed) -> str:
    host = f"@{placed.host}" if placed.host else ""
    return f"{placed.process.pid}@{placed.process.start_time.timestamp():.0f}{host}"


def _teams(snapshots: list[Snapshot]) -> dict[str, list[Placed]]:
    teams = defaultdict(list)
    everyone = (Placed(snapshot, process) for snapshot in snapshots for process in snapshot.processes)
    for each in sorted(everyone, key=lambda each: each.process.rank or 0):
        process = each.process
        if process.role not in ("launcher", "loader"):
            role = f"/{process.role}" if role_of(process) else ""
            teams[f"{process.job}{role}" if process.job else _lone_key(each)].append(each)
    return teams
