"""Reads `nvidia-smi -q -x`, which `mltop doctor` compares with mltop's own readings."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

from mltop.collectors.child_output import TooMuchOutput, run_capped
from mltop.model.readings import SourceError

TIMEOUT_S = 15
_MIB = 2**20
_MAX_MIB = 32

# Each field of `Gpu` with its paths in the XML, which differ between driver versions.
_FIGURES = {
    "memory_total_bytes": ("fb_memory_usage/total",),
    "memory_used_bytes": ("fb_memory_usage/used",),
    "util_pct": ("utilization/gpu_util",),
    "memory_util_pct": ("utilization/memory_util",),
    "temperature_c": ("temperature/gpu_temp",),
    "fan_pct": ("fan_speed",),
    "power_w": (
        "gpu_power_readings/average_power_draw",
        "gpu_power_readings/instant_power_draw",
        "gpu_power_readings/power_draw",
        "power_readings/power_draw",
    ),
    "power_limit_w": (
        "gpu_power_readings/current_power_limit",
        "power_readings/enforced_power_limit",
        "power_readings/power_limit",
    ),
    "sm_clock_mhz": ("clocks/sm_clock",),
    "sm_clock_max_mhz": ("max_clocks/sm_clock",),
    "memory_clock_mhz": ("clocks/mem_clock",),
    "pcie_width_max": ("pci/pci_gpu_link_info/link_widths/max_link_width",),
}

Figures = dict[str, float | None]


def read_nvidia_smi() -> dict[str, Figures]:
    """Return each GPU's values by UUID, or by position if it has no UUID."""
    program = shutil.which("nvidia-smi")
    if program is None:
        raise SourceError("unavailable", "nvidia-smi is not on PATH, so there is nothing to compare with.")
    try:
        child = run_capped([program, "-q", "-x"], _MAX_MIB * _MIB, TIMEOUT_S)
        return parse_report(child.stdout)
    except OSError as error:
        raise SourceError("failed", f"nvidia-smi does not start: {error.strerror}.") from None
    except TooMuchOutput:
        raise SourceError("failed", f"nvidia-smi prints more than {_MAX_MIB} MiB. Run it to see why.") from None
    except subprocess.TimeoutExpired:
        raise SourceError("stalled", f"nvidia-smi gave no answer in {TIMEOUT_S} s. Look for Xid in dmesg.") from None
    except (ElementTree.ParseError, ValueError, LookupError):  # the last two for an encoding that it cannot read
        raise SourceError(
            "failed", f"nvidia-smi gave no report (status {child.returncode}). Run it to see why."
        ) from None


def parse_report(document: bytes) -> dict[str, Figures]:
    report = ElementTree.fromstring(document)
    if report.tag != "nvidia_smi_log":
        raise ValueError("not a report of nvidia-smi")
    return {
        _key(gpu, position): {field: _figure(gpu, paths) for field, paths in _FIGURES.items()}
        for position, gpu in enumerate(report.findall("gpu"))
    }


def _key(gpu: ElementTree.Element, position: int) -> str:
    # A GPU that fails has an error message in place of its UUID.
    uuid = gpu.findtext("uuid", "").strip()
    return uuid if uuid.startswith("GPU-") else str(position)


def _figure(gpu: ElementTree.Element, paths: tuple[str, ...]) -> float | None:
    numbers = (re.match(r"(\d{1,15}(?!\d)(?:\.\d+)?)( MiB)?", gpu.findtext(path, "").strip()) for path in paths)
    return next((float(number[1]) * (_MIB if number[2] else 1) for number in numbers if number), None)
