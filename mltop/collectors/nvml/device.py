"""Reads one GPU: schedules the calls, and reports the GPU as lost or denied when they fail."""

import contextlib
import queue
import time
from collections.abc import Callable

from mltop.collectors.nvml import figures, mig, traffic
from mltop.collectors.nvml.calls import CallError, Code, Handle, handle_of
from mltop.collectors.nvml.clients import Clients
from mltop.collectors.nvml.events import XidEvents
from mltop.collectors.nvml.gpm import MIN_INTERVAL_S, Gpm
from mltop.collectors.nvml.probe import Fields, Probe, explain
from mltop.collectors.nvml.protocol import Answer, Identified, Reply
from mltop.model.gpu import Gpu
from mltop.model.readings import GpuClient, GpuReading

_SLOW_PERIOD_S = 3.0
_PCIE_PERIOD_S = 2.0
_MIG_PERIOD_S = 3.0
_HEALTH_PERIOD_S = 5.0

_FAULTS: dict[int, str] = {
    Code.GPU_IS_LOST: "The GPU has fallen off the bus. Look for `Xid` in `dmesg`, then reboot.",
    Code.RESET_REQUIRED: "The GPU needs a reset. Stop its processes and run `sudo nvidia-smi --gpu-reset`, or reboot.",
    Code.NO_PERMISSION: "This user has no permission to open the GPU. Ask the scheduler or container runtime for it.",
    Code.UNKNOWN: "The driver returns only unknown errors for this GPU. Look for `Xid` in `dmesg`, then reset it.",
}
_MIG_DETAIL = "NVML has no utilization for a GPU that MIG divides. Look at the activity of its instances."

# An integrated GPU has no memory of its own, and reports a PCIe link that does not exist.
_NOT_WHEN_UNIFIED = ("memory_used_", "memory_total_", "memory_reserved_", "pcie_")


def watch(index: int, inbox: queue.SimpleQueue[None], send: Callable[[Reply], None]) -> None:
    """Answer each request in the inbox with a reading of the GPU."""
    events = XidEvents()
    device = None
    while True:
        inbox.get()
        try:
            if device is None:
                device = _Device(handle_of(index), events)
                send(Identified(Gpu(index=index, vendor="nvidia", **device.identify())))
            fields, clients = device.read()
        except CallError as error:
            # A GPU that comes back has been reset, so nothing from before is worth keeping.
            if device:
                device.close()
            device = clients = None
            state = "denied" if error.code == Code.NO_PERMISSION else "lost"
            fields = {"state": state, "detail": _FAULTS.get(error.code) or explain("this GPU", error)}
        new_xids = None
        with contextlib.suppress(Exception):
            new_xids = events.take()
        gpu = Gpu(index=index, vendor="nvidia", **fields)
        send(Answer(GpuReading(gpu=gpu, read_at=time.monotonic(), clients=clients), new_xids))


class _Device:
    """The state that belongs to one NVML handle. Raises `CallError` once the whole GPU is unreachable."""

    def __init__(self, handle: Handle, events: XidEvents) -> None:
        self._handle = handle
        self._events = events
        self._probe = Probe(handle)
        self._mig_enabled: bool | None = None
        self._mig_devices: list[mig.MigDevice] = []
        self._clients = Clients(self._probe)
        self._gpm = Gpm(handle, [None])
        self._nvlink = traffic.Nvlink()
        self._reads = 0
        self._read_at = 0.0

    def identify(self) -> Fields:
        fields: Fields = {}
        # The library may have cached part of a lost GPU's identity.
        for figure, read in figures.IDENTITY.items():
            with contextlib.suppress(CallError):
                fields |= self._probe.gather({figure: read}, constant=True)
        return fields

    def read(self) -> tuple[Fields, tuple[GpuClient, ...] | None]:
        probe = self._probe
        if probe.due("Xid events", _HEALTH_PERIOD_S):
            probe.attempt("Xid events", self._events.register, self._handle)
        if self._reads == 1:
            # The second reading is the first with rates, and must not come too soon to have them.
            time.sleep(max(self._read_at + MIN_INTERVAL_S - time.monotonic(), 0))
        fields = self._sensors()
        fields = probe.gather({**figures.IDENTITY, **figures.MAXIMA}, _HEALTH_PERIOD_S, constant=True) | fields
        fields |= probe.gather(figures.SLOW_SENSORS, _SLOW_PERIOD_S) | probe.gather(figures.HEALTH, _HEALTH_PERIOD_S)
        fields |= self._activity(fields.get("name"))
        fields = self._traffic(fields) | fields
        clients = self._clients.read(self._mig_devices if self._mig_enabled else None, bool(fields.get("util_pct")))
        fields["detail"] = probe.detail() or (_MIG_DETAIL if self._mig_enabled else None)
        if fields.get("memory_unified"):
            fields = {name: value for name, value in fields.items() if not name.startswith(_NOT_WHEN_UNIFIED)}
        self._reads += 1
        self._read_at = time.monotonic()
        return fields, clients

    def close(self) -> None:
        self._gpm.close()

    def _sensors(self) -> Fields:
        fields = self._probe.gather(figures.SENSORS)
        if not fields:
            for figure in figures.SENSORS:
                error = self._probe.failures.get(figure)
                if isinstance(error, CallError) and error.code != Code.AVOIDED:
                    raise error
        return fields

    def _activity(self, gpu_name: str | None) -> Fields:
        if self._probe.due("the MIG mode", _MIG_PERIOD_S):
            self._look_for_instances()
        activity, provenance = self._gpm.read(gpu_name)
        instances = mig.read_instances(self._mig_devices, activity, self._probe)
        return {**activity.get(None, {}), **provenance, "mig_enabled": self._mig_enabled, "instances": instances}

    def _look_for_instances(self) -> None:
        before = (bool(self._mig_enabled), [(device.instance, device.uuid) for device in self._mig_devices])
        self._mig_enabled = self._probe.attempt("the MIG mode", mig.is_enabled, self._handle)
        self._mig_devices = []
        if self._mig_enabled:
            self._mig_devices = self._probe.attempt("MIG instances", mig.list_devices, self._probe) or []
        # Handles and ids are reused for different instances after a reconfiguration.
        if before != (bool(self._mig_enabled), [(device.instance, device.uuid) for device in self._mig_devices]):
            self._gpm.close()
            instances = [device.instance for device in self._mig_devices]
            self._gpm = Gpm(self._handle, instances if self._mig_enabled else [None])
            self._probe.forget("an instance's")

    def _traffic(self, known: Fields) -> Fields:
        fields: Fields = {}
        if not known.keys() >= {"nvlink_tx_bytes_per_s", "nvlink_rx_bytes_per_s"}:
            fields |= self._probe.gather({"NVLink traffic": self._nvlink.read})
        else:
            self._probe.forget("NVLink traffic")
        if not known.keys() >= {"pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s"}:
            fields |= self._probe.gather({"PCIe traffic": traffic.pcie}, _PCIE_PERIOD_S)
        else:
            self._probe.forget("PCIe traffic")
        return fields
