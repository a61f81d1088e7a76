import time

import msgspec
import pytest

from tests.standin.driver import (
    ARGUMENT_VERSION_MISMATCH,
    GIB,
    MIB,
    NO_PERMISSION,
    NOT_SUPPORTED,
    UNKNOWN,
    Fault,
    Gpm,
    Gpu,
    Proc,
)

pytestmark = pytest.mark.slow


def busy_card(**changes):
    figures = {
        "uuid": "GPU-1234",
        "pci_bus_id": "00000000:3B:00.0",
        "util": 97,
        "memory_util": 41,
        "encoder_util": 5,
        "decoder_util": 6,
        "gpm": Gpm(
            sm=81.26,
            occupancy=33.33,
            tensor=52,
            dram=44,
            pcie_tx_mib_s=1,
            pcie_rx_mib_s=2,
            nvlink_tx_mib_s=3,
            nvlink_rx_mib_s=4,
        ),
        "processes": [Proc(100, memory=8 * GIB, sm_util=95), Proc(200, kind="G"), Proc(300, kind="M", sm_util=2)],
        "temperature_c": 71,
        "fan": 110,
        "power_mw": 612_345,
        "sm_clock_mhz": 1700,
        "memory_clock_mhz": 2600,
        "pstate": 2,
        "clock_reasons": 0x4 | 0x20,
        "pcie_generation": 4,
        "pcie_width": 8,
        "pcie_replays": 12,
        "ecc_corrected": 7,
        "ecc_uncorrected": 1,
        "ecc_corrected_aggregate": 900,
        "remapped_corrected": 3,
        "remapped_uncorrected": 2,
        "remap_pending": True,
    }
    return Gpu(**figures | changes)


BUSY = {
    "index": 0,
    "uuid": "GPU-1234",
    "name": "NVIDIA H100 80GB HBM3",
    "vendor": "nvidia",
    "state": "ok",
    "pci_bus_id": "0000:3b:00.0",
    "driver_version": "580.65.06",
    "util_pct": 97,
    "memory_util_pct": 41,
    "encoder_util_pct": 5,
    "decoder_util_pct": 6,
    "activity_source": "gpm",
    "sm_active_pct": 81.3,
    "sm_occupancy_pct": 33.3,
    "tensor_active_pct": 52,
    "dram_active_pct": 44,
    "memory_used_bytes": 10 * GIB,
    "memory_total_bytes": 81559 * MIB,
    "memory_reserved_bytes": 479 * MIB,
    "memory_unified": False,
    "temperature_c": 71,
    "memory_temperature_c": 41,
    "fan_pct": 110,
    "power_w": 612.345,
    "power_limit_w": 700,
    "sm_clock_mhz": 1700,
    "sm_clock_max_mhz": 1980,
    "memory_clock_mhz": 2600,
    "memory_clock_max_mhz": 2619,
    "performance_state": 2,
    "throttle": ("sw_power_cap", "sw_thermal"),
    "pcie_tx_bytes_per_s": 1 * MIB,
    "pcie_rx_bytes_per_s": 2 * MIB,
    "pcie_generation": 4,
    "pcie_generation_max": 5,
    "pcie_width": 8,
    "pcie_width_max": 16,
    "pcie_replays": 12,
    "nvlink_tx_bytes_per_s": 3 * MIB,
    "nvlink_rx_bytes_per_s": 4 * MIB,
    "ecc_corrected_errors": 7,
    "ecc_uncorrected_errors": 1,
    "remapped_rows_corrected": 3,
    "remapped_rows_uncorrected": 2,
    "remap_pending": True,
    "remap_failed": False,
    "xids": (),
    "mig_enabled": False,
    "instances": (),
}
BUSY_CLIENTS = [(100, ("compute",), 8 * GIB, 95), (200, ("graphics",), GIB, 0), (300, ("mps",), GIB, 2)]


def known(gpu):
    return {name: value for name, value in msgspec.structs.asdict(gpu).items() if value is not None}


def clients(reading):
    return [(client.pid, client.kinds, client.memory_bytes, client.sm_util_pct) for client in reading.clients]


@pytest.mark.parametrize(
    "library",
    [
        {},
        {"early_535": True},
        {"without": ["*RunningProcesses", "*RunningProcesses_v2"]},
        {"without": ["*RunningProcesses", "*RunningProcesses_v3"]},
        {"without": ["*RunningProcesses_v?"]},
        {"without": ["nvmlInit", "nvmlInit_v2", "nvmlDeviceGetTemperature", "*ThrottleReasons", "nvmlErrorString"]},
        {"without": ["nvmlInitWithFlags", "nvmlDeviceGetTemperatureV", "*EventReasons", "nvmlGpmQuery*"]},
    ],
    ids=["current", "early 535", "v3 lists", "v2 lists", "v1 lists", "new calls", "old calls"],
)
def test_the_second_reading_is_complete_whichever_versions_the_library_exports(start, library):
    [reading] = start(busy_card(), **library).one_shot()
    assert known(reading.gpu) == BUSY
    assert clients(reading) == BUSY_CLIENTS
    assert reading.read_at == pytest.approx(time.monotonic(), abs=10)


