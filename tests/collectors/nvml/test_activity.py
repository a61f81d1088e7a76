import math

import pytest

from tests.standin.driver import GIB, MIB, NO_PERMISSION, NOT_SUPPORTED, Gpm, Gpu, Mig, Proc

pytestmark = pytest.mark.slow


def activity(device):
    return (device.sm_active_pct, device.sm_occupancy_pct, device.tensor_active_pct, device.dram_active_pct)


def test_activity_is_unknown_at_first_and_never_lapses_between_quick_reads(start):
    node = start(Gpu(gpm=Gpm(sm=80, occupancy=30, tensor=50, dram=40)))
    assert activity(node.read()[0].gpu) == (None,) * 4
    assert {activity(node.read()[0].gpu) for _ in range(50)} == {(80, 30, 50, 40)}

    node.driver.gpus[0].gpm.sm = 10
    node.driver.save()
    node.until(lambda readings: readings[0].gpu.sm_active_pct == 10)
    assert len(node.driver.calls("nvmlGpmSampleAlloc")) == 2


def test_each_bad_metric_is_unknown_alone(start):
    gpu = start(Gpu(gpm=Gpm(sm=80, occupancy=math.nan, tensor=math.inf, errors={10: NOT_SUPPORTED}))).one_shot()[0].gpu
    assert (activity(gpu), gpu.activity_source) == ((80, None, None, None), "gpm")


def test_missing_activity_says_why_and_names_dcgm_only_where_it_helps(start):
    a100, geforce, denied, vgpu = (
        reading.gpu
        for reading in start(
            Gpu(name="NVIDIA A100-SXM4-80GB", gpm=None),
            Gpu(name="NVIDIA GeForce RTX 4090", gpm=None),
            Gpu(gpm=Gpm(sample_error=NO_PERMISSION)),
            Gpu(gpm=Gpm(sample_error=NOT_SUPPORTED)),
        ).one_shot()
    )
    for gpu in (a100, geforce, denied, vgpu):
        assert (activity(gpu), gpu.activity_source, gpu.detail, gpu.util_pct) == ((None,) * 4, None, None, 0)
    assert "Hopper" in a100.activity_detail and "--dcgm URL" in a100.activity_detail
    assert "Hopper" in geforce.activity_detail and "--dcgm" not in geforce.activity_detail
    assert "permission" in denied.activity_detail
    assert "does not report" in vgpu.activity_detail


def test_without_gpm_symbols_traffic_comes_from_the_older_calls(start):
    card = Gpu(pcie_tx_kb_s=1000, pcie_rx_kb_s=3000, nvlink_tx_kib_s=2**20, nvlink_rx_kib_s=2**21)
    gpu = start(card, without=["nvmlGpm*"]).one_shot(1)[0].gpu
    assert (gpu.pcie_tx_bytes_per_s, gpu.pcie_rx_bytes_per_s) == (1000 * 1024, 3000 * 1024)
    assert (gpu.nvlink_tx_bytes_per_s, gpu.nvlink_rx_bytes_per_s) == pytest.approx((GIB, 2 * GIB), rel=0.1)
    assert "--dcgm URL" in gpu.activity_detail


def test_a_link_counter_that_goes_backwards_gives_no_rate(start):
    node = start(Gpu(gpm=None), Gpu(gpm=None, nvlinks=None))
    node.read()
    node.driver.gpus[0].nvlink_tx_kib = 5
    node.driver.save()
    reset, unlinked = (reading.gpu for reading in node.read())
    assert (reset.nvlink_tx_bytes_per_s, reset.nvlink_rx_bytes_per_s) == (None, 0)
    assert (unlinked.nvlink_tx_bytes_per_s, unlinked.detail) == (None, None)


def divided(**changes):
    name = "NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb"
    shared = {"name": name, "memory_total": 40 * GIB, "gpm": Gpm(sm=70, occupancy=20, tensor=30, dram=10)}
    migs = [
        Mig(2, 0, slot=0, uuid="MIG-a", processes=[Proc(100, memory=2 * GIB)], **shared),
        Mig(2, 1, slot=1, processes=[Proc(101, memory=3 * GIB)], **shared),
        Mig(9, slot=5, uuid="MIG-b", processes=[Proc(102)], gpm=Gpm(sm=5, occupancy=4, tensor=3, dram=2)),
    ]
    return Gpu(migs=migs, util=None, memory_util=None, **changes)


@pytest.mark.parametrize("privileged", [True, False])
@pytest.mark.parametrize("without", [[], ["*RunningProcesses_v?"]], ids=["current", "v1 lists"])
def test_mig_instances_count_once_and_their_utilization_is_unknown(start, privileged, without):
    [reading] = start(divided(mig_privileged=privileged), without=without).one_shot()
    gpu = reading.gpu
    assert (gpu.state, gpu.mig_enabled, gpu.util_pct, gpu.power_w) == ("ok", True, None, 72)
    assert ("MIG" if privileged else "permission") in gpu.detail
    assert [(i.id, i.uuid, i.name, i.memory_used_bytes, i.memory_total_bytes, activity(i)) for i in gpu.instances] == [
        (2, "MIG-a", "3g.40gb", 5 * GIB, 40 * GIB, (70, 20, 30, 10)),
        (9, "MIG-b", "1g.10gb", GIB, 9984 * MIB, (5, 4, 3, 2)),
    ]
    assert [(client.pid, client.instance, client.memory_bytes, client.sm_util_pct) for client in reading.clients] == [
        (100, 2, 2 * GIB, None),
        (101, 2, 3 * GIB, None),
        (102, 9, GIB, None),
    ]


def test_turning_mig_off_is_noticed_and_frees_the_old_samples(start):
    node = start(divided())
    node.one_shot()
    card = node.driver.gpus[0]
    card.migs, card.util, card.gpm = [], 50, Gpm(sm=45)
    node.driver.save()
    gpu = node.until(lambda readings: readings[0].gpu.sm_active_pct == 45)[0].gpu
    assert (gpu.mig_enabled, gpu.instances, gpu.detail) == (False, (), None)
    assert len(node.driver.calls("nvmlGpmSampleFree")) == 4
