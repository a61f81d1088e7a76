"""NVIDIA's own account of its GPUs, `nvidia-smi -q -x`, to check ours against."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

from mltop.model.readings import SourceError

TIMEOUT_S = 15
_MIB = 2**20

# Each field of `Gpu` with its places in the document, which differ between driver versions.
_FIGURES = {
    "memory_total_bytes": ("fb_memory_usage/total",),
    "memory_used_bytes": ("fb_memory_usage/used",),
    "util_pct": ("utilization/gpu_util",),
    "memory_util_pct": ("utilization/memory_util",),
    "temperature_c": ("temperature/gpu_temp",),
    "fan_pct": ("fan_speed",),
    "power_w": ("*/power_draw", "*/average_power_draw", "*/instant_power_draw"),
    "power_limit_w": ("*/current_power_limit", "*/enforced_power_limit", "*/power_limit"),
    "sm_clock_mhz": ("clocks/sm_clock",),
    "sm_clock_max_mhz": ("max_clocks/sm_clock",),
    "memory_clock_mhz": ("clocks/mem_clock",),
    "pcie_width_max": ("pci/pci_gpu_link_info/link_widths/max_link_width",),
}

Figures = dict[str, float | None]


def read_nvidia_smi() -> dict[str, Figures]:
    """By UUID."""
    program = shutil.which("nvidia-smi")
    if program is None:
        raise SourceError("unavailable", "nvidia-smi is not on PATH, so there is nothing to compare with.")
    try:
        child = subprocess.Popen(
            [program, "-q", "-x"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        output, _ = child.communicate(timeout=TIMEOUT_S)
        return parse_report(output)
    except OSError as error:
        raise SourceError("failed", f"nvidia-smi does not start: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        child.kill()  # without waiting: a process that is stuck in the driver does not die
        raise SourceError("stalled", f"nvidia-smi gave no answer in {TIMEOUT_S} s. Look for Xid in dmesg.") from None
    except ElementTree.ParseError:
        raise SourceError(
            "failed", f"nvidia-smi gave no report (status {child.returncode}). Run it to see why."
        ) from None


def parse_report(document: bytes) -> dict[str, Figures]:
    return {
        gpu.findtext("uuid", ""): {field: _figure(gpu, paths) for field, paths in _FIGURES.items()}
        for gpu in ElementTree.fromstring(document).iter("gpu")
    }


def _figure(gpu: ElementTree.Element, paths: tuple[str, ...]) -> float | None:
    # A path with `*` can match the GPU, its memory and its module. The GPU comes first.
    numbers = (re.match(r"(\d+(?:\.\d+)?)( MiB)?", gpu.findtext(path, "").strip()) for path in paths)
    return next((float(number[1]) * (_MIB if number[2] else 1) for number in numbers if number), None)
