import ctypes.util
import time

import pytest

from mltop.collectors.nvml.collector import NvmlCollector
from mltop.model.readings import SourceError
from tests.standin.driver import (
    DRIVER_NOT_LOADED,
    GPU_IS_LOST,
    LIB_RM_VERSION_MISMATCH,
    NO_PERMISSION,
    RESET_REQUIRED,
    UNKNOWN,
    Fault,
    Gpu,
    Proc,
)

pytestmark = pytest.mark.slow


def states(readings):
    return [reading.gpu.state for reading in readings]


def all_ok(readings):
    return set(states(readings)) == {"ok"}


def strike(node, index, glob=None, fault=None):
    """Replaces the faults of one GPU, or under None those of the driver."""
    (node.driver if index is None else node.driver.gpus[index]).faults = {glob: fault} if glob else {}
    node.driver.save()


def test_without_the_library_the_source_is_unavailable(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has NVIDIA's library")
    with pytest.raises(SourceError, match=r"libnvidia-ml\.so\.1 was not found\. .*install its driver") as raised:
        NvmlCollector().read(20)
    assert raised.value.gap.state == "unavailable"


@pytest.mark.parametrize(
    ("error", "state", "words"),
    [
        (DRIVER_NOT_LOADED, "unavailable", "modprobe"),
        (LIB_RM_VERSION_MISMATCH, "failed", "Reboot"),
        (NO_PERMISSION, "denied", "/dev/nvidiactl"),
        (UNKNOWN, "failed", "container"),
        (17, "failed", "error 17"),
    ],
)
def test_a_failed_start_gives_cause_and_remedy_and_is_not_tried_on_every_read(start, error, state, words):
    node = start(faults={"nvmlInit*": Fault(error)})
    [gap] = {node.gap() for _ in range(5)}
    _cause, remedy = gap.detail.split(". ")
    assert gap.state == state
    assert words in gap.detail and remedy.endswith(".")
    assert len(node.children()) == 1


def test_a_driver_that_is_loaded_later_is_found_and_is_missing_until_then(start):
    node = start(faults={"nvmlInit*": Fault(DRIVER_NOT_LOADED)})
    node.gap()
    strike(node, None, "nvmlInit*", Fault(hang=True))
    while len(node.children()) < 2:
        assert node.gap(0.05).state == "unavailable"
        time.sleep(0.05)
    strike(node, None)
    node.until(all_ok)


def test_a_start_that_hangs_is_stalled_and_its_first_reading_afterwards_is_complete(start):
    node = start(Gpu(util=50), faults={"nvmlInit*": Fault(hang=True)})
    while not node.children():
        assert node.gap(0.2).state == "stalled"
    assert node.gap(0.2).state == "stalled"
    strike(node, None)
    gpu = node.read()[0].gpu
    assert (gpu.state, gpu.util_pct, gpu.activity_source) == ("ok", 50, "gpm")
    assert len(node.children()) == 1


@pytest.mark.parametrize(
    ("error", "words"),
    [(GPU_IS_LOST, "off the bus"), (RESET_REQUIRED, "reset"), (UNKNOWN, "unknown"), (NO_PERMISSION, "permission")],
)
def test_a_gpu_that_fails_keeps_its_identity_loses_its_figures_and_comes_back(start, error, words):
    node = start(Gpu(util=10, processes=[Proc(100)]), Gpu(util=20))
    before = node.one_shot()[0].gpu
    strike(node, 0, "*", Fault(error))
    for _ in range(3):
        lost, healthy = node.read()
        gpu = lost.gpu
        assert (gpu.state, gpu.uuid, gpu.name, gpu.pci_bus_id) == (
            "denied" if error == NO_PERMISSION else "lost",
            before.uuid,
            before.name,
            before.pci_bus_id,
        )
        assert words in gpu.detail
        assert (gpu.util_pct, gpu.memory_total_bytes, gpu.sm_active_pct, gpu.power_limit_w) == (None,) * 4
        assert lost.clients is None
        assert (healthy.gpu.state, healthy.gpu.util_pct) == ("ok", 20)
    strike(node, 0)
    assert node.one_shot()[0].gpu == before


def test_gpus_out_of_reach_from_the_start_keep_their_rows(start):
    node = start(Gpu(faults={"*HandleByIndex*": Fault(NO_PERMISSION)}), Gpu(), Gpu(faults={"*": Fault(GPU_IS_LOST)}))
    denied, _, lost = readings = node.one_shot()
    assert states(readings) == ["denied", "ok", "lost"]
    assert "permission" in denied.gpu.detail
    assert (lost.gpu.index, lost.gpu.uuid) == (2, None)


def test_a_gpu_that_hangs_keeps_its_last_reading_is_waited_for_once_and_recovers(start):
    node = start(Gpu(util=10), Gpu(util=20))
    before = node.one_shot()[0]
    node.driver.gpus[0].util = node.driver.gpus[1].util = 55
    strike(node, 0, "*PowerUsage", Fault(hang=True))

    began = time.monotonic()
    first = node.read(0.2)[0]
    assert first == before or time.monotonic() - began > 1
    node.read(120)
    assert time.monotonic() - began < 60

    hung, _ = node.until(lambda readings: states(readings) == ["stalled", "ok"] and readings[1].gpu.util_pct == 55)
    assert time.monotonic() - began > 1
    assert (hung.read_at, hung.gpu.util_pct) == (before.read_at, 10)
    assert "not answering" in hung.gpu.detail
    assert len([call for call in node.driver.calls("*PowerUsage") if call.gpu == 0]) == 3

    strike(node, 0)
    recovered = node.until(all_ok)[0].gpu
    assert (recovered.util_pct, recovered.detail) == (55, None)
    assert len(node.children()) == 1


def test_a_gpu_that_has_never_answered_is_stalled_under_whatever_name_is_known(start):
    node = start(Gpu(faults={"*UtilizationRates": Fault(hang=True)}), Gpu(faults={"*": Fault(hang=True)}), Gpu())
    named, nameless, _ = node.until(lambda rows: states(rows) == ["stalled", "stalled", "ok"] and rows[0].gpu.name)
    assert (named.read_at, named.gpu.uuid, named.gpu.util_pct) == (None, node.driver.gpus[0].uuid, None)
    assert (nameless.read_at, nameless.gpu.name) == (None, None)


def test_a_call_that_crashes_names_the_signal_and_then_costs_only_its_figure(start):
    node = start(*(Gpu(util=40) for _ in range(8)), faults={"*PowerUsage": Fault(crash=True)})
    gap = node.gap()
    assert gap.state == "failed"
    assert "SIGSEGV in nvmlDeviceGetPowerUsage" in gap.detail
    for gpu in (reading.gpu for reading in node.until(all_ok, timeout_s=20)):
        assert (gpu.util_pct, gpu.temperature_c, gpu.activity_source, gpu.power_w) == (40, 34, "gpm", None)
        assert "crashed" in gpu.detail

    strike(node, None)
    node.until(lambda readings: readings[0].gpu.power_w == 72)


def test_a_gpu_on_which_every_call_crashes_costs_only_itself(start):
    node = start(Gpu(faults={"*": Fault(crash=True)}), Gpu(util=20))
    crashing, healthy = node.until(lambda readings: states(readings) == ["lost", "ok"])
    assert "crashed" in crashing.gpu.detail
    assert healthy.gpu.util_pct == 20


def test_a_library_that_keeps_crashing_at_its_start_is_tried_ever_less_often(start):
    node = start(faults={"nvmlInit*": Fault(crash=True)})
    began = time.monotonic()
    for _ in range(50):
        assert "SIGSEGV" in node.gap().detail
        time.sleep(0.01)
    assert 2 <= len(node.children()) <= 3 + (time.monotonic() - began)
