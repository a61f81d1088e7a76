"""The heat map's metrics, and its cell for each GPU and each rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.arithmetic import to_digits
from mltop.model.gpu import Gpu
from mltop.model.process import SERVERS, Process, ProcessKey
from mltop.model.record import Record
from mltop.model.shares import DEVICE_WAITS, asleep_in_backward, share
from mltop.model.snapshot import Snapshot
from mltop.model.step_time import Counted, step_time, step_time_s
from mltop.model.units import byte_rate, percent, size
from mltop.views.figures import Bounded, pct_of


class HeatMetric(NamedTuple):
    title: str
    help: str
    form: Callable[[float], str] = percent
    limit: float = 100
    grows: bool = False  # the limit doubles until the highest value fits
    width: int = 4


def _share(*phases: str) -> Callable[[Process], float | None]:
    return lambda process: share(process.profile, *phases) if process.profile else None


def _waiting_pct(process: Process) -> float | None:
    """Return the share of time spent waiting for peers or the device. Without a GPU, DDP waits inside backward."""
    if not (profile := process.profile):
        return None
    seen_pct = share(profile, "communication", *DEVICE_WAITS)
    if process.on_gpu or process.cpu_pct is None or (process.world_size or 1) == 1:
        return seen_pct
    return seen_pct + asleep_in_backward(profile, process.cpu_pct + (process.cpu_wait_pct or 0))


STEP = HeatMetric("step", "The time of a step. With ~, an estimate", step_time, 1 / 128, True, 7)
GPU_METRICS: dict[HeatMetric, Callable[[Gpu], float | None]] = {
    HeatMetric("UTIL", "Time with any kernel running"): lambda gpu: gpu.util_pct,
    HeatMetric("SM", "How much of the chip works"): lambda gpu: gpu.sm_active_pct,
    HeatMetric("memory", "In use, of the total"): lambda gpu: pct_of(gpu.memory_used_bytes, gpu.memory_total_bytes),
    HeatMetric("power", "Draw, of the limit"): lambda gpu: pct_of(gpu.power_w, gpu.power_limit_w),
    HeatMetric("temperature", "Of the chip", "{:.0f}°C".format, width=5): lambda gpu: gpu.temperature_c,
    HeatMetric("clock", "SM clock, of its highest"): lambda gpu: pct_of(gpu.sm_clock_mhz, gpu.sm_clock_max_mhz),
}
RANK_METRICS: dict[HeatMetric, Callable[[Process], float | None]] = {
    HeatMetric("waiting", "Host time in collectives, or waiting for the device"): _waiting_pct,
    HeatMetric("data", "Host time in data loading"): _share("data"),
    STEP: step_time_s,
    HeatMetric("CPU", "100% is one core", grows=True, width=5): lambda each: each.cpu_pct,
    HeatMetric("RSS", "Resident memory", size, 2**30, True, 8): lambda each: each.rss_bytes,
    HeatMetric("TCP", "Sent out of its host", byte_rate, 10**6, True, 9): lambda each: each.remote_tcp_tx_bytes_per_s,
}
FAULT, SILENT = "!", "?"


class Cell(Record, frozen=True, array_like=True):
    host: str
    name: str
    key: str | ProcessKey | None  # a GPU's or a process's; None stands for a host that has sent nothing
    values: tuple[Bounded | None, ...]  # in the order of GPU_METRICS or RANK_METRICS
    mark: str = ""
    trouble: str = ""
    role: str | None = None  # a process's
    counted: bool = False  # its step time is no estimate


class CellGroup(NamedTuple):
    """Cells that can be compared with one another, in a block for each host."""

    label: str
    blocks: tuple[tuple[Cell, ...], ...]


_NO_GPU_VALUES, _NO_RANK_VALUES = (None,) * len(GPU_METRICS), (None,) * len(RANK_METRICS)
_NO_ANSWER = "no answer"
_DIGITS = 4


def gpu_sections(hosts: Sequence[tuple[Snapshot, tuple[Cell, ...]]]) -> tuple[CellGroup, ...]:
    if not any(cells for _, cells in hosts):
        return ()
    blocks = (
        cells if snapshot.reached else silenced(cells or [Cell(snapshot.host.name, "", None, _NO_GPU_VALUES)])
        for snapshot, cells in hosts
    )
    return (CellGroup("", tuple(filter(None, blocks))),)


def silenced(cells: Iterable[Cell]) -> tuple[Cell, ...]:
    """Return the cells of a host that does not answer."""
    return tuple(replace(each, values=(None,) * len(each.values), mark=SILENT, trouble=_NO_ANSWER) for each in cells)


def gpu_cells(snapshot: Snapshot) -> tuple[Cell, ...]:
    return tuple(_gpu_cell(snapshot.host.name, each) for each in snapshot.gpus)


def _gpu_cell(host: str, gpu: Gpu) -> Cell:
    name = f"GPU {gpu.index}"
    if gpu.state not in ("ok", "denied"):
        return Cell(host, name, gpu.key, _NO_GPU_VALUES, FAULT, gpu.state)
    return Cell(host, name, gpu.key, tuple([to_digits(read(gpu), _DIGITS) for read in GPU_METRICS.values()]))


def rank_cell(host: str, process: Process) -> Cell:
    # Only servers are numbered by role. With a chief, TensorFlow's worker 0 is rank 1.
    noun = process.role if process.role in SERVERS else "rank"
    name = f"PID {process.pid}" if process.rank is None else f"{noun} {process.rank}"
    if process.state == "stopped":
        return Cell(host, name, process.key, _NO_RANK_VALUES, FAULT, "stopped", process.role)
    values = tuple([to_digits(read(process), _DIGITS) for read in RANK_METRICS.values()])
    return Cell(host, name, process.key, values, role=process.role, counted=isinstance(step_time_s(process), Counted))
