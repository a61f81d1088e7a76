"""The `straggler` whose host waits like all others, because its GPU is slower."""

from collections.abc import Callable, Sequence

from mltop.diagnosis.device import BUSY_PCT, Device, figure, together
from mltop.diagnosis.peers import Rank, Reaches, Verdict, one_wait
from mltop.model.units import numbered

_SLOWER_CLOCK, _BUSIER = 0.8, 1.3


def find_slower_gpu(ranks: Sequence[Rank], reaches: Reaches) -> Verdict | None:
    """Every host waits equally for a slow GPU. Only that one has no time to spin in collectives."""
    devices = [(rank, rank.device) for rank in ranks if rank.device and not rank.device.assumed]
    if len(devices) < 2 or any((device.util_pct or 0) < BUSY_PCT for _, device in devices):
        return None
    if len({(rank.host, gpu.key) for rank, device in devices for gpu in device.gpus}) < len(devices):
        return None
    is_slower = _compare_with([device for _, device in devices], reaches)
    slower = [(rank, device) for rank, device in devices if is_slower(device)]
    if not slower or len(slower) > len(devices) / 2:
        return None
    first, own = slower[0]
    if one_wait(first, ranks) > 80 and first.profile:
        return None
    theirs = together([device for _, device in devices if not is_slower(device)])
    indices = {gpu.index for rank, device in slower if rank.host == first.host for gpu in device.gpus}
    many = len(indices) > 1
    if own.clock_mhz and theirs.clock_mhz and own.clock_mhz < 0.9 * theirs.clock_mhz:
        reason = f"{'run' if many else 'runs'} at {own.clock_mhz:.0f} MHz, and the others at {theirs.clock_mhz:.0f}"
        which = "".join(f" -i {gpu.index}" for gpu in own.gpus[:1])
        advice = f"Look for a lower power limit or locked clocks: nvidia-smi -q -d CLOCK,POWER{which}"
    else:
        reason = "have much more to do, or are slower at it" if many else "has much more to do, or is slower at it"
        advice = (
            "It gets larger batches, or its GPU is slower or shared. Check that lengths are balanced across ranks, and "
            "that no other process uses that GPU."
        )
    evidence = [
        *figure("its GPU's clock", own.clock_mhz, "mhz"),
        *figure("their GPUs' clock", theirs.clock_mhz, "mhz"),
        *own.evidence("its GPU's"),
        *theirs.evidence("their GPUs'"),
    ]
    severity = "info" if first.profile is None and first.process.rank == 0 else "warning"
    return Verdict([rank for rank, _ in slower], severity, f": {numbered('GPU', indices)} {reason}", advice, evidence)


def _compare_with(devices: Sequence[Device], reaches: Reaches) -> Callable[[Device], bool]:
    alike = len({gpu.name for each in devices for gpu in each.gpus}) == 1
    known = {
        name: sorted(value for each in devices if (value := getattr(each, name)) is not None)
        for name in ("clock_mhz", "sm_pct", "power_pct")
    }

    def usual(name: str, own: float) -> float | None:
        """The median of the others."""
        values: list[float] = known[name]
        middle = (len(values) - 1) // 2
        return values[middle + (own <= values[middle])] if len(values) > 1 else None

    def busier(name: str, own: float | None, points: float) -> bool:
        if own is None or (theirs := usual(name, own)) is None:
            return False
        return own >= _BUSIER * theirs and reaches(own - theirs, points)

    def is_slower(own: Device) -> bool:
        clock_mhz = usual("clock_mhz", own.clock_mhz) if alike and own.clock_mhz else None
        if own.clock_mhz and clock_mhz and reaches(1 - own.clock_mhz / clock_mhz, 1 - _SLOWER_CLOCK):
            return True
        return busier("sm_pct", own.sm_pct, 20) if own.sm_pct is not None else busier("power_pct", own.power_pct, 15)

    return is_slower
