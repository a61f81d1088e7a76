"""The `straggler` whose host waits like all others, because its GPU is slower."""

from collections.abc import Iterator, Sequence

from mltop.analysis.findings.device import BUSY_PCT, Device, figure, together
from mltop.analysis.findings.peers import Rank, one_wait
from mltop.analysis.findings.team import Suspect, Team
from mltop.analysis.findings.words import others_wait, subject
from mltop.model.units import ranges

_SLOWER_CLOCK, _BUSIER = 0.8, 1.3


def find_slower_gpu(team: Team, ranks: Sequence[Rank]) -> Iterator[Suspect]:
    """Every host waits equally for a slow GPU. Only that one has no time to spin in collectives."""
    devices = [(rank, rank.device) for rank in ranks if rank.device and not rank.device.assumed]
    if len(devices) < 2 or any((device.util_pct or 0) < BUSY_PCT for _, device in devices):
        return
    if len({gpu.key for _, device in devices for gpu in device.gpus}) < len(devices):
        return
    slower = [
        (rank, device)
        for rank, device in devices
        if _is_slower(team, device, [each for other, each in devices if other is not rank])
    ]
    if not slower or len(slower) > len(devices) / 2:
        return
    (first, own), causes = slower[0], [rank.process for rank, _ in slower]
    if one_wait(first, [rank for rank in ranks if rank is not first]) > 80 and first.profile:
        return
    theirs = together([device for rank, device in devices if rank.process not in causes])
    indices = ranges(gpu.index for _, device in slower for gpu in device.gpus)
    if own.clock_mhz and theirs.clock_mhz and own.clock_mhz < 0.9 * theirs.clock_mhz:
        reason = f"runs at {own.clock_mhz:.0f} MHz, and the others at {theirs.clock_mhz:.0f}"
        advice = f"Look for a lower power limit or locked clocks: nvidia-smi -q -d CLOCK,POWER -i {own.gpus[0].index}"
    else:
        reason = "has much more to do, or is slower at it"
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
    waiting = others_wait(len(ranks) - len(causes), "them" if causes[1:] else "it")
    summary = f"{subject(causes, 'holds', 'hold')} up the job: GPU {indices} {reason}. {waiting}"
    severity = "info" if first.profile is None and first.process.rank == 0 else "warning"
    yield team.suspect("straggler", severity, summary, advice, evidence, causes)


def _is_slower(team: Team, own: Device, others: Sequence[Device]) -> bool:
    def usual(name: str) -> float | None:
        known = [value for each in others if (value := getattr(each, name)) is not None]
        return sorted(known)[len(known) // 2] if known else None

    def busier(name: str, points: float) -> bool:
        mine, theirs = getattr(own, name), usual(name)
        if mine is None or theirs is None:
            return False
        return mine >= _BUSIER * theirs and team.reaches("straggler", mine - theirs, points)

    clock_mhz = usual("clock_mhz")
    alike = all(gpu.name == own.gpus[0].name for each in others for gpu in each.gpus)
    if (
        alike
        and own.clock_mhz
        and clock_mhz
        and team.reaches("straggler", 1 - own.clock_mhz / clock_mhz, 1 - _SLOWER_CLOCK)
    ):
        return True
    return busier("sm_pct", 20) if own.sm_pct is not None else busier("power_pct", 15)
