"""Each check passes on what a working GPU would give, and fails on what a broken one would. All data is synthetic,
except for the published reports of nvidia-smi."""

import json
from xml.etree import ElementTree

import pytest

from mltop.model.codec import encode
from tests.capture.synthetic import FLASH, TO_DEVICE, SyntheticTrace
from tests.standin import cards
from tests.standin.node import Node
from tools.gpu_kit.cases import capture, cuda_start, driver, figures, findings, nvidia_smi, setup
from tools.gpu_kit.cases.findings import Fault

UNSUPPORTED, NOT_FOUND, DENIED = "error 3: Not Supported", "error 6: Not Found", "error 4: Insufficient Permissions"
PID = 41


def failed(checks):
    checks = list(checks)
    assert checks
    return [each.claim for each in checks if each.state == "failed"]


def sampled(pid, util_pct):
    return {"last_second": [{"pid": pid, "smUtil": util_pct}]}


def counters(counter):
    return {"nvlink_tx_kib": counter, "nvlink_rx_kib": counter}


def busy_samples(answer):
    return driver.check_busy_samples(answer, PID)


@pytest.mark.parametrize(
    ("judge", "answer", "state"),
    [
        (busy_samples, sampled(PID, 98), "passed"),
        (busy_samples, sampled(PID, 0), "failed"),
        (busy_samples, sampled(PID + 1, 98), "failed"),
        (busy_samples, {"last_second": []}, "failed"),
        (busy_samples, {"last_second": NOT_FOUND}, "failed"),
        (driver.check_idle_samples, {"last_second": NOT_FOUND}, "passed"),
        (driver.check_idle_samples, sampled(0, 0), "passed"),
        (driver.check_idle_samples, sampled(PID, 98), "failed"),
        (driver.check_idle_samples, {"error": NOT_FOUND}, "failed"),
        (driver.check_latency, {"compute list": {"median_ms": 2}, "graphics list": UNSUPPORTED}, "passed"),
        (driver.check_latency, {"compute list": {"median_ms": 300}, "graphics list": {"median_ms": 300}}, "failed"),
        (driver.check_latency, {"compute list": DENIED}, "failed"),
        (driver.check_counters, counters({"type": "ullVal"}), "passed"),
        (driver.check_counters, counters({"type": "uiVal"}), "failed"),
        (driver.check_counters, counters(DENIED), "failed"),
        (driver.check_counters, counters(UNSUPPORTED), "skipped"),
        (driver.check_lists, {"v2": [[PID, 8]], "v3": [[PID, 8]]}, "passed"),
        (driver.check_lists, {"v2": [[PID, 8]], "v3": [[PID, 0]]}, "failed"),
        (driver.check_lists, {"v2": DENIED, "v3": DENIED}, "failed"),
        (driver.check_lists, {"v2": [], "v3": []}, "failed"),
        (driver.check_gpm, {"uid": 1000, "by_gap": {"0.11": {"sm_active_pct": 95}}}, "passed"),
        (driver.check_gpm, {"uid": 1000, "by_gap": {"0.11": {"sm_active_pct": "error 4"}}}, "failed"),
        (driver.check_gpm, {"uid": 1000, "by_gap": {"0.11": DENIED}}, "failed"),
        (driver.check_gpm, {"uid": 1000, "by_gap": {"0.11": UNSUPPORTED}}, "skipped"),
        (driver.check_gpm, {"uid": 0, "by_gap": {"0.11": {"sm_active_pct": 95}}}, "skipped"),
    ],
)
def test_the_drivers_answers(judge, answer, state):
    assert judge(answer).state == state


@pytest.mark.parametrize(
    ("processes", "util_pct", "used_mib", "in_use"),
    [([], 0, 4, False), ([], 90, 4, False), ([{}], 0, 4, True), ([], 90, 600, True), (DENIED, 0, 9000, True)],
)
def test_a_gpu_is_in_use_even_where_its_processes_are_hidden(processes, util_pct, used_mib, in_use):
    nvml = {"processes": processes, "utilization": {"gpu": util_pct}, "memory": {"used": used_mib << 20}}
    assert bool(setup.signs_of_use(nvml)) == in_use


@pytest.mark.parametrize(("first_step", "failures"), [(1, 1), (2, 0), (3, 1)])
def test_the_event_thread_must_come_with_the_first_tensor(first_step, failures):
    names = "import torch", "torch.cuda.is_available()", cuda_start.WITH_CONTEXT
    steps = {name: {"threads": ["cuda-EvtHandlr"] * (step >= first_step)} for step, name in enumerate(names)}
    assert len(failed(cuda_start.check_threads(steps))) == failures


