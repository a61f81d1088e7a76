"""`gpu_fault` and `gpu_throttled`."""

from collections.abc import Iterator
from typing import NamedTuple

from mltop.diagnosis.device import figure, measure
from mltop.diagnosis.past import SLOWDOWNS
from mltop.diagnosis.team import Scene, Suspect, Team
from mltop.diagnosis.words import name
from mltop.model.finding import SEVERITIES, Evidence
from mltop.model.gpu import Gpu
from mltop.model.process import Process
from mltop.model.units import plural

_RECENT_XID_S = 300
_UNANSWERED_S = 5  # a driver that is busy, as while a job starts, can take seconds
_IN_USE_PCT, _FULL_CLOCK = 10, 0.95
_RESET = "Stop the jobs on it, then have an admin reset it: nvidia-smi -r -i {index}"
_SLOWDOWNS = {
    "hw_thermal": ("is too hot, and the hardware has cut its clocks", "Check its cooling."),
    "hw_power_brake": ("is slowed down by the power supply's brake", "Check the power supply."),
    "hw_slowdown": ("is slowed down by its hardware", "Check its cooling and power supply."),
    "sw_thermal": ("is hot, and the driver has lowered its clocks", "Check its cooling."),
}


class _Fault(NamedTuple):
    severity: str
    what: str
    advice: str
    evidence: tuple[Evidence, ...] = ()
    seen_s: float = 0


def check_gpus(scene: Scene) -> Iterator[Suspect]:
    for gpu in scene.snapshot.gpus:
        if faults := [*_faults(scene, gpu)]:
            yield _suspect(scene, "gpu_fault", gpu, max(faults, key=lambda each: SEVERITIES.index(each.severity)))
        if slowdown := _slowdown(scene, gpu):
            yield _suspect(scene, "gpu_throttled", gpu, slowdown)


def _suspect(scene: Scene, kind: str, gpu: Gpu, fault: _Fault) -> Suspect:
    teams = [team for team in scene.teams if any(_uses(team, each, gpu) for each in team.members)]
    users = [each for team in teams for each in team.members if _uses(team, each, gpu)]
    # With --pid, a fault of another job's GPU is no fault of this one. A lost GPU cannot say whose it was.
    foreign = scene.attached and not users and gpu.state == "ok" and any(each.gpus for each in scene.snapshot.processes)
    used_by = f", which {name(users)} {'use' if users[1:] else 'uses'}," if users else ""
    return scene.suspect(
        kind,
        gpu.key,
        "info" if foreign else fault.severity,
        f"GPU {gpu.index}{used_by} {fault.what}.",
        fault.advice.replace("{index}", str(gpu.index)),
        fault.evidence,
        seen_s=fault.seen_s,
        processes=users,
        gpus=[gpu.index],
        teams=(team.key for team in teams),
    )


def _uses(team: Team, process: Process, gpu: Gpu) -> bool:
    return gpu.key in team.lifelong(process).gpus or (gpu.state == "lost" and team.lacks_its_gpu(process))


def _faults(scene: Scene, gpu: Gpu) -> Iterator[_Fault]:
    if gpu.state == "lost":
        yield _Fault("critical", "is lost", gpu.detail or "The node needs a reboot.")
    elif gpu.state == "stalled" and (gpu.age_s or 0) >= _UNANSWERED_S:
        waited = tuple(figure("no answer for", gpu.age_s, "s"))
        yield _Fault("warning", "does not answer", gpu.detail or "Look for an Xid in dmesg.", waited, gpu.age_s or 0)
    for xid in reversed(gpu.xids or ()):
        age_s = max((scene.snapshot.time - xid.time).total_seconds(), 0)
        if xid.severity == "critical" or (xid.severity == "warning" and age_s < _RECENT_XID_S):
            count = tuple(figure(f"Xid {xid.code} events", xid.count, "count"))
            yield _Fault(xid.severity, f"reported Xid {xid.code}", xid.meaning, count, age_s)
    if errors := gpu.ecc_uncorrected_errors:
        counted = tuple(figure("uncorrected ECC errors", errors, "count"))
        if new := errors - scene.past.first_ecc[gpu.key]:
            advice = f"Results since then may be corrupt. {_RESET}"
            yield _Fault("critical", f"has {plural(new, 'new uncorrected ECC error')}", advice, counted)
        else:
            what = f"had {plural(errors, 'uncorrected ECC error')} before mltop started, and none since"
            yield _Fault("warning" if gpu.remap_pending else "info", what, _RESET, counted)
    if gpu.remap_failed:
        yield _Fault("warning", "has a faulty memory row that could not be replaced", "The GPU needs service.")


def _slowdown(scene: Scene, gpu: Gpu) -> _Fault | None:
    if (series := scene.past.gpus.get((gpu.key, None))) is None:
        return None
    moments = series.last(scene.window_s)
    slowed = [each for each in moments if each.slowdowns]
    if len(slowed) < len(moments) * (0.25 if f"gpu_throttled:{gpu.key}" in scene.standing else 0.5):
        return None
    reason = next(reason for reason in SLOWDOWNS if any(reason in each.slowdowns for each in slowed))
    device, (what, advice) = measure([gpu], [series], scene.window_s), _SLOWDOWNS[reason]
    barely = reason == "sw_thermal" and (device.clock_mhz or 0) >= _FULL_CLOCK * (gpu.sm_clock_max_mhz or 10**6)
    unused = device.util_pct is not None and device.util_pct < _IN_USE_PCT and not gpu.pids
    evidence = (
        *figure("time slowed down", 100 * len(slowed) / len(moments), "pct"),
        *figure("SM clock", device.clock_mhz, "mhz"),
        *figure("highest SM clock", gpu.sm_clock_max_mhz, "mhz"),
        *figure("temperature", gpu.temperature_c, "c"),
        *figure("power", device.power_w, "w"),
    )
    seen_s = series.held_for_s(lambda moment: bool(moment.slowdowns))
    return _Fault(
        "info" if barely or unused else "warning", what, f"{advice} Until then, use another GPU.", evidence, seen_s
    )
