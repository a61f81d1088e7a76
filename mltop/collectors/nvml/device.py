"""Reads one GPU: schedules the calls, and reports the GPU as lost or denied when they fail."""

import contextlib
import time
from collections.abc import Callable

from mltop.collectors.nvml import figures, mig, traffic
from mltop.collectors.nvml.calls import CallError, Code, Handle, handle_of
from mltop.collectors.nvml.clients import Clients
from mltop.collectors.nvml.events import XidEvents
from mltop.collectors.nvml.gpm import MIN_INTERVAL_S, Gpm
from mltop.collectors.nvml.probe import Cadence, Fields, Probe, Table, explain
from mltop.collectors.nvml.protocol import Answer
from mltop.model.gpu import Gpu
from mltop.model.readings import GpuClient, GpuReading

_SLOW_PERIOD_S = 1.0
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


class Device:
    def __init__(self, index: int, on_identity: Callable[[Gpu], None]) -> None:
        self._index = index
        self._on_identity = on_identity
        self._identity: Fields = {}
        self._events = XidEvents()
        self._session: _Session | None = None

    def read(self) -> Answer:
        clients = None
        try:
            self._session = self._session or self._open()
            self._session.probe.attempt("Xid events", self._events.register, self._session.handle)
            fields, clients = self._session.read()
        except CallError as error:
            # A GPU that comes back has been reset, so nothing from before is worth keeping.
            if self._session:
                self._session.close()
            self._session = None
            detail = _FAULTS.get(error.code) or explain("this GPU", error)
            fields = self._identity | {
                "state": "denied" if error.code == Code.NO_PERMISSION else "lost",
                "detail": detail,
            }
        new_xids = None
        with contextlib.suppress(Exception):
            new_xids = self._events.take()
        return Answer(GpuReading(gpu=self._gpu(fields), read_at=time.monotonic(), clients=clients), new_xids)

    def _open(self) -> "_Session":
        session = _Session(handle_of(self._index))
        # The library may have cached part of a lost GPU's identity.
        for figure, read in figures.IDENTITY.items():
            with contextlib.suppress(CallError):
                session.read_constants({figure: read})
            self._identity |= session.constants
        self._on_identity(self._gpu(self._identity))
        return session

    def _gpu(self, fields: Fields) -> Gpu:
        return Gpu(index=self._index, vendor="nvidia", **fields)


class _Session:
    """The state that belongs to one NVML handle. Raises `CallError` once the whole GPU is unreachable."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.probe = Probe()
        self.constants: Fields = {}
        self._constants_known: set[str] = set()
        self._slow = _Polled(figures.SLOW_SENSORS, _SLOW_PERIOD_S)
        self._health = _Polled(figures.HEALTH, _HEALTH_PERIOD_S)
        self._pcie = _Polled({"PCIe traffic": traffic.pcie}, _PCIE_PERIOD_S)
        self._constants_cadence = Cadence(_HEALTH_PERIOD_S)
        self._mig_cadence = Cadence(_MIG_PERIOD_S)
        self._mig_enabled: bool | None = None
        self._mig_devices: list[mig.MigDevice] = []
        self._clients = Clients(handle, self.probe)
        self._gpm = Gpm(handle)
        self._nvlink = traffic.Nvlink()
        self._reads = 0
        self._read_at = 0.0

    def read(self) -> tuple[Fields, tuple[GpuClient, ...] | None]:
        if self._reads == 1:
            # The second reading is the first with rates, and must not come too soon to have them.
            time.sleep(max(self._read_at + MIN_INTERVAL_S - time.monotonic(), 0))
        fields = self._sensors()
        if self._constants_cadence.due():
            self.read_constants({**figures.IDENTITY, **figures.MAXIMA})
        fields = self.constants | fields
        fields |= self._slow.read(self.probe, self.handle) | self._health.read(self.probe, self.handle)
        fields |= self._activity()
        fields = self._traffic(fields) | fields
        clients = self._clients.read(self._mig_devices if self._mig_enabled else None, bool(fields.get("util_pct")))
        fields["detail"] = self.probe.detail() or (_MIG_DETAIL if self._mig_enabled else None)
        if fields.get("memory_unified"):
            fields = {name: value for name, value in fields.items() if not name.startswith(_NOT_WHEN_UNIFIED)}
        self._reads += 1
        self._read_at = time.monotonic()
        return fields, clients

    def read_constants(self, table: Table) -> None:
        for figure, read in table.items():
            if figure not in self._constants_known and (fields := self.probe.attempt(figure, read, self.handle)):
                self.constants |= fields
                self._constants_known.add(figure)

    def close(self) -> None:
        self._gpm.close()

    def _sensors(self) -> Fields:
        fields = self.probe.gather(figures.SENSORS, self.handle)
        if not fields:
            for figure in figures.SENSORS:
                error = self.probe.failures.get(figure)
                if isinstance(error, CallError) and error.code != Code.AVOIDED:
                    raise error
        return fields

    def _activity(self) -> Fields:
        if self._mig_cadence.due():
            self._look_for_instances()
        instances: list[int | None] = [None]
        if self._mig_enabled:
            instances = list(dict.fromkeys(device.instance for device in self._mig_devices))
        activity = self._gpm.read(instances)
        return {
            **activity.get(None, {}),
            **self._gpm.provenance(self.constants.get("name")),
            "mig_enabled": self._mig_enabled,
            "instances": mig.read_instances(self._mig_devices, activity, self.probe),
        }

    def _look_for_instances(self) -> None:
        before = (bool(self._mig_enabled), [(device.instance, device.uuid) for device in self._mig_devices])
        self._mig_enabled = self.probe.attempt("the MIG mode", mig.is_enabled, self.handle)
        self._mig_devices = []
        if self._mig_enabled:
            self._mig_devices = self.probe.attempt("MIG instances", mig.list_devices, self.handle, self.probe) or []
        # Handles and ids are reused for different instances after a reconfiguration.
        if before != (bool(self._mig_enabled), [(device.instance, device.uuid) for device in self._mig_devices]):
            self._gpm.close()
            self._gpm = Gpm(self.handle)
            self.probe.forget("an instance's")

    def _traffic(self, known: Fields) -> Fields:
        fields: Fields = {}
        if not known.keys() >= {"nvlink_tx_bytes_per_s", "nvlink_rx_bytes_per_s"}:
            fields |= self.probe.attempt("NVLink traffic", self._nvlink.read, self.handle) or {}
        else:
            self.probe.forget("NVLink traffic")
        if not known.keys() >= {"pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s"}:
            fields |= self._pcie.read(self.probe, self.handle)
        else:
            self.probe.forget("PCIe traffic")
        return fields


class _Polled:
    """A table of fields that are read once in a period, and cached in between."""

    def __init__(self, table: Table, period_s: float) -> None:
        self._table = table
        self._cadence = Cadence(period_s)
        self._fields: Fields = {}

    def read(self, probe: Probe, handle: Handle) -> Fields:
        if self._cadence.due():
            self._fields = probe.gather(self._table, handle)
        return self._fields
