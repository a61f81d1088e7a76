"""Real cards for the stand-in driver, from the output of `nvidia-smi -q -x`.

For example: Driver(tmp_path, gpus=[cards.load(cards.capture("tesla-t4"))])
"""

import os
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import pytest

from tests.standin.hardware import AUTO, MIB, Gpm, Gpu, Mig, Proc

# Gpu field: the paths at which different versions of nvidia-smi keep it.
NUMBERS = {
    "minor": ["minor_number"],
    "pstate": ["performance_state"],
    "util": ["utilization/gpu_util"],
    "memory_util": ["utilization/memory_util"],
    "encoder_util": ["utilization/encoder_util"],
    "decoder_util": ["utilization/decoder_util"],
    "temperature_c": ["temperature/gpu_temp"],
    "memory_temperature_c": ["temperature/memory_temp"],
    "shutdown_temperature_c": ["temperature/gpu_temp_max_threshold"],
    "slowdown_temperature_c": ["temperature/gpu_temp_slow_threshold"],
    "max_temperature_c": ["temperature/gpu_temp_max_gpu_threshold"],
    "max_memory_temperature_c": ["temperature/gpu_temp_max_mem_threshold"],
    "fan": ["fan_speed"],
    "power_mw": [
        "gpu_power_readings/average_power_draw",
        "gpu_power_readings/instant_power_draw",
        "gpu_power_readings/power_draw",
        "power_readings/power_draw",
    ],
    "power_limit_mw": ["gpu_power_readings/current_power_limit", "power_readings/enforced_power_limit"],
    "graphics_clock_mhz": ["clocks/graphics_clock"],
    "sm_clock_mhz": ["clocks/sm_clock"],
    "memory_clock_mhz": ["clocks/mem_clock"],
    "video_clock_mhz": ["clocks/video_clock"],
    "max_graphics_clock_mhz": ["max_clocks/graphics_clock"],
    "max_sm_clock_mhz": ["max_clocks/sm_clock"],
    "max_memory_clock_mhz": ["max_clocks/mem_clock"],
    "max_video_clock_mhz": ["max_clocks/video_clock"],
    "pcie_tx_kb_s": ["pci/tx_util"],
    "pcie_rx_kb_s": ["pci/rx_util"],
    "pcie_generation": ["pci//current_link_gen"],
    "max_pcie_generation": ["pci//max_link_gen"],
    "pcie_width": ["pci//current_link_width"],
    "max_pcie_width": ["pci//max_link_width"],
    "pcie_replays": ["pci/replay_counter"],
    "remapped_corrected": ["remapped_rows/remapped_row_corr"],
    "remapped_uncorrected": ["remapped_rows/remapped_row_unc"],
}
FLAGS = {
    "persistence_mode": ["persistence_mode"],
    "ecc_mode": ["ecc_mode/current_ecc"],
    "mig_mode": ["mig_mode/current_mig"],
    "remap_pending": ["remapped_rows/remapped_row_pending"],
    "remap_failed": ["remapped_rows/remapped_row_failure"],
    "retired_pages_pending": ["retired_pages/pending_retirement", "retired_pages/pending_blacklist"],
}
UNITS = {"MiB": MIB, "W": 1000}
TRUTHS = {"Enabled": True, "Yes": True, "Disabled": False, "No": False}
COMPUTE_MODES = {"Default": 0, "Exclusive_Thread": 1, "Prohibited": 2, "Exclusive_Process": 3}
RECOVERY_ACTIONS = {"None": 0, "Reset": 1, "Reboot": 2, "Drain P2P": 3, "Drain and Reset": 4}
CLOCK_REASONS = {
    "gpu_idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "display_clocks_setting": 0x100,
}


def captures() -> list[Path]:
    """The documents in $MLTOP_CAPTURES/nvidia-xml. Without the variable there are none."""
    folder = os.environ.get("MLTOP_CAPTURES")
    return sorted(Path(folder, "nvidia-xml").glob("*.xml")) if folder else []


def capture(name: str) -> Path:
    """One document, by its stem. Skips the running test if there are no captures."""
    if not captures():
        pytest.skip("MLTOP_CAPTURES does not name a folder holding nvidia-xml/")
    return {path.stem: path for path in captures()}[name]


def load(path: Path, index: int = 0) -> Gpu:
    return parse(path.read_text(), index)


