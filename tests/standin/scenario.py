"""Writes GPUs as the text that nvml/scenario.c reads."""

from collections.abc import Iterator
from dataclasses import fields
from urllib.parse import quote

from tests.standin.hardware import AUTO, Fault, Gpm, Gpu, Mig, Proc

MAX_GPUS = 64
MAX_MIG_SLOTS = 16
MEMORY_NOT_AVAILABLE = 2**64 - 1
GPM_SHARES_OF_UTIL = {"graphics": 1.0, "sm": 0.9, "occupancy": 0.4, "tensor": 0.5, "dram": 0.4}


def render(system: dict, faults: dict[str, Fault], gpus: list[Gpu]) -> str:
    if len(gpus) > MAX_GPUS:
        raise ValueError(f"the stand-in has room for {MAX_GPUS} GPUs")
    lines = [*_figures(system), *_faults(faults)]
    for gpu in gpus:
        lines += _gpu(gpu)
    return "\n".join(lines) + "\n"


def _gpu(gpu: Gpu) -> Iterator[str]:
    figures = _values(gpu)
    figures["nvlinks_down"] = sum(1 << link for link in set(gpu.nvlinks_down))
    if gpu.mig_mode is AUTO:
        figures["mig_mode"] = bool(gpu.migs)
    if gpu.memory_used is AUTO:
        figures["memory_used"] = _memory_of([gpu, *gpu.migs])
    yield "gpu"
    yield from _device(figures, gpu.util or 0)
    yield from _faults(gpu.faults)
    yield from (f"xid {xid:d}" for xid in gpu.xids)
    yield from (f"sample {s.pid:d} {round(s.age_s * 1e6)} {_utilizations(s)}" for s in gpu.samples)
    yield from _migs(gpu)


def _migs(gpu: Gpu) -> Iterator[str]:
    free = set(range(min(gpu.mig_slots, MAX_MIG_SLOTS)))
    for position, mig in enumerate(gpu.migs):
        slot = position if mig.slot is AUTO else mig.slot
        if slot not in free:
            raise ValueError(f"MIG slot {slot} is taken or out of range")
        free.remove(slot)
        figures = _values(mig)
        if mig.memory_used is AUTO:
            figures["memory_used"] = _memory_of([m for m in gpu.migs if m.gpu_instance_id == mig.gpu_instance_id])
        yield f"mig {slot}"
        yield from _device(figures, gpu.util or 0)


def _device(figures: dict, util: int) -> Iterator[str]:
    gpm, processes = figures["gpm"], figures["processes"]
    yield from _figures(figures | {"gpm": gpm is not None, "process_lists": processes is not None})
    if gpm is not None:
        yield from _gpm(gpm, util)
    yield from map(_process, processes or [])


def _gpm(gpm: Gpm, util: int) -> Iterator[str]:
    figures = {name: util * GPM_SHARES_OF_UTIL[name] if v is AUTO else v for name, v in _values(gpm).items()}
    figures |= {f"error.{metric}": error for metric, error in gpm.errors.items()}
    return _figures({f"gpm.{name}": value for name, value in figures.items()})


def _process(process: Proc) -> str:
    if not process.kind or set(process.kind) - set("CGM+"):
        raise ValueError(f"unknown kind of process: {process.kind!r}")
    memory = MEMORY_NOT_AVAILABLE if process.memory is None else int(process.memory)
    return f"process {process.kind} {process.pid:d} {memory} {_utilizations(process)}"


def _utilizations(user) -> str:
    return f"{user.sm_util:d} {user.memory_util:d} {user.encoder_util:d} {user.decoder_util:d}"


def _faults(faults: dict[str, Fault]) -> Iterator[str]:
    for glob, fault in faults.items():
        yield f"fault {glob} {fault.error:d} {round(fault.delay_s * 1e6)} {fault.hang:d} {fault.crash:d}"


def _figures(figures: dict) -> Iterator[str]:
    """Plain values only: None is left out, and collections have records of their own."""
    for name, value in figures.items():
        if isinstance(value, str | bytes):
            yield f"figure {name} {quote(value)}"
        elif isinstance(value, int):
            yield f"figure {name} {value:d}"
        elif isinstance(value, float):
            yield f"figure {name} {value:f}"


def _values(instance: Gpu | Mig | Gpm) -> dict:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _memory_of(devices: list[Gpu | Mig]) -> int:
    return sum(process.memory or 0 for device in devices for process in device.processes or [])
