"""GPU performance monitoring: activity and traffic between two samples, on Hopper and later."""

import contextlib
import ctypes
import math
import re
import time
from collections.abc import Iterable

import pynvml

from mltop.collectors.nvml.calls import CallError, Handle, call, first_supported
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

    def __init__(self, handle: Handle, instance: int | None) -> None:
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
    """The samplers of one GPU's MIG instances, or under None that of the whole GPU."""

    def __init__(self, handle: Handle, instances: Iterable[int | None]) -> None:
        self._handle = handle
        self._samplers = {instance: Sampler(handle, instance) for instance in instances}
        self._supported: bool | None = None
        self._architecture: int | None = None

    def read(self, gpu_name: str | None) -> tuple[dict[int | None, Fields], Fields]:
        """Return the metrics by instance, and the fields that say where they came from or why there are none."""
        if not self._samplers:
            return {}, {"activity_detail": "MIG is on, and no instance is visible. List them with `nvidia-smi -L`."}
        results: dict[int | None, Fields] = {}
        failure = None
        for instance, sampler in self._samplers.items():
            try:
                if not self._is_supported():
                    return {}, self._explain_unsupported(gpu_name)
                if (fields := sampler.read()) is not None:
                    results[instance] = fields
            except Exception as error:
                if isinstance(error, CallError) and error.lost:
                    raise
                failure = error.with_traceback(None)
        if any(name in fields for fields in results.values() for name in ACTIVITY_METRICS.values()):
            return results, {"activity_source": "gpm"}
        if results or (isinstance(failure, CallError) and failure.absent):
            return results, self._explain_unsupported(gpu_name)
        return {}, {"activity_detail": explain("SM activity", failure) if failure else None}

    def close(self) -> None:
        for sampler in self._samplers.values():
            sampler.close()

    def _is_supported(self) -> bool:
        if self._supported is None:
            # If the driver lacks this query, the samples themselves will tell.
            self._supported = first_supported(
                lambda: bool(call("nvmlGpmQueryDeviceSupport", self._handle).isSupportedDevice), lambda: True
            )
        return self._supported

    def _explain_unsupported(self, gpu_name: str | None) -> Fields:
        if self._architecture is None:
            try:
                self._architecture = call("nvmlDeviceGetArchitecture", self._handle)
            except CallError:
                self._architecture = _UNKNOWN_ARCHITECTURE
        if self._architecture < _HOPPER:
            cause = "NVML reports SM activity only on Hopper and later GPUs."
        else:
            cause = "This GPU or its driver does not report SM activity (GPM, from Hopper on)."
        dcgm_helps = self._architecture >= _VOLTA and not _CONSUMER_NAME.search(gpu_name or "")
        return {"activity_detail": f"{cause} {_USE_DCGM if dcgm_helps else _USE_POWER}"}
