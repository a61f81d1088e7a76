"""The processes on one GPU, merged from the driver's compute, graphics and MPS lists."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pynvml
from msgspec.structs import replace

from mltop.collectors.nvml.calls import CallError, Handle, array, call_symbol, first_supported
from mltop.collectors.nvml.figures import available
from mltop.collectors.nvml.mig import MigDevice
from mltop.collectors.nvml.probe import Probe
from mltop.collectors.nvml.utilization import Utilization
from mltop.model.readings import GpuClient

_SLOW_LISTS_PERIOD_S = 3.0
_NO_INSTANCE = 2**32 - 1
_NO_MEMORY = 2**64 - 1

_SYMBOLS = {
    "compute": "nvmlDeviceGetComputeRunningProcesses",
    "graphics": "nvmlDeviceGetGraphicsRunningProcesses",
    "mps": "nvmlDeviceGetMPSComputeRunningProcesses",
}


class _ProcessInfoV1(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("usedGpuMemory", ctypes.c_ulonglong))


# `_v2` comes first because the entries of `_v3` are longer in early 535 drivers than in all others.
_VERSIONS = (("_v2", pynvml.c_nvmlProcessInfo_v2_t), ("_v3", pynvml.c_nvmlProcessInfo_v2_t), ("", _ProcessInfoV1))


class Clients:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._utilization = Utilization(probe.handle)
        self._slow: list[GpuClient] = []
        self._slow_alive: set[int] = set()

    def read(self, mig_devices: Sequence[MigDevice] | None, device_busy: bool) -> tuple[GpuClient, ...] | None:
        """Return the GPU's processes, or None if they cannot be listed. `mig_devices` is None unless MIG is on."""

        def listed(kind: str) -> list[GpuClient] | None:
            return self._probe.attempt(f"{kind} processes", self._list, kind, mig_devices or ())

        compute = listed("compute")
        # A process that has ended would otherwise linger, and look like one from another PID namespace.
        if self._probe.due("slow lists", _SLOW_LISTS_PERIOD_S) or _alive(self._slow) != self._slow_alive:
            self._slow = [*(listed("graphics") or ()), *(listed("mps") or ())]
            self._slow_alive = _alive(self._slow)
        if compute is None and not self._slow:
            return None
        clients = _merged([*(compute or ()), *self._slow])
        if mig_devices is not None:
            return clients

        pids = {client.pid for client in clients}
        shares = self._probe.attempt("process utilization", self._utilization.read, pids, device_busy)
        return tuple(_with_share(client, (shares or {}).get(client.pid), device_busy) for client in clients)

    def _list(self, kind: str, mig_devices: Sequence[MigDevice]) -> list[GpuClient]:
        """Return the processes of one kind. Under MIG each instance lists its own, and the GPU only to root."""
        clients: list[GpuClient] = []
        errors = []
        sources = [*((device.handle, device.instance) for device in mig_devices), (self._probe.handle, None)]
        for handle, instance in sources:
            try:
                found = _clients(kind, handle, instance)
            except CallError as error:
                if error.lost:
                    raise
                errors.append(error)
                continue
            placed = {client.pid for client in clients}
            clients += [client for client in found if client.instance is not None or client.pid not in placed]
        if len(errors) == len(sources):
            raise errors[0]
        return clients


def _clients(kind: str, handle: Handle, instance: int | None) -> list[GpuClient]:
    def entries(suffix: str, entry: Any) -> list[Any]:
        return array(entry, lambda buffer, count: call_symbol(_SYMBOLS[kind] + suffix, handle, count, buffer))

    clients = []
    for entry in first_supported(*(partial(entries, *version) for version in _VERSIONS)):
        own = available(getattr(entry, "gpuInstanceId", _NO_INSTANCE)) if instance is None else instance
        memory = None if entry.usedGpuMemory == _NO_MEMORY else entry.usedGpuMemory
        if entry.pid:
            clients.append(GpuClient(pid=entry.pid, instance=own, kinds=(kind,), memory_bytes=memory))
    return clients


def _merged(clients: Iterable[GpuClient]) -> tuple[GpuClient, ...]:
    """Return one entry for each process and instance. Every list has its whole memory, so sizes are not added."""
    merged: dict[tuple[int, int | None], GpuClient] = {}
    for client in clients:
        key = (client.pid, client.instance)
        if earlier := merged.get(key):
            sizes = [size for size in (earlier.memory_bytes, client.memory_bytes) if size is not None]
            kinds = tuple(dict.fromkeys(earlier.kinds + client.kinds))
            client = replace(client, kinds=kinds, memory_bytes=max(sizes, default=None))
        merged[key] = client
    return tuple(merged.values())


def _with_share(client: GpuClient, pct: float | None, device_busy: bool) -> GpuClient:
    # The work of MPS clients may be credited to their server, so silence does not show that they are idle.
    hidden = not pct and device_busy and "mps" in client.kinds
    return replace(client, sm_util_pct=None if hidden else pct)


def _alive(clients: Iterable[GpuClient]) -> set[int]:
    return {client.pid for client in clients if os.path.exists(f"/proc/{client.pid}")}
