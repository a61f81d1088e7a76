"""A snapshot with the keys, units and nulls of `gpustat --json`, so that scripts written for it keep working."""

import os
from collections.abc import Mapping
from typing import Any

from mltop.model.gpu import Gpu
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot

_MIB = 2**20


def as_gpustat(snapshot: Snapshot) -> dict[str, Any]:
    processes = {process.pid: process for process in snapshot.processes}
    return {
        "hostname": snapshot.host.name,
        "driver_version": next((gpu.driver_version for gpu in snapshot.gpus if gpu.driver_version), None),
        "query_time": snapshot.time.astimezone().replace(tzinfo=None).isoformat(),
        "gpus": [_gpu(gpu, processes) for gpu in snapshot.gpus],
    }


def _gpu(gpu: Gpu, processes: Mapping[int, Process]) -> dict[str, Any]:
    if gpu.state != "ok":
        return {"index": gpu.index, "name": f"((GPU is {gpu.state}))", "processes": None}
    listed = (_process(processes[pid], gpu) for pid in gpu.pids or () if pid in processes)
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "temperature.gpu": _floor(gpu.temperature_c),
        "fan.speed": _floor(gpu.fan_pct),
        "utilization.gpu": _round(gpu.util_pct),
        "utilization.enc": _round(gpu.encoder_util_pct),
        "utilization.dec": _round(gpu.decoder_util_pct),
        "power.draw": _floor(gpu.power_w),
        "enforced.power.limit": _floor(gpu.power_limit_w),
        "memory.used": None if gpu.memory_unified else _floor(gpu.memory_used_bytes, _MIB),
        "memory.total": None if gpu.memory_unified else _floor(gpu.memory_total_bytes, _MIB),
        "processes": None if gpu.pids is None else list(listed),
    }


def _process(process: Process, gpu: Gpu) -> dict[str, Any]:
    held = sum(use.memory_bytes or 0 for use in process.gpus if use.index == gpu.index)
    return {
        "username": process.user,
        "command": os.path.basename(process.command[0]) if process.command else "?",
        "full_command": process.command or ["?"],
        "gpu_memory_usage": _floor(held or None, _MIB),
        "cpu_percent": process.cpu_pct or 0.0,  # gpustat has no null here
        "cpu_memory_usage": process.rss_bytes,
        "pid": process.pid,
    }


def _floor(value: float | None, unit: int = 1) -> int | None:
    return None if value is None else int(value // unit)


def _round(value: float | None) -> int | None:
    return None if value is None else round(value)
