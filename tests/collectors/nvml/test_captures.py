"""Real cards: the documents are read here afresh, so that a slip in the stand-in's own loader shows too."""

import re
from xml.etree import ElementTree

import pytest

from tests.standin import cards
from tests.standin.driver import MIB

pytestmark = pytest.mark.slow

# Field: its unit, and the places where versions of nvidia-smi keep it.
FIGURES = {
    "util_pct": (1, "utilization/gpu_util"),
    "memory_util_pct": (1, "utilization/memory_util"),
    "encoder_util_pct": (1, "utilization/encoder_util"),
    "decoder_util_pct": (1, "utilization/decoder_util"),
    "memory_used_bytes": (MIB, "fb_memory_usage/used"),
    "memory_total_bytes": (MIB, "fb_memory_usage/total"),
    "memory_reserved_bytes": (MIB, "fb_memory_usage/reserved"),
    "temperature_c": (1, "temperature/gpu_temp"),
    "memory_temperature_c": (1, "temperature/memory_temp"),
    "fan_pct": (1, "fan_speed"),
    "power_w": (
        1,
        "gpu_power_readings/average_power_draw",
        "gpu_power_readings/instant_power_draw",
        "gpu_power_readings/power_draw",
        "power_readings/power_draw",
    ),
    "power_limit_w": (1, "gpu_power_readings/current_power_limit", "power_readings/enforced_power_limit"),
    "sm_clock_mhz": (1, "clocks/sm_clock"),
    "sm_clock_max_mhz": (1, "max_clocks/sm_clock"),
    "memory_clock_mhz": (1, "clocks/mem_clock"),
    "memory_clock_max_mhz": (1, "max_clocks/mem_clock"),
    "performance_state": (1, "performance_state"),
    "pcie_tx_bytes_per_s": (1024, "pci/tx_util"),
    "pcie_rx_bytes_per_s": (1024, "pci/rx_util"),
    "pcie_generation": (1, "pci//current_link_gen"),
    "pcie_generation_max": (1, "pci//max_link_gen"),
    "pcie_width": (1, "pci//current_link_width"),
    "pcie_width_max": (1, "pci//max_link_width"),
    "pcie_replays": (1, "pci/replay_counter"),
    "remapped_rows_corrected": (1, "remapped_rows/remapped_row_corr"),
    "remapped_rows_uncorrected": (1, "remapped_rows/remapped_row_unc"),
}


def figure(element, unit, *paths):
    numbers = (re.search(r"\d[\d.]*", element.findtext(path, "")) for path in paths)
    return next((float(number[0]) * unit for number in numbers if number), None)


def has(element, path, pattern):
    return any(re.search(pattern, "".join(found.itertext())) for found in element.findall(path))


@pytest.mark.parametrize("path", cards.captures(), ids=lambda path: path.stem)
def test_a_real_card_lacks_exactly_the_figures_that_nvidia_smi_lacks(start, path):
    card = ElementTree.parse(path).find("gpu")
    [reading] = start(cards.load(path)).one_shot()
    gpu = reading.gpu

    expected = {name: figure(card, *source) for name, source in FIGURES.items()}
    assert {name: getattr(gpu, name) for name in FIGURES} == pytest.approx(expected, abs=0.051)
    assert (gpu.state, gpu.name, gpu.memory_unified) == ("ok", card.findtext("product_name"), False)
    assert (gpu.ecc_corrected_errors is not None) == has(card, "ecc_errors/volatile", r"\d")
    assert (gpu.ecc_uncorrected_errors is not None) == has(card, "ecc_errors/volatile", r"\d")
    assert (gpu.mig_enabled is not None) == has(card, "mig_mode/current_mig", "abled")
    assert (gpu.throttle is not None) == has(card, "*", "Not Active")
    assert (gpu.sm_active_pct, gpu.nvlink_tx_bytes_per_s) == (None, None)
    assert gpu.activity_detail
    assert [(instance.id, instance.memory_total_bytes) for instance in gpu.instances] == [
        (figure(entry, 1, "gpu_instance_id"), figure(entry, MIB, "fb_memory_usage/total"))
        for entry in card.findall("mig_devices/mig_device")
    ]
    assert {client.pid: client.memory_bytes for client in reading.clients} == {
        figure(entry, 1, "pid"): figure(entry, MIB, "used_memory") for entry in card.findall("processes/process_info")
    }