def test_a_figure_must_fit_the_load_and_nvml_unless_the_card_lacks_it():
    expected = {"util_pct": (85, 100), "sm_active_pct": (70, 100)}
    gpu = dict.fromkeys(figures.ACTIVITY, 90) | {"util_pct": 99, "activity_source": "gpm", "activity_detail": None}
    assert failed(figures.check_load(gpu, expected)) == []
    assert len(failed(figures.check_load(gpu | {"util_pct": None, "sm_active_pct": 0.9}, expected))) == 2
    without_gpm = gpu | {"sm_active_pct": None, "activity_source": None, "activity_detail": "Too old."}
    assert [each.state for each in figures.check_load(without_gpm, expected)] == ["passed", "skipped"]

    readings = [{"gpm": dict.fromkeys(figures.ACTIVITY, 92)}]
    assert failed(figures.check_activity(gpu, readings)) == []
    assert failed(figures.check_activity(without_gpm, readings)) == ["sm_active_pct agrees with NVML's GPM"]


@pytest.mark.slow
@pytest.mark.parametrize("path", cards.captures(), ids=lambda path: path.stem)
def test_a_real_cards_report_agrees_with_mltop_and_with_no_wrong_figure(tmp_path, path):
    node, report = Node(tmp_path, cards.load(path)), ElementTree.parse(path).getroot()
    (gpu,) = node.snapshot()["gpus"]
    gpu["driver_version"] = report.findtext("driver_version")
    report.find("gpu/uuid").text = gpu["uuid"]  # some are redacted
    checks = list(nvidia_smi.compare(gpu, report))
    assert [each for each in checks if each.state == "failed"] == []

    compared = [each.claim.split()[0] for each in checks if each.state == "passed"]
    assert len(compared) >= 10
    for name in compared:
        for wrong in (None, 2 * gpu[name] + 2**30 if isinstance(gpu[name], int | float) else "other"):
            assert failed(nvidia_smi.compare(gpu | {name: wrong}, report)) == [f"{name} agrees with nvidia-smi"]


def why(*found, profile_state="ok", gpus=({"index": 0},)):
    defaults = {"severity": "warning", "summary": "", "pids": [PID], "site": findings.marked_site("item")}
    process = {"pid": PID, "profile_state": profile_state, "gpus": gpus}
    return {"findings": [defaults | each for each in found], "snapshots": [{"processes": [process]}]}


@pytest.mark.parametrize(
    ("report", "fault", "failures"),
    [
        (why({"kind": "stalled"}), Fault("stalled", "item"), 0),
        (why({"kind": "stalled"}), Fault("stalled", "read"), 1),
        (why({"kind": "stalled", "severity": "info"}), Fault("stalled"), 1),
        (why({"kind": "stalled", "pids": [PID + 1]}), Fault("stalled"), 1),
        (why({"kind": "cpu_starved"}, {"kind": "stalled"}), Fault("stalled"), 1),
        (why(), Fault("stalled"), 1),
        (why({"kind": "idle_allocation", "severity": "info"}), None, 0),
        (why({"kind": "host_bound"}), None, 1),
        (why(profile_state="denied"), None, 1),
        (why(gpus=()), None, 1),
    ],
)
def test_a_fault_must_be_the_first_warning_and_health_must_be_seen(report, fault, failures):
    assert len(failed(findings.judge(report, PID, fault))) == failures


BATCH, WEIGHT, HEADS = (8192, 4096), (4096, 4096), (2, 8, 1024, 64)
CAPTURED_JOB = {"product_s": 1e-3, "product_flops": 2 * 8192 * 4096**2, "attention_flops": 2**32, "sleep_s": 0.02}


def captured(kind):
    """What mltop makes of a synthetic trace of jobs/captured.py, with products of 1 ms."""
    trace, period = SyntheticTrace(1_000_000), 25_000 if kind == "eager" else 21_000
    eager = [
        ("aten::copy_", (), TO_DEVICE, 2500),
        ("aten::mm", (BATCH, WEIGHT), "gemm", 1000),
        ("aten::mm", (BATCH[::-1], BATCH), "gemm", 1000),
        ("aten::_scaled_dot_product_flash_attention", (HEADS,) * 3, FLASH, 100),
    ]
    for at in range(0, 1_000_000 - period + 1, period):
        if kind == "graph":
            trace.kernel("gemm", at + 20, 1000, trace.launch(None, at, name="cudaGraphLaunch"))
        for name, inputs, kernel, length in eager if kind == "eager" else ():
            trace.kernel(kernel, at + 20, length, trace.launch(trace.op(name, at, 10, *inputs, dtype="c10::Half"), at))
            at += length
    return json.loads(encode(trace.summary()))


@pytest.mark.parametrize(
    ("kind", "wrong_fact"),
    [("graph", "product_s"), *(("eager", name) for name in CAPTURED_JOB)],
)
def test_a_capture_must_match_what_the_job_knows_of_its_work(kind, wrong_fact):
    judge, process = capture.check_graph if kind == "graph" else capture.check_eager, captured(kind)
    assert failed(judge(process, CAPTURED_JOB)) == []
    assert failed(judge(process, CAPTURED_JOB | {wrong_fact: 3 * CAPTURED_JOB[wrong_fact]}))
    assert failed(judge(process | {"kernels": [], "ops": []}, CAPTURED_JOB))
