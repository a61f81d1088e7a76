"""The table of GPUs and their MIG instances."""

from collections.abc import Sequence
from typing import NamedTuple

from mltop.model.gpu import Gpu, MigInstance
from mltop.model.history import History
from mltop.model.snapshot import Snapshot
from mltop.model.units import byte_rate, gib, percent
from mltop.views.bars import meter, sparkline
from mltop.views.columns import Column
from mltop.views.figures import DASH, Form, pair, show
from mltop.views.gpu_health import worst_trouble
from mltop.views.lines import Line, dim, plain, text_of

_ALWAYS_SHOWN = ("util_pct", "sm_active_pct", "temperature_c")  # other fields appear only if some GPU reports them


class GpuRow(NamedTuple):
    gpu: Gpu
    instance: MigInstance | None = None

    @property
    def key(self) -> tuple[str, int | None]:
        return self.gpu.key, self.instance.id if self.instance else None

    @property
    def part(self) -> Gpu | MigInstance:
        return self.instance or self.gpu


def gpu_rows(gpus: Sequence[Gpu]) -> list[GpuRow]:
    return [GpuRow(gpu, instance) for gpu in gpus for instance in (None, *gpu.instances)]


def short_name(gpu: Gpu) -> str:
    name = gpu.name or f"{gpu.vendor.upper()} GPU"
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ").removeprefix("AMD ") if gpu.name else name


def gpu_figure(snapshot: Snapshot, key: tuple[str, int | None], field: str) -> float | None:
    """Return a figure to plot. A stalled GPU has none, as its last figures would pass for new ones."""
    gpu = next((gpu for gpu in snapshot.gpus if gpu.key == key[0] and gpu.state == "ok"), None)
    part = gpu if gpu is None or key[1] is None else next((each for each in gpu.instances if each.id == key[1]), None)
    return getattr(part, field, None)


def _field(title: str, help: str, field: str, form: Form, width: int, priority: int) -> Column[GpuRow]:
    """Return the column for a field of `Gpu`, and of `MigInstance` if that has it too."""

    def cell(row: GpuRow, _: int) -> Line:
        if not hasattr(row.part, field):
            return DASH if field == "util_pct" else []
        return _dim_if_stalled(row, show(getattr(row.part, field), form))

    relevant = None if field in _ALWAYS_SHOWN else lambda row: getattr(row.part, field, None) is not None
    return Column(title, help, cell, width, priority, relevant=relevant)


def _index(row: GpuRow, _: int) -> Line:
    return dim(f"{row.gpu.index}:{row.instance.id}") if row.instance else [(str(row.gpu.index), "bold")]


def _name(row: GpuRow, _: int) -> Line:
    return dim(f"└ {row.instance.name or 'MIG'}") if row.instance else plain(short_name(row.gpu))


def _memory(row: GpuRow, _: int) -> Line:
    shared = dim("shared ") if row.gpu.memory_unified else []
    return shared + _dim_if_stalled(row, pair(row.part.memory_used_bytes, row.part.memory_total_bytes, gib))


def _memory_meter(row: GpuRow, width: int) -> Line:
    return _dim_if_stalled(row, meter(row.part.memory_used_bytes, row.part.memory_total_bytes, width, "memory"))


def _power(row: GpuRow, _: int) -> Line:
    return [] if row.instance else _dim_if_stalled(row, pair(row.gpu.power_w, row.gpu.power_limit_w, "{:.0f}"))


def _state(row: GpuRow, _: int = 0) -> Line:
    return [] if row.instance else worst_trouble(row.gpu)


def _dim_if_stalled(row: GpuRow, figure: Line) -> Line:
    return dim(text_of(figure)) if row.gpu.state == "stalled" and figure else figure


def gpu_columns(gpus: Sequence[Gpu], history: History | None = None) -> list[Column[GpuRow]]:
    has_activity = any(row.part.sm_active_pct is not None for row in gpu_rows(gpus))
    plotted = "sm_active_pct" if has_activity else "util_pct"
    # The header names a single model. Mixed ones, and MIG profiles, can only be told apart here.
    mixed = len({gpu.name for gpu in gpus}) > 1 or any(gpu.instances for gpu in gpus)

    def spark(row: GpuRow, width: int) -> Line:
        assert history
        key = row.key
        values = history.series(lambda snapshot: gpu_figure(snapshot, key, plotted), width, (key, plotted))
        return sparkline(values, 100, "accent" if has_activity else "good")

    history_title = "SM HISTORY" if has_activity else "UTIL HISTORY"
    return [
        Column("#", "NVML's index, or GPU:instance under MIG", _index, 2, 0, fit_to=5),
        Column("NAME", "", _name, 8, 6 if mixed else 13, right=False, fit_to=18 if mixed else 24),
        _field("UTIL", "Time with any kernel running. A hung job can read 100%", "util_pct", percent, 4, 1),
        _field("SM", "How much of the chip works: SMs with work", "sm_active_pct", percent, 4, 3),
        _field("OCC", "Occupancy: resident warps against the most that fit", "sm_occupancy_pct", percent, 4, 11),
        _field("TENSOR", "Cycles with a tensor core at work", "tensor_active_pct", percent, 6, 7),
        _field("DRAM", "Memory bandwidth in use", "dram_active_pct", percent, 4, 8),
        Column(history_title, "", spark, 12, 8, ideal=24, grow_to=120, relevant=lambda _: history),
        Column("", "", _memory_meter, 8, 9, right=False, grow_to=20),
        Column("MEM GiB", "In use, of the total. `shared` is the host's RAM", _memory, 9, 2, fit_to=20),
        _field("TEMP", "", "temperature_c", "{:.0f}°C", 5, 5),
        _field("FAN", "", "fan_pct", percent, 4, 10),
        Column("POWER W", "Draw, of the limit. Low power at 100% UTIL means waiting", _power, 7, 4, fit_to=9),
        _field("SM MHz", "", "sm_clock_mhz", "{}", 6, 12),
        _field("NVLINK TX", "", "nvlink_tx_bytes_per_s", byte_rate, 9, 15),
        _field("PCIE RX", "Received by the GPU", "pcie_rx_bytes_per_s", byte_rate, 9, 16),
        _field("PCIE TX", "", "pcie_tx_bytes_per_s", byte_rate, 9, 17),
        Column("STATE", "The GPU's worst trouble", _state, 5, 2, right=False, fit_to=13, relevant=_state),
    ]
