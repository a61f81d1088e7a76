"""`input_bound`, `checkpoint_bound`, `logging_bound` and `recompiling`: one phase takes the time, again and again."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from mltop.diagnosis.activity import works
from mltop.diagnosis.device import Device, figure
from mltop.diagnosis.loading import explain_loading
from mltop.diagnosis.team import Suspect, Team
from mltop.diagnosis.words import at, subject, their
from mltop.model.finding import Evidence
from mltop.model.process import Process
from mltop.model.profile import Op, Profile, Recurrence
from mltop.model.rank_groups import rank_order
from mltop.model.shares import DEVICE_WAITS, MODEL, lower_bound, share, top_op
from mltop.model.units import duration, plural

_LEAST_PCT = {"data": 25, "checkpoint": 15, "logging": 20, "compile": 10}
_LEAST_IDLE_PCT = 15
_WHOLE_WINDOW_PCT = 90
# These run their steps on other threads while the loop goes on, on a CPU too.
_ASYNCHRONOUS = ("jax", "flax")
_JAX = (
    "A jitted function is compiled for each new shape, dtype or static argument, and for each new function object. "
    "Pad batches to a few fixed shapes, and call jax.jit once, outside the loop. JAX_EXPLAIN_CACHE_MISSES=1 says what "
    "changed."
)
_COMPILE_ADVICE = {
    "jax": _JAX,
    "tensorflow": "A tf.function is traced for each new shape and Python value. Pass tensors, not numbers, give it an "
    "input_signature, and create it once, outside the loop.",
    "pytorch": "TORCH_LOGS=recompiles says which guard fails. Pad batches to a few fixed shapes or pass dynamic=True, "
    "and pass numbers that change as tensors.",
}


class _Bound(NamedTuple):
    process: Process
    profile: Profile
    recurrence: Recurrence
    device: Device | None

    def evidence(self, what: str) -> list[Evidence]:
        return [
            *figure(f"time in {what}", self.recurrence.pct, "pct"),
            *figure("margin of error", self.profile.margin_pct, "pct"),
            *figure(f"times seen in {duration(self.recurrence.window_s)}", self.recurrence.visits, "count"),
            *(self.device.evidence() if self.device else ()),
        ]

    @property
    def gpu_unseen(self) -> bool:
        return self.device is not None and self.device.idle_pct is None

    @property
    def severity(self) -> str:
        return "info" if self.gpu_unseen else "warning"

    @property
    def idling(self) -> str:
        if self.gpu_unseen:
            return ". That costs time only if the GPU is idle meanwhile, which is unknown"
        idle_pct = self.device and self.device.idle_pct
        return f", and the GPU is idle {idle_pct:.0f}% of the time" if idle_pct else ""

    def op(self, phase: str) -> Op | None:
        """Between two checkpoints, the profile's own window may hold none."""
        remembered = Op(name=phase, phase=phase, pct=self.recurrence.pct, site=self.recurrence.site, source="rule")
        return top_op([self.profile], phase) or remembered


def check_input_bound(team: Team) -> Iterator[Suspect]:
    if not (bound := _find_bound(team, "input_bound", "data") or _waits_for_one_batch(team)):
        yield from _reloading(team)
        return
    worst, causes = bound[0], _processes(bound)
    loading = explain_loading(team, worst.process, worst.profile)
    summary = (
        f"{subject(causes, 'waits', 'wait')} for data {worst.recurrence.pct:.0f}% of the time{at(loading.op)}"
        f"{worst.idling}."
    )
    severity = worst.severity if worst.recurrence.visits > 1 else "info"
    evidence = [*worst.evidence("data loading"), *loading.evidence]
    yield team.suspect("input_bound", severity, summary, loading.advice, evidence, causes, loading.op)


def check_checkpoint_bound(team: Team) -> Iterator[Suspect]:
    advice = (
        "Save less often, or in the background (torch.distributed.checkpoint.async_save, Orbax's AsyncCheckpointer). "
        "Writing to a local disk first also helps."
    )
    if not any(_only_loads(profile) for _, profile in team.sampled):
        yield from _report(team, "checkpoint_bound", "checkpoint", "checkpoints", advice)


def check_logging_bound(team: Team) -> Iterator[Suspect]:
    advice = "Log every few dozen steps, not in each, and keep histograms, images and flushes for rare occasions."
    yield from _report(team, "logging_bound", "logging", "logging", advice)


