"""`host_bound` and `low_sm_activity`: the GPU is underused, though the loop waits for nothing."""

from collections.abc import Iterator

from mltop.diagnosis.activity import is_idle
from mltop.diagnosis.device import BUSY_PCT, IDLE_PCT, Device, figure, together
from mltop.diagnosis.team import SHORTEST_WINDOW_S, Suspect, Team
from mltop.diagnosis.words import at, name, subject
from mltop.model.process import Process
from mltop.model.profile import PAUSES, Profile
from mltop.model.shares import DEVICE_WAITS, MODEL, margin, recurring_share, share, top_hook, top_op

_LEAST_IDLE_PCT = 30
_FEW_SMS_PCT = 30
_PYTHON_PCT, _SYNC_PCT = 30, 30
_CURES = {
    "python": "Move that work out of the loop or into the loader's workers, or express it in tensor ops.",
    "hook": "Backward launches nothing while that hook or custom function runs. Make it cheaper, or run it less often.",
    "sync": "Each wait empties the GPU's queue. Keep values on the device and read them every few dozen steps, and "
    "copy with non_blocking=True from pinned memory.",
    "launch": "Launch fewer and larger kernels: a larger batch, a compiled step (torch.compile with "
    "mode='reduce-overhead', jax.jit, tf.function) or a fused optimizer.",
}


def check_host_bound(team: Team) -> Iterator[Suspect]:
    bound = [
        (process, profile, device)
        for process, profile in team.sampled
        if (device := _own_device(team, process))
        and team.reaches("host_bound", _unexplained_idle(profile, device), _LEAST_IDLE_PCT)
    ]
    if not bound:
        return
    causes, profiles = [each[0] for each in bound], [each[1] for each in bound]
    profile, device = profiles[0], together([each[2] for each in bound])
    phases: tuple[str, ...]
    if share(profile, "other") >= _PYTHON_PCT:
        way, phases, doing = "python", ("other",), ("runs plain Python", "run plain Python")
        op = top_op(profiles, "other")
    elif (op := top_hook(profile)) and op.pct >= _PYTHON_PCT:
        way, phases, doing = "hook", ("backward",), ("runs Python in backward", "run Python in backward")
    elif share(profile, *DEVICE_WAITS) >= _SYNC_PCT:
        way, phases, doing = "sync", DEVICE_WAITS, ("keeps stopping to wait for it", "keep stopping to wait for it")
        op = top_op(profiles, *DEVICE_WAITS)
    else:
        way, phases, doing = "launch", MODEL, ("launches small ops", "launch small ops")
        op = top_op(profiles, "forward", "compute", "optimizer") or top_op(profiles, *MODEL)
    summary = (
        f"The GPU is idle {device.idle_pct:.0f}% of the time while {name(causes)} {doing[len(causes) > 1]}{at(op)}."
    )
    advice = _CURES[way]
    if way == "launch" and (device.util_pct or 0) < IDLE_PCT / 2:
        advice = f"Check that the model and its batches are on the GPU at all. {advice}"
    what = {"python": "plain Python", "hook": "backward", "sync": "waits for the GPU", "launch": "launching ops"}[way]
    evidence = [
        *device.evidence(),
        *figure(f"time in {what}", share(profile, *phases), "pct"),
        *figure("margin of error", profile.margin_pct, "pct"),
    ]
    yield team.suspect("host_bound", "warning", summary, advice, evidence, causes, op)


def check_low_sm_activity(team: Team) -> Iterator[Suspect]:
    if team.watched_s < SHORTEST_WINDOW_S:
        return
    devices = [
        (each, device) for each in team.members if (device := _own_device(team, each)) and device.sm_pct is not None
    ]
    # Ranks that wait for a busy peer, or for a pause to end, show the same figures.
    if not devices or not all(_uses_few_sms(team, *each) for each in devices) or team.is_pipeline:
        return
    causes, device = [each[0] for each in devices], together([each[1] for each in devices])
    summary = (
        f"{subject(causes, 'keeps its GPU', 'keep their GPUs')} {device.util_pct:.0f}% utilized, yet only "
        f"{device.sm_pct:.0f}% of the SMs are at work."
    )
    advice = "Its kernels are too small to fill the GPU. Use a larger batch, or share the GPU through MPS or MIG."
    if team.distributed:
        advice += " Collectives that wait look the same: NCCL's Inspector plugin lets mltop tell."
    severity = "warning" if team.sampled else "info"
    yield team.suspect("low_sm_activity", severity, summary, advice, device.evidence(), causes)


def _own_device(team: Team, process: Process) -> Device | None:
    """An assumed GPU is taken for its own only if it has a GPU context or has loaded NCCL."""
    device = team.device(process)
    return device if device and (not device.assumed or process.on_gpu or process.nccl) else None


def _unexplained_idle(profile: Profile, device: Device) -> float:
    """The GPU's idle time, without what pauses, loading and waits for peers or for work can account for."""
    if device.idle_pct is None or not share(profile, *MODEL, *DEVICE_WAITS):
        return 0
    idle_pct = device.idle_pct if device.usual_util_pct is None else min(device.idle_pct, 100 - device.usual_util_pct)
    once = max(share(profile, "other") - 1.5 * recurring_share(profile, "other"), 0)
    explained = share(profile, *PAUSES, "data", "logging", "communication", "idle") + once
    launches = (device.usual_util_pct or 0) >= 1 and share(profile, *MODEL, *DEVICE_WAITS) >= 50
    if profile.longest_stay_s > profile.window_s / 2 and not launches:
        return 0  # one long call, and not a tight loop on one line
    return idle_pct - explained - margin(profile, explained)


def _uses_few_sms(team: Team, process: Process, device: Device) -> bool:
    profile = process.profile
    if is_idle(team, process) or (profile and share(profile, *PAUSES, "idle") >= 25):
        return False
    if profile and profile.unchanged_s > profile.window_s / 2 and not device.works:
        return False  # one long wait, or a stall
    if (device.util_pct or 0) < BUSY_PCT or device.memory_bound:
        return False
    return team.reaches("low_sm_activity", _FEW_SMS_PCT / max(device.sm_pct or 0, 1), 1)
