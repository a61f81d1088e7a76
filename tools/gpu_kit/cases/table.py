"""Every case, in the order in which they run. The last ones are lost first when time runs out."""

from functools import partial

from tools.gpu_kit.cases import capture, collectives, cuda_start, driver, figures, findings, out_of_memory
from tools.gpu_kit.cases.findings import Fault
from tools.gpu_kit.runner import Case

FULL, NONE = (85, 100), (0, 2)
TINY_MODEL = "--width 64 --layers 32 --batch 8"
DEEP_MODEL = "--width 2048 --layers 32 --batch 8192"
SMALL_MODEL = "--layers 1"  # it compiles quickly


def load(kind: str, about: str, **expected: tuple[float, float]) -> Case:
    """A case of jobs/load.py, with the least and the most that mltop may show for each figure."""
    return Case(f"load-{kind}", about, partial(figures.run, load=kind, expected=expected), limit_s=45)


def training(name: str, about: str, options: str, fault: Fault | None = None) -> Case:
    """A case of jobs/train.py, with the finding that it must draw, if any."""
    return Case(name, about, partial(findings.run, options=options, fault=fault), fills_memory="--hold" in options)


def shared(name: str, about: str, options: str, fault: Fault | None = None) -> Case:
    return Case(name, about, partial(findings.run_shared, options=options, fault=fault))


HANG = Fault("stalled", "item")

# fmt: off
CASES = [
    Case("cuda-start", "Threads, devices and maps as CUDA starts", cuda_start.run, limit_s=45),
    load("matmul", "Figures under large matrix products",
         util_pct=FULL, sm_active_pct=(70, 100), tensor_active_pct=(40, 100)),
    load("spin", "Figures while one thread spins",
         util_pct=FULL, sm_active_pct=(0, 10), tensor_active_pct=NONE, dram_active_pct=NONE, memory_util_pct=NONE),
    training("hang", "A kernel spins, and the host waits for it", "--wait spin", HANG),
    training("hang-twin", "The host waits as long for real work", "--wait work"),
    training("input", "Two workers read too slowly", "--workers 2 --read-steps 8", Fault("input_bound", "read")),
    training("input-twin", "The host reads while the GPU is still busy", "--read-steps 0.5 --read-loss never"),
    training("host-bound", "A model of tiny kernels", f"{TINY_MODEL} --read-loss never", Fault("host_bound")),
    training("host-bound-twin", "As many kernels, but large ones", f"{DEEP_MODEL} --read-loss never"),
    training("sync", "An .item() for each sample", "--read-loss each", Fault("host_bound", "each")),
    training("sync-twin", "One .item() in each step", "--read-loss mean"),
    training("nccl-hang", "DDP with one rank, behind a kernel that spins", "--nccl --wait spin", HANG),
    training("nccl-twin", "DDP with one rank", "--nccl"),
    Case("collectives", "NCCL's flight recorder, read from outside", collectives.run, limit_s=45),
    Case("capture-eager", "`mltop run` and `capture` of known ops", partial(capture.run, kind="eager")),
    Case("out-of-memory", "A leak fills the GPU", out_of_memory.run, fills_memory=True),
    training("out-of-memory-twin", "It holds 90% of the memory, and no more", "--hold 0.9"),
    training("recompiling", "torch.compile with a new shape in each step",
             f"{SMALL_MODEL} --compile --ragged", Fault("recompiling", "forward")),
    training("recompiling-twin", "torch.compile with one shape", "--compile"),
    shared("shared-hang", "One of two processes on the GPU hangs", "--wait spin", HANG._replace(alarm=False)),
    shared("shared-twin", "Two processes work on the GPU", ""),
    Case("driver", "NVML's latency, GPM, counters, lists and samples", driver.run, limit_s=45),
    load("memory", "Figures while memory is the limit",
         util_pct=FULL, memory_util_pct=(70, 100), dram_active_pct=(50, 100), tensor_active_pct=NONE),
    load("upload", "Figures while the host copies to the GPU", sm_active_pct=NONE),
    load("half", "Figures under products for half of the time", util_pct=(35, 65), sm_active_pct=(30, 65)),
    Case("capture-graph", "`mltop run` and `capture` of a CUDA graph", partial(capture.run, kind="graph")),
    Case("pid-namespace", "A job and mltop inside a PID namespace", driver.run_in_namespace, limit_s=45),
]
# fmt: on
