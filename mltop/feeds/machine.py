"""Reads every source of this machine but the stacks, each behind its own poller."""

import asyncio
import socket
import time
from collections.abc import Collection
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from mltop.analysis.jobs import VARIABLES
from mltop.analysis.rulebook import Rulebook
from mltop.collectors.amdgpu.collector import AmdgpuCollector
from mltop.collectors.dcgm import DcgmCollector
from mltop.collectors.host import read_host
from mltop.collectors.netdev import NetdevCollector
from mltop.collectors.nvml.collector import NvmlCollector
from mltop.collectors.processes.collector import ProcessCollector
from mltop.collectors.rdma import RdmaCollector
from mltop.feeds.poller import Poller
from mltop.model.readings import DcgmReading, GpuReading, HostReading, LinkReading, ProcessReading, Readings
from mltop.model.snapshot import Source
from mltop.model.text import valid

# The NVML collector keeps its own deadline, and needs a moment more to report who missed it.
_NVML_GRACE_S = 0.2
_DCGM_INTERVAL_S = 2


class MachineOptions(NamedTuple):
    sysfs: Path = Path("/sys")
    dcgm_url: str | None = None
    sample_cores: float | None = None


class Machine:
    def __init__(self, rulebook: Rulebook, options: MachineOptions) -> None:
        self.processes = ProcessCollector(rulebook.libraries, VARIABLES)
        self._nvml = NvmlCollector()
        self._amdgpu = AmdgpuCollector(options.sysfs)
        self._dcgm = DcgmCollector(options.dcgm_url) if options.dcgm_url else None
        self._rdma = RdmaCollector(options.sysfs)
        self._netdev = NetdevCollector(options.sysfs)
        self._nvml_poller: Poller[tuple[GpuReading, ...]] = Poller("nvml")
        self._amdgpu_poller: Poller[tuple[GpuReading, ...]] = Poller("amdgpu")
        self._dcgm_poller: Poller[tuple[DcgmReading, ...]] = Poller("dcgm", every_s=_DCGM_INTERVAL_S)
        self._host_poller: Poller[HostReading] = Poller("host")
        self._process_poller: Poller[tuple[ProcessReading, ...]] = Poller("processes")
        self._rdma_poller: Poller[tuple[LinkReading, ...]] = Poller("rdma")
        self._netdev_poller: Poller[tuple[LinkReading, ...]] = Poller("netdev")
        self._gpu_pids: frozenset[int] = frozenset()

    async def read(self, asked_pids: Collection[int], timeout_s: float) -> Readings:
        deadline = time.monotonic() + timeout_s
        await asyncio.gather(
            self._nvml_poller.poll(lambda: self._nvml.read(timeout_s), timeout_s + _NVML_GRACE_S),
            self._amdgpu_poller.poll(self._amdgpu.read, timeout_s),
            *([self._dcgm_poller.poll(self._dcgm.read, timeout_s)] if self._dcgm else []),
            self._poll_processes(asked_pids, timeout_s),
            self._host_poller.poll(read_host, timeout_s),
            self._rdma_poller.poll(self._rdma.read, timeout_s),
            self._netdev_poller.poll(self._netdev.read, timeout_s),
        )
        gpus = (self._nvml_poller.latest or ()) + self._amd_gpus()
        before, self._gpu_pids = self._gpu_pids, frozenset(each.pid for gpu in gpus for each in gpu.clients or ())
        if not self._gpu_pids <= before:
            await self._poll_processes(asked_pids, max(deadline - time.monotonic(), _NVML_GRACE_S))
        return Readings(
            time=datetime.now(timezone.utc),
            now=time.monotonic(),
            hostname=valid(socket.gethostname()),
            host=self._host_poller.latest,
            gpus=gpus,
            dcgm=self._dcgm_poller.latest or (),
            processes=self._process_poller.latest,
            links=(self._rdma_poller.latest or ()) + (self._netdev_poller.latest or ()),
            sources=tuple(self._status(poller) for poller in self._pollers),
        )

    def close(self) -> None:
        self._nvml.close()
        for poller in self._pollers:
            poller.close()

    @property
    def _pollers(self) -> tuple[Poller[Any], ...]:
        dcgm = [self._dcgm_poller] if self._dcgm else []
        others: list[Poller[Any]] = [self._host_poller, self._process_poller, self._rdma_poller, self._netdev_poller]
        return self._nvml_poller, self._amdgpu_poller, *dcgm, *others

    def _amd_gpus(self) -> tuple[GpuReading, ...]:
        readings, source = self._amdgpu_poller.latest or (), self._amdgpu_poller.status()
        if source.state != "stalled":
            return readings
        return tuple(replace(each, gpu=replace(each.gpu, state="stalled", detail=source.detail)) for each in readings)

    async def _poll_processes(self, asked_pids: Collection[int], timeout_s: float) -> None:
        gpu_pids = self._gpu_pids
        await self._process_poller.poll(lambda: self.processes.read(asked_pids, gpu_pids), timeout_s)

    def _status(self, poller: Poller[Any]) -> Source:
        source = poller.status()
        if poller not in (self._nvml_poller, self._amdgpu_poller) or source.state != "ok":
            return source
        gpus = [reading.gpu for reading in poller.latest or ()]
        troubled = [gpu for gpu in gpus if gpu.state != "ok"]
        if not troubled:
            return source
        states = {gpu.state for gpu in gpus}
        state = next((state for state in ("stalled", "ok", "denied") if state in states), "failed")
        return replace(source, state=state, detail=f"GPU {troubled[0].index}: {troubled[0].detail}")
