"""Asks NVML directly, without mltop's workarounds, and prints the answer as JSON. An error is an answer too.

python -m tools.gpu_kit.nvml_probe UUID QUESTION
"""

import contextlib
import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

Handle = Any
Answer = dict[str, Any]

ALL_LINKS = 0xFFFFFFFF
NOBODY = 65534
FOLLOW_INTERVAL_S = 0.25
# The members of a field's value, by its `valueType`.
VALUE_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
# Field ids with their scopes.
COUNTERS = {
    "pcie_tx_bytes": (197, 0),
    "pcie_rx_bytes": (198, 0),
    "nvlink_tx_kib": (138, ALL_LINKS),
    "nvlink_rx_kib": (139, ALL_LINKS),
    "nvlink5_tx_bytes": (202, ALL_LINKS),
    "nvlink5_rx_bytes": (204, ALL_LINKS),
}
GPM_METRICS = {
    "graphics_pct": 1,
    "sm_active_pct": 2,
    "sm_occupancy_pct": 3,
    "tensor_active_pct": 5,
    "dram_active_pct": 10,
    "pcie_tx_mib_per_s": 20,
    "pcie_rx_mib_per_s": 21,
}
# Functions of pynvml, without `nvmlDeviceGet`, with their arguments after the handle.
READINGS = {
    "utilization": ("UtilizationRates",),
    "memory": ("MemoryInfo", nvml.nvmlMemory_v2),
    "power_mw": ("PowerUsage",),
    "power_limit_mw": ("EnforcedPowerLimit",),
    "energy_mj": ("TotalEnergyConsumption",),
    "temperature_c": ("Temperature", nvml.NVML_TEMPERATURE_GPU),
    "sm_clock_mhz": ("ClockInfo", nvml.NVML_CLOCK_SM),
    "memory_clock_mhz": ("ClockInfo", nvml.NVML_CLOCK_MEM),
    "clock_reasons": ("CurrentClocksThrottleReasons",),
    "performance_state": ("PerformanceState",),
    "processes": ("ComputeRunningProcesses",),
}


def attempt(function: Callable[..., Any], *arguments: object) -> Any:
    """Return what the function does as plain data, or `error CODE: TEXT`."""
    try:
        return plain(function(*arguments))
    except nvml.NVMLError as error:
        return f"error {error.value}: {error}"
    except nvml.NVMLLibraryMismatchError:
        return f"error {nvml.NVML_ERROR_FUNCTION_NOT_FOUND}: the driver is older than pynvml"


def plain(value: Any) -> Any:
    if isinstance(value, ctypes.Structure):
        return {field[0]: getattr(value, field[0]) for field in value._fields_}
    if isinstance(value, nvml.nvmlFriendlyObject):
        return vars(value)
    return [plain(each) for each in value] if isinstance(value, list) else value


def microseconds_ago(seconds: float) -> int:
    return round((time.time() - seconds) * 1e6)


def process_samples(gpu: Handle, seconds: float) -> Any:
    return nvml.nvmlDeviceGetProcessUtilization(gpu, microseconds_ago(seconds))


def gpm_over(gpu: Handle, seconds: float) -> Answer:
    """Return the GPM metrics between two samples that far apart."""
    with contextlib.ExitStack() as allocated:
        older, newer = nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()
        for sample in (older, newer):
            allocated.callback(nvml.nvmlGpmSampleFree, sample)
        nvml.nvmlGpmSampleGet(gpu, older)
        time.sleep(seconds)
        nvml.nvmlGpmSampleGet(gpu, newer)
        request = nvml.c_nvmlGpmMetricsGet_t(version=1, numMetrics=len(GPM_METRICS), sample1=older, sample2=newer)
        ctypes.resize(request, 65536)  # a library newer than the binding expects a longer request
        for position, metric_id in enumerate(GPM_METRICS.values()):
            request.metrics[position].metricId = metric_id
        nvml.nvmlGpmMetricsGet(request)
    return {
        name: f"error {metric.nvmlReturn}" if metric.nvmlReturn else round(metric.value, 2)
        for name, metric in zip(GPM_METRICS, request.metrics, strict=False)
    }


def reading(gpu: Handle) -> Answer:
    """The figures that mltop's findings rest on, over a quarter of a second."""
    began = time.monotonic()
    answer = {"gpm": attempt(gpm_over, gpu, FOLLOW_INTERVAL_S)}
    time.sleep(max(began + FOLLOW_INTERVAL_S - time.monotonic(), 0))
    for name, (function, *arguments) in READINGS.items():
        answer[name] = attempt(getattr(nvml, f"nvmlDeviceGet{function}"), gpu, *arguments)
    return {"time": time.time(), **answer, "process_samples": attempt(process_samples, gpu, 1)}