def check_recompiling(team: Team) -> Iterator[Suspect]:
    if not (bound := _find_bound(team, "recompiling", "compile")):
        return
    worst, causes = bound[0], _processes(bound)
    op, again = worst.op("compile"), worst.recurrence
    summary = (
        f"{subject(causes, 'keeps', 'keep')} compiling{at(op)}: {plural(again.visits, 'time')} in "
        f"{duration(again.window_s)}, which takes {again.pct:.0f}% of {their(causes)} time."
    )
    compilers = ((op.rule or "").partition("/")[0] if op else "", *worst.process.loaded_frameworks)
    advice = next((_COMPILE_ADVICE[each] for each in compilers if each in _COMPILE_ADVICE), "Keep input shapes fixed.")
    yield team.suspect(
        "recompiling", "warning", summary, advice, worst.evidence("compilation"), causes, op, again.window_s
    )


def _reloading(team: Team) -> Iterator[Suspect]:
    """Files of tensors that are loaded in step after step are input, though the call is a checkpoint's."""
    if any(_only_loads(profile) for _, profile in team.sampled):
        advice = "Load each file once and keep it, map it into memory, or load it ahead in a DataLoader's workers."
        yield from _report(team, "input_bound", "checkpoint", "loading files", advice)


def _only_loads(profile: Profile) -> bool:
    op = top_op([profile], "checkpoint")
    return op is not None and "load" in op.name


def _report(team: Team, kind: str, phase: str, what: str, advice: str) -> Iterator[Suspect]:
    if bound := _find_bound(team, kind, phase):
        worst, causes = bound[0], _processes(bound)
        op, again = worst.op(phase), worst.recurrence
        summary = (
            f"{subject(causes, 'spends', 'spend')} {again.pct:.0f}% of {their(causes)} time on {what}{at(op)}, "
            f"again and again{worst.idling}."
        )
        yield team.suspect(kind, worst.severity, summary, advice, worst.evidence(what), causes, op, again.window_s)


def _find_bound(team: Team, kind: str, phase: str) -> list[_Bound]:
    """The worst first."""
    found, least = [], _LEAST_PCT[phase]
    for process, profile in team.sampled:
        if not (again := profile.recurring.get(phase)):
            continue
        device = team.device(process, again.window_s)
        again = replace(again, pct=again.pct + _own_copies(profile, phase, device))
        if not team.reaches(kind, min(lower_bound(profile, again.pct), 2 * again.steady_pct), least):
            continue
        if device is None:
            exposed = phase == "compile" or not _hidden_on_cpu(team, process, profile)
        elif device.idle_pct is None:
            exposed = process.on_gpu
        else:
            exposed = team.reaches(kind, device.idle_pct, min(_LEAST_IDLE_PCT, least))
        if exposed:
            found.append(_Bound(process, profile, again, device))
    return sorted(found, key=lambda each: -each.recurrence.pct)


def _own_copies(profile: Profile, phase: str, device: Device | None) -> float:
    """A logger's or loader's waits for the device are its own cost, beyond what the GPU's work accounts for."""
    if device is None or device.idle_pct is None:
        return 0
    sites = {op.site for op in profile.ops if op.phase == phase and op.site}
    inside = sum(op.pct for op in profile.ops if op.phase in DEVICE_WAITS and op.site in sites)
    return max(min(inside, share(profile, *DEVICE_WAITS) - (100 - device.idle_pct)), 0)


def _waits_for_one_batch(team: Team) -> list[_Bound]:
    """Its loader workers are busy, but no step has come in all this time. That may be the job's first batch."""
    return [
        _Bound(process, profile, Recurrence(visits=1, pct=pct, steady_pct=0, window_s=profile.window_s), device)
        for process, profile in team.sampled
        if (pct := share(profile, "data")) >= _WHOLE_WINDOW_PCT
        and any(worker.role == "loader" for worker in process.workers)
        and ((device := team.device(process)) is None or (device.idle_pct or 0) >= _LEAST_IDLE_PCT)
        and works(team, process, team.scene.window_s)
    ]


def _hidden_on_cpu(team: Team, process: Process, profile: Profile) -> bool:
    """The loop never waits for a result, yet is held up by a full queue while other threads compute without pause."""
    if process.framework not in _ASYNCHRONOUS or share(profile, *DEVICE_WAITS) > 2 or share(profile, *MODEL) < 10:
        return False
    cpu_pct, main_pct = team.mean(process, "cpu_pct"), team.mean(process, "main_cpu_pct")
    return (cpu_pct or 0) - (main_pct or 0) >= 85


def _processes(bound: list[_Bound]) -> list[Process]:
    return sorted((each.process for each in bound), key=rank_order)
