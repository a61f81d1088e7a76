import pytest

from tests.standin.amd import gpu_metrics

MI300 = ["1.4", "1.5", "1.6", "1.7", "1.8", "1.9"]


@pytest.mark.parametrize("revision", ["1.1", "1.2", "1.3", *MI300])
def test_the_table_fills_in_for_missing_files(machine, read, revision):
    card = machine.add_mi300()
    card.set(gpu_busy_percent=None)
    card.set_sensors(temp2_input=None, temp3_input=None, power1_input=None)
    card.set_metrics(revision, hotspot=81, memory=62, power=433, busy=0, memory_busy=44, video=17)
    card.set_metrics(energy=1, pcie_width=8, pcie_speed=80)
    gpu = read()[0].gpu
    assert (gpu.temperature_c, gpu.memory_temperature_c, gpu.power_w, gpu.util_pct) == (81, 62, 433, 0)
    assert (gpu.memory_util_pct, gpu.decoder_util_pct, gpu.pcie_width, gpu.pcie_generation) == (44, 17, 8, 3)


@pytest.mark.parametrize("revision", ["1.1", "1.3", *MI300, "2.2", "3.0"])
def test_fields_that_the_driver_leaves_blank_are_unknown(machine, read, revision):
    machine.add_mi300().set_metrics(revision)
    read()
    gpu = read()[0].gpu
    assert {gpu.memory_util_pct, gpu.decoder_util_pct, gpu.throttle, gpu.pcie_replays, gpu.detail} == {None}
    assert gpu.nvlink_rx_bytes_per_s is None


@pytest.mark.parametrize("revision", MI300)
def test_xgmi_rates_add_up_over_links_and_are_unknown_after_a_reset(machine, read, revision):
    def rates():
        gpu = read()[0].gpu
        return gpu.nvlink_rx_bytes_per_s, gpu.nvlink_tx_bytes_per_s

    card = machine.add_mi300(revision=revision)
    assert rates() == (None, None)
    card.set_metrics(clock_ns=1_250_000_000, xgmi_read=[2**64 - 1] + [1000] * 7, xgmi_write=[500] * 8)
    assert rates() == (7 * 1000 * 1024 * 4, 8 * 500 * 1024 * 4)
    card.set_metrics(clock_ns=2 * 10**9, xgmi_read=[0] * 7 + [10**6], xgmi_write=[1] * 8)
    assert rates() == (None, None)
    card.set_metrics(clock_ns=3 * 10**9)
    assert rates() == (0, 0)


@pytest.mark.parametrize("revision", MI300)
def test_video_activity_is_the_mean_of_the_engines(machine, read, revision):
    machine.add_mi300(revision=revision).set_metrics(video=[100, 50, 0, 10], replays=7)
    gpu = read()[0].gpu
    assert (gpu.decoder_util_pct, gpu.encoder_util_pct, gpu.pcie_replays) == (40, None, 7)


@pytest.mark.parametrize(
    ("bits", "hotspot", "reasons"),
    [
        ([0, 1], 70, ("sw_power_cap",)),
        ([16, 34], 70, ("board_limit", "sw_thermal")),
        ([44, 47, 57, 60], 70, ("hw_thermal", "hw_slowdown", "reliability", "0x1000000000000000")),
        ([36], 41, ()),
        ([36], 108, ("sw_thermal",)),
    ],
)
def test_throttlers_get_the_models_names_but_a_cool_hotspot_is_not_believed(machine, read, bits, hotspot, reasons):
    machine.add_radeon().set_metrics(throttlers=sum(1 << bit for bit in bits), hotspot=hotspot)
    assert read()[0].gpu.throttle == reasons


@pytest.mark.parametrize("revision", ["2.2", "2.3", "2.4"])
def test_an_apu_tells_its_throttlers(machine, read, revision):
    machine.add_radeon().set_metrics(revision, throttlers=1 << 4)
    assert read()[0].gpu.throttle == ("sw_power_cap",)


@pytest.mark.parametrize(("revision", "count"), [("1.6", 5), ("1.7", 5), ("1.8", 5), ("1.9", 5), ("3.0", 7)])
def test_a_limit_throttles_while_its_counter_runs(machine, read, revision, count):
    def throttle(*residencies):
        card.set_metrics(revision, residencies=[*residencies[:2], *[0] * (count - 3), residencies[2]])
        return read()[0].gpu.throttle

    card = machine.add_mi300()
    assert throttle(5, 5, 5) is None
    assert throttle(5, 5, 5) == ()
    assert throttle(5, 9, 5) == ("sw_power_cap",)
    assert throttle(6, 9, 6) == ("hw_slowdown", "sw_thermal")
    assert throttle(0, 0, 0) is None


def test_the_throttle_word_that_mi300_never_fills_is_not_read_as_no_throttling(machine, read):
    machine.add_mi300().set_metrics(throttle=0)
    assert read()[0].gpu.throttle is None


@pytest.mark.parametrize(
    ("data", "revision"),
    [
        (b"\x78\0\x01\x2a" + bytes(116), "1.42"),
        (gpu_metrics("1.5", video=1)[:200], "1.5"),
        (b"\x80\0\x01\x03" + bytes(124), "1.3"),
        (gpu_metrics("1.9", video=1, busy=1)[:-1], "1.9"),
        (b"\x10\0\x01\x09" + b"\xff" * 12, "1.9"),
    ],
    ids=["newer", "cut short", "another size", "attribute cut short", "attribute of no type"],
)
def test_an_unknown_layout_is_named_and_not_guessed_at(machine, read, data, revision):
    machine.add_radeon().set(gpu_metrics=data)
    gpu = read()[0].gpu
    assert (gpu.decoder_util_pct, gpu.throttle, gpu.util_pct) == (None, None, 87)
    assert f"unknown layout ({revision})" in gpu.detail
