"""Heat or the hardware has lowered a GPU's clocks."""

from collections.abc import Iterator

from mltop.diagnosis.candidate import Candidate, figure
from mltop.diagnosis.context import HostContext
from mltop.diagnosis.kind import Kind, Need, Symptom
from mltop.diagnosis.signals.gpu_troubles import GpuTrouble, report_gpu
from mltop.diagnosis.worth import speedup_without
from mltop.model.gpu import Gpu

_LEAST_PCT, _RELEASE_PCT = 50, 25
_IN_USE_PCT, _FULL_CLOCK_SHARE = 10, 0.95
# The worst comes first. The other reasons are settings, idleness, or the power cap, which is normal under full load.
_SLOWDOWNS = {
    "hw_thermal": ("is too hot, and the hardware has cut its clocks", "Check its cooling."),
    "hw_power_brake": ("is slowed down by the power supply's brake", "Check the power supply."),
    "hw_slowdown": ("is slowed down by its hardware", "Check its cooling and power supply."),
    "sw_thermal": ("is hot, and the driver has lowered its clocks", "Check its cooling."),
}


def check(host: HostContext) -> Iterator[Candidate]:
    for gpu in host.snapshot.gpus:
        if slowdown := _find_slowdown(host, gpu):
            yield report_gpu(host, KIND, gpu, slowdown)


def _find_slowdown(host: HostContext, gpu: Gpu) -> GpuTrouble | None:
    if (series := host.history.throttles.get(gpu.key)) is None:
        return None
    samples = series.last(host.window_s)
    slowed_pct = 100 * sum(map(_is_slowed, samples)) / len(samples)
    if slowed_pct < (_RELEASE_PCT if host.is_active(KIND, gpu.key) else _LEAST_PCT):
        return None
    reason = next(reason for reason in _SLOWDOWNS if any(reason in each for each in samples))
    usage, (what, advice) = host.gpu_usage([(gpu.index, None)], host.window_s), _SLOWDOWNS[reason]
    barely = reason == "sw_thermal" and (usage.clock_mhz or 0) >= _FULL_CLOCK_SHARE * (gpu.sm_clock_max_mhz or 10**6)
    unused = usage.util_pct is not None and usage.util_pct < _IN_USE_PCT and not gpu.pids
    evidence = (
        *figure("time slowed down", slowed_pct, "pct"),
        *figure("SM clock", usage.clock_mhz, "mhz"),
        *figure("highest SM clock", gpu.sm_clock_max_mhz, "mhz"),
        *figure("temperature", gpu.temperature_c, "c"),
        *figure("power", usage.power_w, "w"),
    )
    severity, seen_s = "info" if barely or unused else "warning", series.true_for_s(_is_slowed)
    clock_share = usage.clock_mhz / gpu.sm_clock_max_mhz if usage.clock_mhz and gpu.sm_clock_max_mhz else 1
    speedup = speedup_without((usage.util_pct or 0) * (1 - clock_share))
    return GpuTrouble(severity, what, f"{advice} Until then, use another GPU.", evidence, seen_s, speedup)


def _is_slowed(reasons: tuple[str, ...]) -> bool:
    return not _SLOWDOWNS.keys().isdisjoint(reasons)


KIND = Kind(
    name="gpu_throttled",
    order=50,
    when=f"Heat or the hardware slows a GPU down for {_LEAST_PCT}% of the time.",
    cure="Check its cooling and power.",
    needs=(Need.GPU_DRIVER,),
    check_host=check,
    explains=(Symptom.WAITING,),
    evidence_on="gpu",
)
