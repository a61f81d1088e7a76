"""What NVML's documentation leaves open. Each check prints the answer, and asserts only what mltop relies on."""

import time

import psutil

from tests import needs
from tests.running import until


def test_the_calls_of_one_read_fit_into_a_tick_under_load(rig):
    rig.start("matmul")
    answer = rig.probe("latency")
    rig.report("Latency under load", answer)
    assert sum(each["median_ms"] for each in answer.values() if isinstance(each, dict)) < 400


def test_gpm_serves_a_plain_user_beside_another_monitor(rig, programs):
    rig.start("matmul")
    alone = rig.probe("gpm", rig.plain_uid)
    watcher = rig.watcher(programs, "--gpu", rig.uuid)
    before = until(watcher, lambda each: each["gpus"] and each["gpus"][0]["state"] == "ok")["gpus"][0]
    beside = rig.probe("gpm", rig.plain_uid)
    dcgm = any(each.info["name"] in ("nv-hostengine", "dcgm-exporter") for each in psutil.process_iter(["name"]))
    rig.report("GPM", {"alone": alone, "beside mltop": beside, "DCGM is visibly running": dcgm})
    if before["activity_source"] == "gpm":
        assert beside["SM % by gap in s"]["0.25"] > 50
        assert beside["SM % by gap in s"]["0.11"] > 50


def test_a_job_inside_a_pid_namespace_is_listed_under_some_pid(rig):
    needs.namespaces()
    outside = rig.start("spin")
    prefix = "unshare", "--pid", "--kill-child", "--mount-proc"
    answer = rig.probe("namespace", rig.settle_s, *rig.job_command, "spin", prefix=prefix)
    rig.report("PIDs as seen from a namespace", answer | {"job outside": outside.pid})
    assert set(answer["listed"]) & {answer["job inside"], outside.pid}


def test_a_busy_job_has_samples_and_an_idle_gpu_answers_the_sizing_call(rig):
    job = rig.start("matmul")
    busy = rig.probe("repeats")
    job.kill()
    time.sleep(rig.settle_s)
    idle = rig.probe("repeats")
    rig.report("Utilization samples", {"busy": busy, "idle": idle})
    assert isinstance(busy["samples by PID in 10 s"], dict)
    assert idle["sizing call"]["code"] in (0, 6, 7)


def test_the_nvlink_counters_are_64_bits_wide_where_they_exist(rig):
    rig.start("matmul")
    answer = rig.probe("fields")
    rig.report("PCIe and NVLink fields", answer)
    assert all(
        answer[field]["type"] in ("ulVal", "ullVal") for field in ("138", "139") if isinstance(answer[field], dict)
    )


def test_both_versions_of_the_process_list_agree(rig):
    rig.start("spin")
    answer = rig.probe("lists")
    rig.report("Process lists", answer)
    assert answer["v2"] and answer["v2"] == answer["v3"]
