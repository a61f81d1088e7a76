"""What NVML's documentation leaves open. The archive keeps each answer, and the checks cover what mltop relies on."""

import shutil
import subprocess
import time
from collections.abc import Iterator

import psutil

from tools.gpu_kit.results import Check, check, check_range, skip
from tools.gpu_kit.stage import SETTLE_S, Json, Stage, find_gpu, gpu_use

_TICK_WAITS_MS = 400
_NOT_SUPPORTED, _NOT_FOUND, _NO_FUNCTION = "error 3:", "error 6:", "error 13:"
_UNSHARE = ("unshare", "--pid", "--kill-child", "--mount-proc")


def run(stage: Stage) -> Iterator[Check]:
    (job,) = stage.start("load.py matmul")

    def ask(question: str) -> Json:
        return stage.probe(question, keep=f"{question}.json")

    yield check_latency(ask("latency"))
    yield check_gpm(ask("gpm"))
    yield check_counters(ask("counters"))
    yield check_lists(ask("lists"))
    yield check_busy_samples(ask("samples"), job.pid)
    job.process.kill()
    job.process.wait()
    time.sleep(2 * SETTLE_S)
    yield check_idle_samples(stage.probe("samples", keep="samples-idle.json"))


def run_in_namespace(stage: Stage) -> Iterator[Check]:
    """A job and mltop in a PID namespace of their own, as in a container. The job is its first process."""
    claim = "Inside, mltop credits the job with its memory, or calls that memory unattributed"
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        yield skip(claim, "it needs unshare and nsenter")
        return
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        yield skip(claim, "it needs the right to create a PID namespace")
        return
    job = stage.launch("load.py matmul", prefix=_UNSHARE).wait_until_ready()
    (outside,) = psutil.Process(job.pid).children()
    stage.record(outside.pid)
    enter = "nsenter", "--target", outside.pid, "--pid", "--mount"
    stage.save("pids.json", {"inside": job.facts["pid"], "outside": outside.pid})
    stage.probe("identity", keep="nvml-inside.json", prefix=enter)
    snapshot = stage.mltop("--no-stacks", "--duration", 1, keep="snapshot-inside.json", prefix=enter)
    credited = gpu_use(snapshot, job.facts["pid"]).get("memory_bytes")
    unattributed = find_gpu(snapshot, stage.gpu.uuid)["memory_unattributed_bytes"]
    shown = max(credited or 0, unattributed or 0)
    yield check(claim, shown >= job.facts["reserved_bytes"], f"{credited} bytes credited, {unattributed} unattributed")


def check_latency(answer: Json) -> Check:
    claim = "Under load, the slower calls of a read fit into a tick, in ms"
    if not isinstance(answer.get("compute list"), dict):
        return check(claim, False, answer)
    return check_range(
        claim, sum(each["median_ms"] for each in answer.values() if isinstance(each, dict)), 0, _TICK_WAITS_MS
    )


def check_gpm(answer: Json) -> Check:
    claim = "GPM serves a plain user beside mltop, with samples 0.11 s apart"
    metrics = answer.get("by_gap", {}).get("0.11", answer.get("error"))
    if not isinstance(metrics, dict):
        return (
            skip(claim, metrics) if metrics.startswith((_NOT_SUPPORTED, _NO_FUNCTION)) else check(claim, False, metrics)
        )
    if answer["uid"] == 0:
        return skip(claim, "there is no user but root to try")
    return check_range(claim, metrics["sm_active_pct"], 50, 100)


def check_counters(answer: Json) -> Check:
    claim = "NVLink's counters have 64 bits"
    counters = [answer.get(name, answer.get("error")) for name in ("nvlink_tx_kib", "nvlink_rx_kib")]
    if all(str(each).startswith(_NOT_SUPPORTED) for each in counters):
        return skip(claim, "this GPU has no NVLink")
    return check(
        claim, all(isinstance(each, dict) and each["type"] in ("ulVal", "ullVal") for each in counters), counters
    )


def check_lists(answer: Json) -> Check:
    listed = answer.get("v2")
    agree = isinstance(listed, list) and len(listed) > 0 and listed == answer["v3"]
    return check("Both versions of the process list show the job alike", agree, answer)


def check_busy_samples(answer: Json, pid: int) -> Check:
    samples = answer.get("last_second", answer.get("error"))
    own = [each["smUtil"] for each in samples if each["pid"] == pid] if isinstance(samples, list) else []
    claim = "A busy job has a utilization sample from the last second, under its PID"
    return check_range(claim, max(own), 50, 100) if own else check(claim, False, samples)


def check_idle_samples(answer: Json) -> Check:
    samples = answer.get("last_second", f"no answer: {answer}")
    if isinstance(samples, list):
        quiet = not any(each["pid"] and each["smUtil"] for each in samples)
    else:
        quiet = samples.startswith((_NOT_FOUND, "error 0:"))  # pynvml raises the second for an empty buffer
    return check("An idle GPU has no utilization sample from the last second", quiet, samples)