def follow(gpu: Handle) -> Answer:
    """Print a reading a line, until killed."""
    while True:
        print(json.dumps(reading(gpu)), flush=True)


def identity(gpu: Handle) -> Answer:
    return {
        "name": attempt(nvml.nvmlDeviceGetName, gpu),
        "uuid": nvml.nvmlDeviceGetUUID(gpu),
        "driver": attempt(nvml.nvmlSystemGetDriverVersion),
        "architecture": attempt(nvml.nvmlDeviceGetArchitecture, gpu),
        **reading(gpu),
    }


def latency(gpu: Handle) -> Answer:
    """How long the slower calls of one read take."""

    def timed(call: Callable[[], object]) -> Answer:
        times_ms = []
        for _ in range(20):
            began = time.perf_counter()
            call()
            times_ms.append(round((time.perf_counter() - began) * 1000, 3))
            time.sleep(0.01)
        return {"median_ms": statistics.median_high(times_ms), "longest_ms": max(times_ms)}

    calls = {
        "compute list": lambda: nvml.nvmlDeviceGetComputeRunningProcesses(gpu),
        "graphics list": lambda: nvml.nvmlDeviceGetGraphicsRunningProcesses(gpu),
        "process utilization": lambda: process_samples(gpu, 1.5),
        "two GPM samples and their metrics": lambda: attempt(gpm_over, gpu, 0),
    }
    return {name: attempt(timed, call) for name, call in calls.items()}


def gpm(gpu: Handle) -> Answer:
    """GPM for a user without privileges, by the seconds between its two samples."""
    return {"uid": os.geteuid(), "by_gap": {gap: attempt(gpm_over, gpu, gap) for gap in (0.01, 0.05, 0.1, 0.11, 0.25)}}


def samples(gpu: Handle) -> Answer:
    """The utilization samples of each process, and the call that says how many there are."""
    count = ctypes.c_uint(0)
    sizing = nvml._nvmlGetFunctionPointer("nvmlDeviceGetProcessUtilization")
    code = sizing(gpu, None, ctypes.byref(count), ctypes.c_ulonglong(microseconds_ago(1)))
    return {
        "sizing_code": code,
        "sizing_count": count.value,
        "last_second": attempt(process_samples, gpu, 1),
        "last_10_seconds": attempt(process_samples, gpu, 10),
    }


def counters(gpu: Handle) -> Answer:
    """The PCIe and NVLink counters with their C types, since one of 32 bits wraps within a second."""

    def read(field_and_scope: tuple[int, int]) -> Answer:
        (field,) = nvml.nvmlDeviceGetFieldValues(gpu, [field_and_scope])
        if field.nvmlReturn:
            raise nvml.NVMLError(field.nvmlReturn)
        member = VALUE_TYPES[field.valueType]
        return {"type": member, "value": getattr(field.value, member)}

    return {name: attempt(read, field) for name, field in COUNTERS.items()}


def lists(gpu: Handle) -> Answer:
    """The PID and memory of each compute process, from both versions of the call."""

    def read(version: str) -> list[tuple[int, int]]:
        # Twice the room that is declared, since early 535 drivers write longer entries.
        entries, count = (nvml.c_nvmlProcessInfo_v2_t * 2048)(), ctypes.c_uint(1024)
        function = nvml._nvmlGetFunctionPointer(f"nvmlDeviceGetComputeRunningProcesses_{version}")
        if code := function(gpu, ctypes.byref(count), entries):
            raise nvml.NVMLError(code)
        return sorted((each.pid, each.usedGpuMemory) for each in entries[: count.value])

    return {version: attempt(read, version) for version in ("v2", "v3")}


QUESTIONS = {each.__name__: each for each in (follow, identity, latency, gpm, samples, counters, lists)}


def main(uuid: str, question: str) -> None:
    def ask() -> Answer:
        nvml.nvmlInit()
        if nvml.nvmlDeviceGetCount() == 1:  # even if CUDA knows it by another UUID
            return QUESTIONS[question](nvml.nvmlDeviceGetHandleByIndex(0))
        return QUESTIONS[question](nvml.nvmlDeviceGetHandleByUUID(uuid))

    if question == "gpm" and os.geteuid() == 0:
        attempt(nvml._LoadNvmlLibrary)  # from a folder that the other user may not be able to read
        with contextlib.suppress(OSError):  # a user namespace may have no other user; the answer names the UID
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
    answer = attempt(ask)
    print(json.dumps({"error": answer} if isinstance(answer, str) else answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
