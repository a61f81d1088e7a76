"""mltop beside a CUDA job, on a whole GPU that nothing else uses."""

import pytest

from tests.running import process

FIGURES = ("util_pct", "sm_active_pct", "sm_occupancy_pct", "tensor_active_pct", "dram_active_pct", "power_w")


def measure(rig, kind):
    job = rig.start(kind)
    snapshot = rig.snapshot("--gpu", rig.uuid, "--duration", rig.window_s)
    (gpu,) = snapshot["gpus"]
    rig.report(kind, {name: gpu[name] for name in FIGURES})
    assert gpu["state"] == "ok"
    return gpu, process(snapshot, job.pid)


def test_a_matmul_job_is_listed_with_its_memory_and_keeps_the_chip_busy(rig):
    gpu, job = measure(rig, "matmul")
    assert gpu["util_pct"] > 80
    assert job, f"the driver lists it under another PID: {gpu['unresolved_pids']}"
    (use,) = job["gpus"]
    assert 2**27 <= use["memory_bytes"] <= gpu["memory_used_bytes"]
    assert use["sm_util_pct"] > 50
    if gpu["activity_source"]:
        assert gpu["sm_active_pct"] > 50 and gpu["tensor_active_pct"] > 20
    else:
        assert gpu["activity_detail"]


def test_one_spinning_thread_reads_as_full_utilization_of_an_idle_chip(rig):
    gpu, _ = measure(rig, "spin")
    assert gpu["util_pct"] > 80
    if not gpu["activity_source"]:
        pytest.skip(gpu["activity_detail"])
    assert gpu["sm_active_pct"] < 10 and gpu["tensor_active_pct"] < 1


def test_under_a_steady_load_the_figures_agree_with_nvidia_smi(rig):
    rig.start("spin")
    compared = rig.json("doctor")["cross_check"]
    rig.report("Against nvidia-smi", compared)
    assert {each["state"] for each in compared} == {"ok"}
