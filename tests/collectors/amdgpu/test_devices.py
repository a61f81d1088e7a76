import builtins
import errno
import functools
import os
import shutil
import time

import pytest

from mltop.collectors.amdgpu import collector
from mltop.model.gpu import Gpu
from mltop.model.readings import SourceError
from tests.standin.amd import GIB, write


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are opened."""
    names = set()

    def spy(real, path, *arguments, **options):
        names.add(os.path.basename(path))
        return real(path, *arguments, **options)

    for module in (builtins, os):
        monkeypatch.setattr(module, "open", functools.partial(spy, module.open))
    return names


def test_a_machine_without_an_amd_card_is_unavailable_and_costs_one_file_a_card(machine, read, opened):
    write(machine.sysfs, {"class/drm/card0/device/uevent": "DRIVER=nvidia\nPCI_SLOT_NAME=0000:01:00.0"})
    with pytest.raises(SourceError) as raised:
        read()
    assert raised.value.gap.state == "unavailable"
    assert opened == {"uevent"}


def test_a_radeon_shows_all_that_its_files_give(machine, read):
    machine.add_radeon()
    (reading,) = read()
    assert reading.clients == ()
    assert reading.read_at <= time.monotonic()
    assert reading.gpu == Gpu(
        index=0,
        uuid="GPU-5e7a11c0de000000",
        name="AMD GPU 744c (gfx1100)",
        vendor="amd",
        pci_bus_id="0000:03:00.0",
        driver_version="6.12.0-synthetic",
        util_pct=87,
        memory_util_pct=35,
        decoder_util_pct=12,
        activity_detail="AMD's kernel files have no SM, tensor or DRAM activity.",
        memory_used_bytes=2 * GIB,
        memory_total_bytes=24 * GIB,
        temperature_c=71,
        memory_temperature_c=64,
        fan_pct=40,
        power_w=287,
        power_limit_w=327,
        sm_clock_mhz=2304,
        sm_clock_max_mhz=2500,
        memory_clock_mhz=1249,
        memory_clock_max_mhz=1249,
        throttle=(),
        pcie_generation=4,
        pcie_generation_max=4,
        pcie_width=16,
        pcie_width_max=16,
    )


def test_an_mi300_needs_no_temp1_no_average_power_and_no_fan(machine, read):
    machine.add_mi300()
    write(machine.sysfs, {"module/amdgpu/version": "6.10.5"})
    gpu = read()[0].gpu
    assert (gpu.name, gpu.driver_version, gpu.detail) == ("AMD Instinct MI300X OAM", "6.10.5", None)
    assert (gpu.temperature_c, gpu.memory_temperature_c, gpu.power_w, gpu.fan_pct) == (71, 64, 612, None)
    assert (gpu.memory_util_pct, gpu.pcie_generation, gpu.pcie_replays, gpu.throttle) == (35, 5, 0, None)


def test_an_old_card_has_one_unlabelled_sensor_and_clocks_in_tables(machine, read):
    card = machine.add_radeon()
    shutil.rmtree(card.hwmon)
    card.set(gpu_metrics=None)
    card.set_sensors(temp1_input=49500)
    gpu = read()[0].gpu
    assert (gpu.temperature_c, gpu.memory_temperature_c, gpu.sm_clock_mhz, gpu.throttle) == (49.5, None, 2300, None)


def test_cards_come_in_pci_order_without_connectors_or_partitions(machine, read):
    addresses = ["10000:01:00.0", "c0de:00:00.0", "0000:85:00.0", "0000:0a:00.0"]
    for address in addresses:
        card = machine.add_mi300(address, partitions=8)
    shutil.copytree(card.drm_entry, f"{card.drm_entry}-DP-1", symlinks=True)
    assert [(each.gpu.index, each.gpu.pci_bus_id) for each in read()] == list(enumerate(reversed(addresses)))


def test_an_id_that_is_zero_or_shared_is_no_uuid(machine, read):
    for bus, serial in enumerate(["0000000000000000", "abc", "abc", "def"]):
        machine.add_mi210(f"0000:0{bus}:00.0").set(unique_id=serial)
    assert [each.gpu.uuid for each in read()] == [None, None, None, "GPU-0000000000000def"]


@pytest.mark.parametrize(
    "sign",
    [
        lambda card: card.set_metrics("2.1"),
        lambda card: card.set_metrics("3.0"),
        lambda card: card.set_sensors(in1_label="vddnb"),
        lambda card: card.set(device="0x74a0"),
    ],
)
def test_an_apu_counts_gtt_and_has_no_pcie_link(machine, read, sign):
    card = machine.add_radeon()
    sign(card)
    card.add_graphics(10, GIB, gtt_bytes=3 * GIB)
    (reading,) = read()
    gpu = reading.gpu
    assert (gpu.memory_unified, gpu.memory_used_bytes, gpu.memory_total_bytes) == (True, 3 * GIB, 56 * GIB)
    assert (gpu.pcie_width, gpu.pcie_width_max, reading.clients[0].memory_bytes) == (None, None, 4 * GIB)


def test_the_link_is_the_one_outside_the_cards_own_switch(machine, read):
    card = machine.add_radeon()
    card.set(gpu_metrics=None)
    write(card.folder.parent, {"vendor": "0x1002", "current_link_speed": "2.5 GT/s PCIe", "current_link_width": 4})
    write(card.folder.parent, {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16})
    write(card.folder.parents[1], {"vendor": "0x8086", "max_link_speed": "8.0 GT/s PCIe", "max_link_width": 8})
    gpu = read()[0].gpu
    assert (gpu.pcie_generation, gpu.pcie_width, gpu.pcie_generation_max, gpu.pcie_width_max) == (1, 4, 3, 8)


def test_ecc_errors_add_up_over_blocks_and_are_asked_for_seldom(machine, read):
    card = machine.add_mi210()
    assert read()[0].gpu.ecc_corrected_errors == 0
    card.set(**{"ras/umc_err_count": "ue: 1\nce: 20\nde: 2", "ras/gfx_err_count": "ue: 0\nce: 3"})
    card.set(**{"ras/sdma_err_count": "Query currently inaccessible"})
    assert read()[0].gpu.ecc_corrected_errors == 0
    gpu = read(after_s=10)[0].gpu
    assert (gpu.ecc_corrected_errors, gpu.ecc_uncorrected_errors) == (23, 3)


def test_the_file_that_sleeps_for_a_second_is_never_read(machine, read, opened):
    machine.add_mi210().set(pcie_bw="6641 815 256")
    read()
    assert "gpu_busy_percent" in opened
    assert not opened & {"pcie_bw", "kfd"}


def test_a_suspended_gpu_is_left_asleep(machine, read, opened):
    card = machine.add_mi210()
    card.add_compute(10)
    card.suspend()
    (reading,) = read()
    harmless = {"uevent", "vendor", "device", "product_name", "unique_id", "runtime_status", "version", "osrelease"}
    harmless |= {"mem_info_vram_used", "mem_info_vram_total", "properties", "gpu_id", "gpuid", "vram_40001"}
    assert opened <= harmless
    assert (reading.gpu.state, reading.gpu.util_pct, reading.gpu.memory_total_bytes) == ("ok", None, 64 * GIB)
    assert "would wake it" in reading.gpu.detail
    card.set(**{"power/runtime_status": "active"})
    assert read()[0].gpu.util_pct == 87


def test_a_card_in_reset_is_flagged_keeps_its_identity_and_comes_back(machine, read):
    machine.add_radeon()
    card = machine.add_mi210()
    uuid = read()[1].gpu.uuid
    card.fail_sensors()
    good, bad = (each.gpu for each in read())
    assert (good.state, good.util_pct) == ("ok", 87)
    assert (bad.state, bad.uuid, bad.util_pct, bad.sm_occupancy_pct) == ("lost", uuid, None, None)
    assert "reset" in bad.detail
    card.set(gpu_busy_percent=5)
    gpu = read()[1].gpu
    assert (gpu.state, gpu.detail, gpu.util_pct) == ("ok", None, 5)


@pytest.mark.parametrize(
    ("code", "state"), [(errno.EPERM, "lost"), (errno.EBUSY, "lost"), (errno.EINVAL, "ok"), (errno.EACCES, "ok")]
)
def test_sensors_that_are_not_offered_do_not_make_a_card_lost(machine, read, monkeypatch, code, state):
    machine.add_mi210().fail_sensors()
    real = builtins.open

    def failing(path, *arguments, **options):
        if os.path.isdir(path):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", failing)
    gpu = read()[0].gpu
    assert (gpu.state, gpu.memory_used_bytes) == (state, 2 * GIB)
    assert (os.strerror(code) if state == "lost" else "no sensors") in gpu.detail


def test_a_card_that_vanishes_keeps_its_place(machine, read):
    first, _ = machine.add_radeon(), machine.add_mi210()
    read()
    shutil.rmtree(first.drm_entry)
    found = [(each.gpu.index, each.gpu.state, each.gpu.util_pct) for each in read()]
    assert found == [(0, "lost", None), (1, "ok", 87)]


def test_a_card_that_hangs_stalls_alone_and_recovers(machine, read, monkeypatch):
    def read_until(states):
        deadline = time.monotonic() + 20
        while True:
            gpus = [each.gpu for each in read()]
            if [gpu.state for gpu in gpus] == states:
                return gpus
            assert time.monotonic() < deadline
            time.sleep(0.01)

    hung, other = machine.add_radeon(), machine.add_mi210()
    read()
    monkeypatch.setattr(collector, "ANSWER_TIMEOUT_S", 0.1)
    hung.set(gpu_busy_percent=None)
    os.mkfifo(hung.folder / "gpu_busy_percent")
    other.set(gpu_busy_percent=3)
    assert [gpu.util_pct for gpu in read_until(["stalled", "ok"])] == [87, 3]
    with open(hung.folder / "gpu_busy_percent", "w"):
        hung.set(gpu_busy_percent=9)
    read_until(["ok", "ok"])
    monkeypatch.setattr(collector, "ANSWER_TIMEOUT_S", 20)
    assert read()[0].gpu.util_pct == 9


def test_impossible_readings_are_unknown(machine, read):
    card = machine.add_radeon()
    card.set(gpu_busy_percent=65535, gpu_metrics=None, current_link_speed="Unknown", current_link_width=63)
    card.set_sensors(temp1_input=511000, temp2_input=511000, temp3_input=0, pwm1=999, power1_cap=0)
    gpu = read()[0].gpu
    assert {gpu.util_pct, gpu.temperature_c, gpu.memory_temperature_c, gpu.fan_pct, gpu.power_limit_w} == {None}
    assert (gpu.pcie_generation, gpu.pcie_width, gpu.power_w) == (None, None, 287)


@pytest.mark.parametrize("content", [None, b"", b"N/A", b"-1", b"\xff\xfe\0" * 99, b"9" * 5000], ids=range(6))
def test_any_one_file_can_be_missing_or_garbage(machine, read, content):
    card = machine.add_mi210()
    card.add_compute(10)
    card.add_graphics(20, gfx=1)
    for path in [path for path in machine.sysfs.parent.rglob("*") if path.is_file() and path.name != "uevent"]:
        original = path.read_bytes()
        write(path.parent, {path.name: content})
        gpu = read(after_s=11)[0].gpu
        write(path.parent, {path.name: original})
        assert gpu.state == "ok", path
        assert [gpu.util_pct, gpu.power_w, gpu.memory_used_bytes].count(None) <= 1, path
        assert (gpu.util_pct, gpu.power_w) in ((87, 243), (None, 243), (87, None)), path
