"""mltop's GPU figures under a known load: against what that load must show, against nvidia-smi, and against NVML."""

import statistics
from collections.abc import Iterator, Mapping
from xml.etree import ElementTree

from tools.gpu_kit.cases import nvidia_smi
from tools.gpu_kit.results import Check, check, check_range, skip
from tools.gpu_kit.stage import Job, Json, Stage, find_gpu, find_process, gpu_use, read_lines

Ranges = Mapping[str, tuple[float, float]]

ACTIVITY = ("sm_active_pct", "sm_occupancy_pct", "tensor_active_pct", "dram_active_pct")
# A process holds this much at most beyond PyTorch's allocator: its context, and the code of its kernels.
CONTEXT_BYTES = 1.5 * 2**30
_WINDOW_S = 3
_ACTIVITY_POINTS = 5


def run(stage: Stage, load: str, expected: Ranges) -> Iterator[Check]:
    """`load` is a kind of jobs/load.py, and `expected` has the least and the most for fields of the GPU."""
    (job,) = stage.start(f"load.py {load}")
    # For a reader of the archive. Its table has no fixed form, so NVML's own GPM readings are compared instead.
    stage.start_nvidia_smi("nvidia-smi-dmon.txt", "dmon", "--count", "3", "--gpm-metrics", "2,3,5,10")
    # Without --pid, so that mltop has to find the job. That lists other people's processes, so it is not kept whole.
    snapshot = stage.mltop("--no-stacks", "--duration", _WINDOW_S, keep=None)
    reporter = stage.start_nvidia_smi("nvidia-smi-compared.xml", "-q", "-x")
    gpu = find_gpu(snapshot, stage.gpu.uuid)
    stage.save("figures.json", {"gpu": gpu, "process": find_process(snapshot, job.pid), "job": job.facts})

    yield from check_load(gpu, expected)
    yield check_process_memory(snapshot, job)
    if "util_pct" in expected:
        share_pct = gpu_use(snapshot, job.pid).get("sm_util_pct")
        yield check_range("The job's own utilization fits the load", share_pct, *expected["util_pct"])
    if rate := job.facts["upload_bytes_per_s"]:
        claim = "pcie_rx_bytes_per_s is what the job sends, with the packets' headers"
        if stage.gpu.simulated:
            yield skip(claim, "the stand-in counts no PCIe traffic")
        else:
            yield check_range(claim, gpu["pcie_rx_bytes_per_s"], 0.8 * rate, 1.4 * rate)
    yield from check_activity(gpu, read_lines(stage.folder / "nvml.jsonl"))
    if reporter is None:
        yield check("nvidia-smi can be compared", False, "it is not on PATH")
    elif status := reporter.wait():
        yield check("nvidia-smi can be compared", False, f"it ended with status {status}")
    else:
        yield from nvidia_smi.compare(gpu, ElementTree.parse(stage.folder / "nvidia-smi-compared.xml").getroot())


def check_load(gpu: Json, expected: Ranges) -> Iterator[Check]:
    for name, (low, high) in expected.items():
        if name in ACTIVITY and not gpu["activity_source"]:
            yield skip(f"{name} fits the load", gpu["activity_detail"])
        else:
            yield check_range(f"{name} fits the load", gpu[name], low, high)


def check_process_memory(snapshot: Json, job: Job) -> Check:
    reserved, held = job.facts["reserved_bytes"], gpu_use(snapshot, job.pid).get("memory_bytes")
    return check_range(f"PID {job.pid} holds what PyTorch reserved", held, reserved, reserved + CONTEXT_BYTES)


def check_activity(gpu: Json, readings: list[Json]) -> Iterator[Check]:
    """Compare mltop's activity figures with the mean of the last raw GPM readings, where NVML gives any."""
    metrics = [each["gpm"] for each in readings[-10:] if isinstance(each.get("gpm"), dict)]
    for name in ACTIVITY:
        claim = f"{name} agrees with NVML's GPM"
        if values := [each[name] for each in metrics if not isinstance(each[name], str)]:
            mean = statistics.mean(values)
            yield check_range(claim, gpu[name], mean - _ACTIVITY_POINTS, mean + _ACTIVITY_POINTS)
        else:
            yield skip(claim, "NVML gives none")
