"""Reads every source of this machine but the stacks, each behind its own poller."""

import asyncio
import socket
import time
from collections.abc import Collection
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from mltop.analysis.gpus.joining import number_gpus
from mltop.analysis.jobs.environment import RANK_NAMES
from mltop.analysis.jobs.memberships import GROUP_THREADS, VARIABLES
from mltop.analysis.profile.ruleset import RuleSet
from mltop.collectors.amdgpu.collector import AmdgpuCollector
from mltop.collectors.dcgm import DcgmCollector
from mltop.collectors.host import read_host
from mltop.collectors.nvml.collector import NvmlCollector
from mltop.collectors.processes.collector import ProcessCollector
from mltop.feeds.live.network import Network
from mltop.feeds.live.poller import Poller
from mltop.model.readings import DcgmReading, GpuReading, HostReading, ProcessReading, Readings
from mltop.model.snapshot import Source
from mltop.model.text import valid

# The NVML collector keeps its own deadline, and needs a moment more to report who missed it.
_NVML_GRACE_S = 0.2
_NVML_RESTART_S = 1.0
# With a tick's own time, enough to tell a stalled GPU from a slow one.
_MOST_SPARE_S = 0.8
_DCGM_INTERVAL_S = 2
_VENDORS = {"nvml": "nvidia", "amdgpu": "amd"}


class MachineOptions(NamedTuple):
    sysfs: Path = Path("/sys")
    dcgm_url: str | None = None
    sample_cores: float | None = None
    nvml: NvmlCollector | None = None  # one that has been started


class Machine:
    def __init__(self, ruleset: RuleSet, options: MachineOptions) -> None:
        self.processes = ProcessCollector(ruleset.libraries, VARIABLES, GROUP_THREADS, RANK_NAMES, options.sysfs)
        self._nvml = options.nvml or NvmlCollector()
        self._amdgpu = AmdgpuCollector(options.sysfs)
        self._dcgm = DcgmCollector(options.dcgm_url) if options.dcgm_url else None
        self._network = Network(options.sysfs)
        self._nvml_poller: Poller[tuple[GpuReading, ...]] = Poller("nvml")
        self._amdgpu_poller: Poller[tuple[GpuReading, ...]] = Poller("amdgpu")
        self._dcgm_poller: Poller[tuple[DcgmReading, ...]] = Poller("dcgm", every_s=_DCGM_INTERVAL_S)
        self._host_poller: Poller[HostReading] = Poller("host")
        self._process_poller: Poller[tuple[ProcessReading, ...]] = Poller("processes")
        self._gpu_pids: frozenset[int] = frozenset()
        self._last_nvidia: tuple[GpuReading, ...] = ()
        self._spare_s: float | None = None

    async def read(self, asked_pids: Collection[int], timeout_s: float, *, last: bool = False) -> Readings:
        # The second read is the first with rates, and a one-shot's last, so it gets time that the first left over.
        timeout_s += self._spare_s or 0
        deadline = time.monotonic() + timeout_s
        await asyncio.gather(
            self._poll_nvml(timeout_s),
            self._amdgpu_poller.poll(self._amdgpu.read, timeout_s),
            *([self._dcgm_poller.poll(self._dcgm.read, timeout_s)] if self._dcgm else []),
            self._poll_processes(asked_pids, timeout_s),
            self._host_poller.poll(read_host, timeout_s),
            self._network.poll_links(timeout_s, last=last),
        )
        gpus = self._nvidia_gpus() + self._amd_gpus()
        before, self._gpu_pids = self._gpu_pids, frozenset(each.pid for gpu in gpus for each in gpu.clients or ())
        if not self._gpu_pids <= before:
            await self._poll_processes(asked_pids, max(deadline - time.monotonic(), _NVML_GRACE_S))
        named = self._gpu_pids.union(asked_pids)
        watched = [
            each.process.key
            for each in self._process_poller.latest or ()
            if each.python or each.process.framework or each.process.pid in named
        ]
        await self._network.poll_connections(watched, max(deadline - time.monotonic(), _NVML_GRACE_S))
        self._spare_s = min(max(deadline - time.monotonic(), 0), _MOST_SPARE_S) if self._spare_s is None else 0
        return Readings(
            time=datetime.now(timezone.utc),
            now=time.monotonic(),
            hostname=valid(socket.gethostname()),
            host=self._host_poller.latest,
            gpus=gpus,
            dcgm=self._dcgm_poller.latest or (),
            processes=self._process_poller.latest,
            links=self._network.links,
            rdma_holders=self._network.holders,
            connections=self._network.connections,
            sources=(*(self._status(poller, gpus) for poller in self._pollers), *self._network.sources),
        )

    def close(self) -> None:
        self._nvml.close()
        self._network.close()
        for poller in self._pollers:
            poller.close()

    @property
    def _pollers(self) -> tuple[Poller[Any], ...]:
        dcgm = [self._dcgm_poller] if self._dcgm else []
        return self._nvml_poller, self._amdgpu_poller, *dcgm, self._host_poller, self._process_poller

    async def _poll_nvml(self, timeout_s: float) -> None:
        async def poll(limit_s: float) -> None:
            await self._nvml_poller.poll(lambda: self._nvml.read(limit_s), limit_s + _NVML_GRACE_S)

        began = time.monotonic()
        await poll(timeout_s)
        # A new child avoids the call that crashed. This overruns the deadline, but a one-shot has no later tick.
        for _ in range(2):
            left_s = began + max(timeout_s, _NVML_RESTART_S) - time.monotonic()
            if self._nvml.restarts_at_once and left_s > 0:
                await poll(left_s)

    def _nvidia_gpus(self) -> tuple[GpuReading, ...]:
        """The rows outlast a failure of the whole driver, or AMD's cards would take over their indices."""
        if self._nvml_poller.latest is None:
            return _as_stalled(self._last_nvidia, self._nvml_poller.status())
        self._last_nvidia = self._nvml_poller.latest
        return self._last_nvidia

    def _amd_gpus(self) -> tuple[GpuReading, ...]:
        readings, source = self._amdgpu_poller.latest or (), self._amdgpu_poller.status()
        return _as_stalled(readings, source) if source.state == "stalled" else readings

    async def _poll_processes(self, asked_pids: Collection[int], timeout_s: float) -> None:
        gpu_pids = self._gpu_pids
        await self._process_poller.poll(lambda: self.processes.read(asked_pids, gpu_pids), timeout_s)

    def _status(self, poller: Poller[Any], readings: tuple[GpuReading, ...]) -> Source:
        source = poller.status()
        if source.name not in _VENDORS or source.state != "ok":
            return source
        gpus = [gpu for gpu in number_gpus(readings) if gpu.vendor == _VENDORS[source.name]]
        troubled = [gpu for gpu in gpus if gpu.state != "ok"]
        if not troubled:
            return source
        states = {gpu.state for gpu in gpus}
        state = next((state for state in ("stalled", "ok", "denied") if state in states), "failed")
        return replace(source, state=state, detail=f"GPU {troubled[0].index}: {troubled[0].detail}")


def _as_stalled(readings: tuple[GpuReading, ...], source: Source) -> tuple[GpuReading, ...]:
    return tuple(
        replace(each, gpu=replace(each.gpu, state="stalled", detail=source.detail)) if each.gpu.state == "ok" else each
        for each in readings
    )
