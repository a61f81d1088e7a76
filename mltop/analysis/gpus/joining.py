"""Joins GPU readings with processes, the host and DCGM."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from msgspec.structs import asdict, replace

from mltop.model.gpu import Gpu
from mltop.model.process import GpuUse
from mltop.model.readings import GpuReading, ProcessReading, Readings

_BUSY_PCT = 10  # at this utilization, even one busy SM no longer rounds to zero
_ONLY_ZEROS = "DCGM reports only zeros for this GPU. If that outlasts a minute of work, restart DCGM or its exporter."


def join_gpus(
    readings: Readings, processes: Mapping[int, ProcessReading]
) -> tuple[tuple[Gpu, ...], dict[int, list[GpuUse]]]:
    """Return the GPUs, and each PID's uses of them."""
    gpus, uses = [], defaultdict(list)
    for gpu, reading in zip(number_gpus(readings.gpus), readings.gpus, strict=True):
        age_s = None if reading.read_at is None else round(max(readings.now - reading.read_at, 0), 2)
        gpu = _with_dcgm(replace(gpu, age_s=age_s), readings)
        if gpu.memory_unified and gpu.memory_total_bytes is None and "memory_total_bytes" in readings.host:
            used, total = (cast("int", readings.host[name]) for name in ("memory_used_bytes", "memory_total_bytes"))
            gpu = replace(gpu, memory_used_bytes=used, memory_total_bytes=total)
        if reading.clients is not None and readings.processes is not None:
            known = [each for each in reading.clients if each.pid in processes and processes[each.pid].may_use_gpu]
            for each in known:
                figures = asdict(each)
                uses[figures.pop("pid")].append(GpuUse(index=gpu.index, **figures))
            unresolved = {each.pid for each in reading.clients} - {each.pid for each in known}
            gpu = replace(
                gpu,
                pids=tuple(dict.fromkeys(each.pid for each in known)),
                unresolved_pids=tuple(sorted(unresolved)),
                memory_unattributed_bytes=_unattributed(gpu, [each.memory_bytes for each in known]),
            )
        gpus.append(gpu)
    return tuple(gpus), uses


def number_gpus(readings: Sequence[GpuReading]) -> list[Gpu]:
    """Return the GPUs with unique indices: NVML's own, and other vendors' after them."""
    offset = 1 + max((each.gpu.index for each in readings if each.gpu.vendor == "nvidia"), default=-1)
    gpus = (each.gpu for each in readings)
    return [gpu if gpu.vendor == "nvidia" else replace(gpu, index=gpu.index + offset) for gpu in gpus]


def _unattributed(gpu: Gpu, held: list[int | None]) -> int | None:
    if gpu.memory_used_bytes is None or gpu.memory_unified or None in held:
        return None
    return max(gpu.memory_used_bytes - sum(filter(None, held)), 0)


def _with_dcgm(gpu: Gpu, readings: Readings) -> Gpu:
    source = next((source for source in readings.sources if source.name == "dcgm"), None)
    if source is None or gpu.vendor != "nvidia" or gpu.activity_source or gpu.state != "ok":
        return gpu
    if source.state != "ok":
        return replace(gpu, activity_detail=source.detail)
    own = {each.instance: each for each in readings.dcgm if each.uuid == gpu.uuid}
    if not own:
        return replace(gpu, activity_detail="The dcgm-exporter does not list this GPU. Name the one on this node.")

    def figures(instance: int | None) -> dict[str, float | None]:
        return asdict(own[instance].activity) if instance in own else {}

    parts = [None, *(each.id for each in gpu.instances)]
    values = [value for part in parts for value in figures(part).values() if value is not None]
    if not values:
        detail = "The dcgm-exporter has no values for this GPU. Restart it if MIG has changed, and stop any profiler."
        return replace(gpu, activity_detail=detail)
    util_pct = own[None].util_pct if None in own else None
    # When DCGM's sampling fails, as after an Xid 31, it goes on reporting zeros without an error.
    if not any(values) and not util_pct:
        if gpu.util_pct is None or gpu.util_pct >= _BUSY_PCT:
            return replace(gpu, activity_detail=_ONLY_ZEROS)
        util_pct = 0
    return replace(
        gpu,
        activity_util_pct=util_pct,
        activity_source="dcgm",
        activity_detail=next(iter(own.values())).detail,
        instances=tuple(replace(each, **figures(each.id)) for each in gpu.instances),
        **figures(None),
    )
