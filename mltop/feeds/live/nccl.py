"""Follows NCCL in the listed processes and, on request, asks each job's RAS service."""

import asyncio
import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from mltop.analysis.network.nccl.ras import RasHistory
from mltop.analysis.network.nccl.tracker import NcclTracker
from mltop.collectors.nccl.collector import NcclCollector, NcclReadings
from mltop.collectors.nccl.ras import RasClient, RasTarget, check_askable
from mltop.feeds.poller import Poller
from mltop.model.nccl import Ras
from mltop.model.process import ProcessKey
from mltop.model.readings import SourceError
from mltop.model.snapshot import Snapshot, Source

_FINISH_FILES_S = 1.0
_FINISH_RAS_S = 8.0  # the wait for calm, and NCCL's own for a silent rank
_WORST_FIRST = ("failed", "stalled", "denied", "unavailable", "pending", "ok")


class NcclWatch:
    def __init__(self, tracker: NcclTracker, *, ras: bool) -> None:
        self._ras = ras
        self._collector = NcclCollector()
        self._poller: Poller[NcclReadings] = Poller("nccl")
        self._readings = NcclReadings({})
        self._tracker = tracker
        self._ras_pollers: dict[str, _RasPoller] = {}

    async def collect(self, snapshot: Snapshot, timeout_s: float, *, last: bool = False) -> None:
        """Read NCCL's state into the tracker. The `last` call waits briefly for unfinished reads and RAS replies."""
        uuids = {gpu.index: gpu.uuid for gpu in snapshot.gpus}
        wanted = {
            process.key: [uuid for use in process.gpus if (uuid := uuids.get(use.index))]
            for process in snapshot.processes
        }
        deadline = time.monotonic() + (_FINISH_FILES_S if last else 0)
        while True:
            self._take_readings()  # of a read that was late
            await self._poller.poll(lambda: self._collector.read(wanted), timeout_s)
            if (self._take_readings() and not self._readings.unfinished) or time.monotonic() >= deadline:
                break
            await asyncio.sleep(0.01)
        if self._ras:
            await self._ask(snapshot)
            deadline = time.monotonic() + (_FINISH_RAS_S if last else 0)
            # A list, so that every poller takes its reply.
            while [each for each in self._ras_pollers.values() if each.is_waiting()] and time.monotonic() < deadline:
                await asyncio.sleep(0.02)

    @property
    def gpu_mapped(self) -> Mapping[ProcessKey, bool | None]:
        return self._readings.gpu_mapped

    def attach(self, snapshot: Snapshot, now: float) -> Snapshot:
        """Return the snapshot with each job's RAS report, and the states of the sources `nccl` and `nccl_ras`."""
        sources, jobs = [self._status(snapshot)], snapshot.jobs
        if self._ras:
            pollers = [self._ras_pollers.get(str(job.key)) for job in jobs]
            jobs = tuple(
                replace(job, ras=poller and poller.latest(now)) for job, poller in zip(jobs, pollers, strict=True)
            )
            sources.append(_ras_status([job.ras for job in jobs if job.ras]))
        return replace(snapshot, jobs=jobs, sources=(*snapshot.sources, *sources))

    def close(self) -> None:
        self._poller.close()
        for poller in self._ras_pollers.values():
            poller.close()

    def _take_readings(self) -> bool:
        if readings := self._poller.take():
            self._readings = readings
            self._tracker.add(readings.found)
        return readings is not None

    async def _ask(self, snapshot: Snapshot) -> None:
        targets = {target.id: target for target in self._targets(snapshot)}
        for gone in self._ras_pollers.keys() - targets.keys():
            self._ras_pollers.pop(gone).close()
        for name, target in targets.items():
            if name not in self._ras_pollers:
                self._ras_pollers[name] = _RasPoller()
            await self._ras_pollers[name].follow(target)

    def _targets(self, snapshot: Snapshot) -> Iterator[RasTarget]:
        listed, found = {process.pid: process for process in snapshot.processes}, self._readings.found
        for job in snapshot.jobs:
            ranks = (listed[pid] for pid in job.pids if pid in listed)
            if members := [(process, found[process.key]) for process in ranks if process.key in found]:
                yield RasTarget(str(job.key), job.pids, members)

    def _status(self, snapshot: Snapshot) -> Source:
        status = self._poller.status()
        denied = sum(process.key in self._readings.denied for process in snapshot.processes if process.on_gpu)
        if status.state == "ok" and not denied and (unread := self._readings.unfinished):
            return replace(status, detail=f"Still reading {unread} of the processes, or their logs.")
        if status.state != "ok" or not denied:
            return status
        detail = f"{denied} of the GPU processes may not be read. Run mltop with sudo, or with CAP_SYS_PTRACE."
        return replace(status, state="ok" if self._readings.found else "denied", detail=detail)


class _RasPoller:
    """Asks one job's RAS service, on a thread of its own, so that a silent job holds up no other."""

    def __init__(self) -> None:
        self._client = RasClient()
        self._history = RasHistory()
        self._poller: Poller[Ras] = Poller("nccl_ras")
        self._ras = Ras(state="pending", detail="Waiting for the first report.")
        self._reported_at: float | None = None
        self._asked = False

    def is_waiting(self) -> bool:
        """Take the reply if it has come, and return whether it is still awaited."""
        if self._asked and self._poller.is_idle:
            self._asked, status = False, self._poller.status()
            self._note(self._poller.latest or Ras(state=status.state, detail=status.detail))
        return self._asked

    async def follow(self, target: RasTarget) -> None:
        if self.is_waiting() or time.monotonic() < self._client.due_at:
            return
        try:
            check_askable(target)
        except SourceError as error:
            self._note(Ras(state=error.gap.state, detail=error.gap.detail))
            return
        self._asked = True
        if self._reported_at is None and self._ras.state == "pending":
            self._ras = Ras(state="pending", detail="Waiting for the first report.")
        await self._poller.poll(lambda: self._history.add(self._client.ask(target).communicators), 0)

    def latest(self, now: float) -> Ras:
        if self._reported_at is None:
            return self._ras
        return replace(self._ras, age_s=round(max(now - self._reported_at, 0), 2))

    def close(self) -> None:
        self._client.close()
        self._poller.close()

    def _note(self, ras: Ras) -> None:
        if ras.state == "pending" and self._reported_at is not None:
            self._ras = replace(self._ras, detail=ras.detail)  # the last report stays, and grows old
        else:
            self._ras, self._reported_at = ras, self._poller.read_at if ras.state == "ok" else None


def _ras_status(reports: list[Ras]) -> Source:
    """Return the state of `nccl_ras`: `ok` while any job answers or is about to, with a detail on the others."""
    if not reports:
        return Source(name="nccl_ras", state="unavailable", detail="No job that uses the network has loaded NCCL.")
    worst = min(reports, key=lambda each: _WORST_FIRST.index(each.state))
    return Source(
        name="nccl_ras",
        state="ok" if any(each.state in ("ok", "pending") for each in reports) else worst.state,
        age_s=min((each.age_s for each in reports if each.age_s is not None), default=None),
        detail=None if worst.state == "ok" else worst.detail,
    )
