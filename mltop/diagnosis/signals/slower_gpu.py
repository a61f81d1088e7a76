"""Finds the GPUs that are slower than the job's others. Every host waits equally for them, so stacks cannot."""

from collections.abc import Callable, Sequence

from mltop.diagnosis.gpu_usage import GpuUsage
from mltop.diagnosis.job import Rank
from mltop.model.gpu import BUSY_PCT

SLOWER_CLOCK_PCT = 20
# A slow GPU is the only one that has no time to spin in collectives.
BUSIER_POINTS, _MORE_POWER_POINTS, _BUSIER_FACTOR = 20, 15, 1.3


def find_slower_gpus(ranks: Sequence[Rank], reaches: Callable[[float, float], bool]) -> list[Rank]:
    """Return their ranks. `reaches` compares a value with a threshold."""
    usages = {rank: rank.gpu for rank in ranks if rank.gpu and not rank.gpu.assumed}
    if len(usages) < 2 or any((usage.util_pct or 0) < BUSY_PCT for usage in usages.values()):
        return []
    gpus = {(rank.host, gpu.key): gpu for rank in usages for gpu in rank.gpus}
    if len(gpus) < len(usages):
        return []  # some ranks share a GPU
    same_model = len({gpu.name for gpu in gpus.values()}) == 1
    known = {
        name: sorted(value for each in usages.values() if (value := getattr(each, name)) is not None)
        for name in ("clock_mhz", "sm_pct", "power_pct")
    }

    def median_of_others(name: str, own: float) -> float | None:
        values: list[float] = known[name]
        middle = (len(values) - 1) // 2
        return values[middle + (own <= values[middle])] if len(values) > 1 else None

    def is_higher(name: str, own: float | None, points: float) -> bool:
        if own is None or (theirs := median_of_others(name, own)) is None:
            return False
        return own >= _BUSIER_FACTOR * theirs and reaches(own - theirs, points)

    def is_slower(own: GpuUsage) -> bool:
        clock_mhz = median_of_others("clock_mhz", own.clock_mhz) if same_model and own.clock_mhz else None
        if own.clock_mhz and clock_mhz and reaches(100 - 100 * own.clock_mhz / clock_mhz, SLOWER_CLOCK_PCT):
            return True
        if own.sm_pct is None:
            return is_higher("power_pct", own.power_pct, _MORE_POWER_POINTS)
        return is_higher("sm_pct", own.sm_pct, BUSIER_POINTS)

    slower = [rank for rank, usage in usages.items() if is_slower(usage)]
    return slower if len(slower) <= len(usages) / 2 else []