def test_a_library_with_nothing_but_handles_gives_rows_without_figures(start):
    without = ["nvmlDeviceGet[!CH]*", "nvmlDeviceGetC[lu]*", "*Processes*", "nvmlGpm*", "nvmlEvent*", "nvmlSystem*"]
    [reading] = start(busy_card(), without=without).one_shot()
    always = {"index", "vendor", "state", "activity_detail", "memory_unified", "instances"}
    assert known(reading.gpu).keys() == always
    assert (reading.gpu.state, reading.clients) == ("ok", None)


@pytest.mark.parametrize(
    "library", [{"without": ["*MemoryInfo_v2"]}, {"faults": {"*MemoryInfo_v2": Fault(ARGUMENT_VERSION_MISMATCH)}}]
)
def test_the_first_memory_call_counts_the_reservation_as_used(start, library):
    [reading] = start(busy_card(), **library).read()
    assert (reading.gpu.memory_used_bytes, reading.gpu.memory_reserved_bytes) == (10 * GIB + 479 * MIB, None)


@pytest.mark.parametrize(("error", "words"), [(UNKNOWN, "UNKNOWN"), (NO_PERMISSION, "permission")])
def test_a_call_that_fails_costs_only_its_figure_and_says_so(start, error, words):
    node = start(busy_card(faults={"nvmlDeviceGetPowerUsage": Fault(error)}))
    figures = known(node.one_shot()[0].gpu)
    detail = figures.pop("detail")
    assert "power" in detail and words in detail
    assert figures == {name: value for name, value in BUSY.items() if name != "power_w"}

    node.driver.gpus[0].faults.clear()
    node.driver.save()
    assert known(node.read()[0].gpu) == BUSY


def test_unsupported_memory_on_a_discrete_card_is_unknown_and_not_unified(start):
    [reading] = start(Gpu(name="NVIDIA GB100", faults={"*MemoryInfo*": Fault(NOT_SUPPORTED)})).read()
    gpu = reading.gpu
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes, gpu.memory_unified, gpu.detail) == (None, None, False, None)


def test_integrated_gpus_have_unified_memory_and_no_pcie_link(start):
    readings = start(
        Gpu(name="NVIDIA GB10", pci_bus_id="0000000F:01:00.0", memory_total=None, processes=[Proc(100)]),
        Gpu(name="Orin (nvgpu)", memory_total=None),
        Gpu(name="NVIDIA Graphics Device", memory_total=0, memory_reserved=0),
    ).one_shot()
    for gpu in (reading.gpu for reading in readings):
        assert gpu.memory_unified
        assert (gpu.memory_used_bytes, gpu.memory_total_bytes, gpu.pcie_width, gpu.pcie_width_max) == (None,) * 4
    assert readings[0].gpu.pci_bus_id == "000f:01:00.0"
    assert readings[0].clients[0].memory_bytes == GIB


def test_a_name_that_is_not_utf8_keeps_its_readable_part(start):
    assert start(Gpu(name=b"NVIDIA \xf8\x95 RTX")).read()[0].gpu.name == "NVIDIA \ufffd\ufffd RTX"


def test_placeholder_values_are_unknown(start):
    gpu = start(Gpu(util=2**32 - 1, power_mw=2**32 - 1, pstate=32, memory_temperature_c=0)).read()[0].gpu
    assert (gpu.util_pct, gpu.power_w, gpu.performance_state, gpu.memory_temperature_c) == (None,) * 4


def test_an_unknown_throttle_bit_is_shown_in_hexadecimal(start):
    assert start(Gpu(clock_reasons=0x8 | 0x400 | 0x8000)).read()[0].gpu.throttle == (
        "hw_slowdown",
        "reliability",
        "0x8000",
    )


def test_before_ampere_a_page_waiting_to_retire_is_a_pending_remap(start):
    rows = dict.fromkeys(["remapped_corrected", "remapped_uncorrected", "remap_pending", "remap_failed"])
    gpu = start(Gpu(retired_pages_pending=True, **rows)).read()[0].gpu
    assert (gpu.remap_pending, gpu.remap_failed, gpu.remapped_rows_corrected) == (True, None, None)


@pytest.mark.parametrize("count", [0, 64])
def test_any_number_of_gpus_comes_in_order(start, count):
    readings = start(gpus=[Gpu(util=index) for index in range(count)]).one_shot()
    assert [(reading.gpu.index, reading.gpu.util_pct) for reading in readings] == [(n, n) for n in range(count)]


def test_costly_calls_are_not_made_on_every_read_and_constants_only_once(start):
    node = start(Gpu(gpm=None))
    began = time.monotonic()
    for _ in range(30):
        node.read()
    most = 2 + (time.monotonic() - began)

    def count(glob):
        return len(node.driver.calls(glob))

    assert count("*UtilizationRates") == count("*GetComputeRunning*") == 30
    assert count("*GetName") == count("*GetUUID") == count("*GetMaxPcieLinkWidth") == count("*HandleByIndex*") == 1
    for glob in ("*GraphicsRunning*", "*MPSComputeRunning*", "*RemappedRows"):
        assert count(glob) <= most
    assert count("*PcieThroughput") <= 2 * most


def test_health_follows_the_device(start):
    node = start()
    node.one_shot()
    node.driver.gpus[0].ecc_uncorrected = 4
    node.driver.save()
    node.until(lambda readings: readings[0].gpu.ecc_uncorrected_errors == 4)
