"""What is wrong with a GPU, in words."""

from typing import NamedTuple

from mltop.model.gpu import Gpu
from mltop.model.units import duration, numbered, plural, size
from mltop.views.lines import Line
from mltop.views.severity import ROLES, severity_role

# The other reasons are settings, idleness, or the power cap, which is normal under full load.
_THROTTLES = {
    "hw_slowdown": ("fault", "slowed", "The hardware has cut its clocks. Check its cooling and power supply."),
    "hw_thermal": ("fault", "too hot", "It is too hot, and the hardware has cut its clocks. Check its cooling."),
    "hw_power_brake": ("fault", "power brake", "The power supply has told it to slow down. Check the supply."),
    "sw_thermal": ("warning", "hot", "The driver lowers its clocks to keep it cool. Check its cooling."),
}
# Contexts and the driver always hold a little that no process is charged with.
_NOTABLE_UNATTRIBUTED_BYTES = 2**30
_BUSY_PCT = 50


class Trouble(NamedTuple):
    role: str  # fault, warning or dim
    label: str
    text: str


def find_troubles(gpu: Gpu) -> list[Trouble]:
    """Return what is wrong with the GPU, the most serious first."""
    found = []
    if gpu.state == "stalled":
        found.append(Trouble("fault", f"stalled {duration(gpu.age_s)}" if gpu.age_s else "stalled", gpu.detail or ""))
    elif gpu.state != "ok":
        found.append(Trouble("dim" if gpu.state == "denied" else "fault", gpu.state, gpu.detail or ""))
    elif gpu.detail:
        found.append(Trouble("dim", "", gpu.detail))
    for xid in reversed(gpu.xids or ()):
        times = f", {xid.count} times" if xid.count > 1 else ""
        text = f"Xid {xid.code} at {xid.time.astimezone():%H:%M:%S}{times}: {xid.meaning}"
        found.append(Trouble(severity_role(xid.severity), f"Xid {xid.code}", text))
    if gpu.ecc_uncorrected_errors:
        errors = plural(gpu.ecc_uncorrected_errors, "uncorrected ECC error")
        # Only a warning, as the errors may be months old. A new one is a finding.
        found.append(Trouble("warning", "ECC", f"{errors} since the driver loaded. Reset the GPU before the next job."))
    if gpu.remap_failed:
        found.append(Trouble("fault", "bad row", "A faulty memory row could not be replaced. The GPU needs service."))
    if gpu.remap_pending:
        found.append(Trouble("warning", "reset", "A faulty part of its memory is replaced at the next GPU reset."))
    found += [Trouble(*_THROTTLES[reason]) for reason in gpu.throttle or () if reason in _THROTTLES]
    # An idle link narrows to save power, and a GPU with unified memory reports a meaningless one.
    narrow = gpu.pcie_width and gpu.pcie_width < (gpu.pcie_width_max or 0) and not gpu.memory_unified
    if narrow and (gpu.util_pct or 0) >= _BUSY_PCT:
        found.append(
            Trouble("dim", "", f"Its PCIe link runs at x{gpu.pcie_width} of x{gpu.pcie_width_max} under load.")
        )
    if unattributed := describe_unattributed(gpu):
        found.append(Trouble("dim", "", unattributed))
    return sorted(found, key=lambda trouble: ROLES.index(trouble.role))


def worst_trouble(gpu: Gpu) -> Line:
    """Return the label of the GPU's most serious trouble, or nothing."""
    return [(trouble.label, trouble.role) for trouble in find_troubles(gpu) if trouble.label][:1]


def describe_unattributed(gpu: Gpu) -> str | None:
    held = gpu.memory_unattributed_bytes
    if gpu.unresolved_pids:
        what = f"{size(held)} is held by" if held else "It is used by"
        fate = "have exited or lie" if len(gpu.unresolved_pids) > 1 else "has exited or lies"
        return f"{what} {numbered('PID', gpu.unresolved_pids[:8])}, which {fate} outside this container."
    if held and held >= _NOTABLE_UNATTRIBUTED_BYTES:
        return f"{size(held)} is held by no visible process: one outside this container, or one that has died."
    return None
