"""GPU performance monitoring: activity and traffic between two samples, on Hopper and later."""

import contextlib
import ctypes
import math
import re
import time

import pynvml

from mltop.collectors.nvml.calls import CallError, Code, Handle, call, first_supported
from mltop.collectors.nvml.probe import Fields, explain

# The counters refresh every 100 ms, and samples must be further apart than that.
MIN_INTERVAL_S = 0.11

ACTIVITY_METRICS = {2: "sm_active_pct", 3: "sm_occupancy_pct", 5: "tensor_active_pct", 10: "dram_active_pct"}
# NVLink's two ids come in the opposite order to PCIe's.
_TRAFFIC_METRICS = {
    20: "pcie_tx_bytes_per_s",
    21: "pcie_rx_bytes_per_s",
    60: "nvlink_rx_bytes_per_s",
    61: "nvlink_tx_bytes_per_s",
}
_MIB = 2**20

# The request grows with every release under one version number, so a newer library may expect more than we declare.
_REQUEST_BYTES = 65536

_VOLTA, _HOPPER, _UNKNOWN_ARCHITECTURE = 5, 9, 2**32 - 1
_CONSUMER_NAME = re.compile(r"GeForce|TITAN", re.IGNORECASE)
_USE_DCGM = "Point `--dcgm URL` at a dcgm-exporter to get it."
_USE_POWER = "Judge its load by power and memory utilization."


class Sampler:
    """Takes GPM samples of a whole GPU or, given its id, of one MIG instance."""

    def __init__(self, handle: Handle, instance: int | None = None) -> None:
        self._handle = handle
        self._instance = instance
        self._metrics = ACTIVITY_METRICS | (_TRAFFIC_METRICS if instance is None else {})
        self._samples: list[Handle] = []
        self._sampled_at: float | None = None
        self._fields: Fields | None = None

    def read(self) -> Fields | None:
        """Return the metrics between the last two samples, or None until there are two."""
        if self._sampled_at is not None and time.monotonic() - self._sampled_at < MIN_INTERVAL_S:
            return self._fields
        while len(self._samples) < 2:
            self._samples.append(call("nvmlGpmSampleAlloc"))
        older, newer = self._samples
        has_older = self._sampled_at is not None
        self._sampled_at = self._fields = None
        if self._instance is None:
            call("nvmlGpmSampleGet", self._handle, newer)
        else:
            call("nvmlGpmMigSampleGet", self._handle, self._instance, newer)
        self._sampled_at = time.monotonic()
        self._samples.reverse()
        if has_older:
            self._fields = self._between(older, newer)
        return self._fields

    def close(self) -> None:
        while self._samples:
            with contextlib.suppress(CallError):
                call("nvmlGpmSampleFree", self._samples.pop())

    def _between(self, older: Handle, newer: Handle) -> Fields:
        request = pynvml.c_nvmlGpmMetricsGet_t(version=1, numMetrics=len(self._metrics), sample1=older, sample2=newer)
        ctypes.resize(request, max(_REQUEST_BYTES, ctypes.sizeof(request)))
        for slot, metric_id in enumerate(self._metrics):
            request.metrics[slot].metricId = metric_id
        call("nvmlGpmMetricsGet", request)
        fields = {}
        for slot, (metric_id, field) in enumerate(self._metrics.items()):
            metric = request.metrics[slot]
            if metric.nvmlReturn or not math.isfinite(metric.value) or metric.value < 0:
                continue
            if metric_id in _TRAFFIC_METRICS:
                fields[field] = round(metric.value * _MIB, 1)
            elif metric.value < 101:
                fields[field] = round(min(metric.value, 100.0), 1)
        return fields


class Gpm:
    """One GPU's samplers, and the reason if they give nothing."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._samplers: dict[int | None, Sampler] = {}
        self._supported: bool | None = None
        self._architecture: int | None = None
        self._error: Exception | None = None
        self._measured = False
        self._no_instances = False

    def read(self, instances: list[int | None]) -> dict[int | None, Fields]:
        """Return the metrics of each MIG instance by id, or those of the whole GPU under None."""
        for gone in self._samplers.keys() - instances:
            self._samplers.pop(gone).close()
        results: dict[int | None, Fields] = {}
        self._error = None
        self._no_instances = not instances
        for instance in instances:
            try:
                if (fields := self._sampler(instance).read()) is not None:
                    results[instance] = fields
            except Exception as error:
                if isinstance(error, CallError) and error.lost:
                    raise
                self._error = error.with_traceback(None)
        self._measured = any(name in fields for fields in results.values() for name in ACTIVITY_METRICS.values())
        if results and not self._measured:
            self._error = CallError("nvmlGpmMetricsGet", Code.NOT_SUPPORTED)
        return results

    def provenance(self, name: str | None) -> Fields:
        """Return the fields that say where the latest activity came from, or why there was none."""
        if self._measured:
            return {"activity_source": "gpm"}
        if self._no_instances:
            return {"activity_detail": "MIG is on, and no instance is visible. List them with `nvidia-smi -L`."}
        if self._error is None:
            return {}
        if not (isinstance(self._error, CallError) and self._error.absent):
            return {"activity_detail": explain("SM activity", self._error)}
        if self._architecture is None:
            try:
                self._architecture = call("nvmlDeviceGetArchitecture", self._handle)
            except CallError:
                self._architecture = _UNKNOWN_ARCHITECTURE
        if self._architecture < _HOPPER:
            cause = "NVML reports SM activity only on Hopper and later GPUs."
        else:
            cause = "This GPU or its driver does not report SM activity (GPM, from Hopper on)."
        dcgm_helps = self._architecture >= _VOLTA and not _CONSUMER_NAME.search(name or "")
        return {"activity_detail": f"{cause} {_USE_DCGM if dcgm_helps else _USE_POWER}"}

    def close(self) -> None:
        while self._samplers:
            self._samplers.popitem()[1].close()

    def _sampler(self, instance: int | None) -> Sampler:
        if self._supported is None:
            # If the driver lacks this query, the samples themselves will tell.
            self._supported = first_supported(
                lambda: bool(call("nvmlGpmQueryDeviceSupport", self._handle).isSupportedDevice), lambda: True
            )
        if not self._supported:
            raise CallError("nvmlGpmQueryDeviceSupport", Code.NOT_SUPPORTED)
        if instance not in self._samplers:
            self._samplers[instance] = Sampler(self._handle, instance)
        return self._samplers[instance]