def parse(document: str, index: int = 0) -> Gpu:
    """What the document lacks or gives as N/A becomes None, except for identity, which Driver then makes up."""
    card = ElementTree.fromstring(document).findall("gpu")[index]
    gpu = Gpu(
        name=_text(card, "product_name"),
        uuid=_text(card, "uuid") or AUTO,
        pci_bus_id=_text(card, "pci/pci_bus_id") or AUTO,
        pci_device_id=int(_text(card, "pci/pci_device_id") or "0", 16),
        pci_subsystem_id=int(_text(card, "pci/pci_sub_system_id") or "0", 16),
        compute_mode=COMPUTE_MODES.get(_text(card, "compute_mode")),
        recovery_action=RECOVERY_ACTIONS.get(_text(card, "gpu_recovery_action")),
        clock_reasons=_clock_reasons(card),
        ecc_corrected=_ecc_errors(card, "volatile", "single_bit", "correctable"),
        ecc_uncorrected=_ecc_errors(card, "volatile", "double_bit", "uncorrectable"),
        ecc_corrected_aggregate=_ecc_errors(card, "aggregate", "single_bit", "correctable"),
        ecc_uncorrected_aggregate=_ecc_errors(card, "aggregate", "double_bit", "uncorrectable"),
        gpm=_gpm(card),
        energy_mj=None,
        nvlinks=None,
        **_memory(card),
        **{name: _number(card, *paths) for name, paths in NUMBERS.items()},
        **{name: TRUTHS.get(_text(card, *paths)) for name, paths in FLAGS.items()},
    )
    gpu.migs = [_mig(entry, card) for entry in card.findall("mig_devices/mig_device")]
    owners = {(mig.gpu_instance_id, mig.compute_instance_id): mig for mig in gpu.migs}
    for entry in card.findall("processes/process_info"):
        owner = owners.get((_number(entry, "gpu_instance_id"), _number(entry, "compute_instance_id")), gpu)
        owner.processes.append(_process(entry))
    return gpu


def _mig(entry: Element, card: Element) -> Mig:
    memory = _memory(entry)
    # The document does not name the profile. A slice has at least 14 SMs on an A100 and 16 on an H100.
    slices = min(7, max(1, round((_number(entry, ".//multiprocessor_count") or 0) / 15)))
    gigabytes = round((memory["memory_total"] or 0) / (1000 * MIB))
    return Mig(
        gpu_instance_id=_number(entry, "gpu_instance_id"),
        compute_instance_id=_number(entry, "compute_instance_id"),
        slot=_number(entry, "index"),
        name=f"{_text(card, 'product_name')} MIG {slices}g.{gigabytes}gb",
        gpm=_gpm(card),
        **memory,
    )


def _process(entry: Element) -> Proc:
    kind = _text(entry, "type") or "C"
    return Proc(_number(entry, "pid"), memory=_number(entry, "used_memory"), kind="M" if kind == "M+C" else kind)


def _gpm(card: Element) -> Gpm | None:
    return Gpm() if _text(card, "product_architecture") in ("Hopper", "Blackwell") else None


def _memory(device: Element) -> dict[str, int | None]:
    return {f"memory_{part}": _number(device, f"fb_memory_usage/{part}") for part in ("total", "reserved", "used")}


def _clock_reasons(card: Element) -> int | None:
    reasons = [*card.findall("clocks_event_reasons/*"), *card.findall("clocks_throttle_reasons/*")]
    if not any("Active" in (reason.text or "") for reason in reasons):
        return None
    return sum(CLOCK_REASONS.get(r.tag.partition("_reason_")[2], 0) for r in reasons if r.text == "Active")


def _ecc_errors(card: Element, period: str, old_name: str, new_name: str) -> int | None:
    """Old versions give a total; new ones give a count for each kind of memory."""
    counts = [_number(card, f"ecc_errors/{period}/{old_name}/total")]
    counts += [_number(part, ".") for part in card.findall(f"ecc_errors/{period}/*") if f"_{new_name}" in part.tag]
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _text(element: Element, *paths: str) -> str | None:
    texts = (element.findtext(path, "").strip() for path in paths)
    return next((text for text in texts if text not in ("", "N/A", "[REDACTED]")), None)


def _number(element: Element, *paths: str) -> int | None:
    """Reads "P8", "16x", "67.03 W" and the like, in NVML's units."""
    match = re.fullmatch(r"P?(-?[\d.]+) ?(\S*)", _text(element, *paths) or "")
    return round(float(match[1]) * UNITS.get(match[2], 1)) if match else None
