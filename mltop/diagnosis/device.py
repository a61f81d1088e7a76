"""What a process's GPUs have been doing. Utilization alone proves nothing, since a collective that waits reads 100%."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from mltop.diagnosis.past import GpuMoment
from mltop.diagnosis.series import Series
from mltop.model.arithmetic import mean
from mltop.model.finding import Evidence
from mltop.model.gpu import Gpu

IDLE_PCT, BUSY_PCT = 5, 80
# NCCL's kernels take up to a quarter of the SMs. Any of these figures is more than they show while they wait.
_WORKING_SM_PCT, _WORKING_TENSOR_PCT, _WORKING_DRAM_PCT, _WORKING_MEMORY_PCT = 35, 3, 5, 6
_WORKING_NVLINK_BYTES_PER_S = 50e6
# A small card draws half of its limit for doing nothing.
_WORKING_POWER_PCT, _SMALL_CARD_POWER_PCT, _SMALL_CARD_W = 45, 75, 150
_LIGHT_SM_PCT, _LIGHT_DRAM_PCT, _LIGHT_MEMORY_PCT, _LIGHT_POWER_PCT = 45, 30, 25, 55
_BUSY_SM_PCT = 60  # stands for full utilization under MIG, which reports none


class Device(NamedTuple):
    """Means over some seconds, and over the GPUs of one process."""

    gpus: tuple[Gpu, ...]
    util_pct: float | None = None
    usual_util_pct: float | None = None  # the median, which one pause does not move
    sm_pct: float | None = None
    tensor_pct: float | None = None
    dram_pct: float | None = None
    memory_pct: float | None = None
    power_w: float | None = None
    clock_mhz: float | None = None
    nvlink_bytes_per_s: float | None = None
    # In a container the driver's PIDs mean nothing, so these are only the GPUs that somebody unseen uses.
    assumed: bool = False

    @property
    def idle_pct(self) -> float | None:
        if self.util_pct is not None:
            return max(100 - self.util_pct, 0)
        return None if self.sm_pct is None else max(100 - 100 * self.sm_pct / _BUSY_SM_PCT, 0)

    @property
    def power_pct(self) -> float | None:
        limit_w = self._power_limit_w
        return 100 * self.power_w / limit_w if self.power_w is not None and limit_w else None

    @property
    def works(self) -> bool | None:
        """None where its figures cannot tell work from a kernel that waits."""
        if self.util_pct is not None and self.util_pct < 1:
            return False
        # A kernel that waits never ends, so kernels that come and go are work.
        if self.usual_util_pct is not None and 1 <= self.usual_util_pct < BUSY_PCT and len(self.gpus) == 1:
            return True
        small = (self._power_limit_w or 0) < _SMALL_CARD_W
        signs = [
            value >= least
            for value, least in (
                (self.sm_pct, _WORKING_SM_PCT),
                (self.tensor_pct, _WORKING_TENSOR_PCT),
                (self.dram_pct, _WORKING_DRAM_PCT),
                (self.memory_pct, _WORKING_MEMORY_PCT),
                (self.power_pct, _SMALL_CARD_POWER_PCT if small else _WORKING_POWER_PCT),
            )
            if value is not None
        ]
        return any(signs) or (self.nvlink_bytes_per_s or 0) >= _WORKING_NVLINK_BYTES_PER_S if signs else None

    @property
    def hollow(self) -> bool:
        """Kernels run all the time, yet neither the SMs nor the memory have much to do."""
        return self.hollow_within(0)

    def hollow_within(self, points: float) -> bool:
        if (self.util_pct or 0) < BUSY_PCT:
            return False
        if self.sm_pct is not None:
            return self.sm_pct < _LIGHT_SM_PCT + points and not self.memory_bound
        light = self.power_pct is not None and self.power_pct < _LIGHT_POWER_PCT + points
        return light and (self.memory_pct or 0) < _LIGHT_MEMORY_PCT

    @property
    def memory_bound(self) -> bool:
        if self.dram_pct is not None:
            return self.dram_pct >= _LIGHT_DRAM_PCT
        return (self.memory_pct or 0) >= _LIGHT_DRAM_PCT

    def evidence(self, whose: str = "GPU") -> Iterator[Evidence]:
        whose = "all GPUs' mean" if self.assumed and len(self.gpus) > 1 else whose
        memory = ("DRAM", self.dram_pct) if self.dram_pct is not None else ("memory", self.memory_pct)
        yield from figure(f"{whose} utilization", self.util_pct, "pct")
        yield from figure(f"{whose} SM activity", self.sm_pct, "pct")
        yield from figure(f"{whose} {memory[0]} activity", memory[1], "pct")
        yield from figure(f"{whose} power", self.power_w, "w")

    @property
    def _power_limit_w(self) -> float | None:
        return mean(gpu.power_limit_w for gpu in self.gpus)


def measure(gpus: Sequence[Gpu], series: Sequence[Series[GpuMoment]], seconds: float) -> Device:
    def of(name: str) -> float | None:
        return mean(each.mean(attrgetter(name), seconds) for each in series)

    return Device(
        gpus=tuple(gpus),
        util_pct=of("util_pct"),
        usual_util_pct=mean(each.median(attrgetter("util_pct"), seconds) for each in series),
        sm_pct=of("sm_pct"),
        tensor_pct=of("tensor_pct"),
        dram_pct=of("dram_pct"),
        memory_pct=of("memory_pct"),
        power_w=of("power_w"),
        clock_mhz=of("clock_mhz"),
        nvlink_bytes_per_s=of("nvlink_bytes_per_s"),
    )


def together(devices: Sequence[Device]) -> Device:
    means = (mean(values) for values in zip(*(each[1:-1] for each in devices), strict=True))
    return Device._make((tuple(gpu for each in devices for gpu in each.gpus), *means, False))


def figure(name: str, value: float | None, unit: str) -> Iterator[Evidence]:
    """Nothing where it is unknown."""
    if value is not None:
        yield Evidence(name, round(value, 3 if unit == "s" and value < 1 else 1), unit)
