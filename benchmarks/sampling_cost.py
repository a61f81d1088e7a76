"""What sampling costs: the samplers' CPU against their budget, and the time to the first breakdown.

The targets are Python processes with as many threads as real ranks have. The first one trains, or maps and unmaps
memory without a pause, which is what a reader of its memory holds up. The others idle. The GPUs are a stand-in.
Run on a quiet machine: python -m benchmarks.sampling_cost
"""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.full_node import samplers_cpu_s
from tests.running import MLTOP, Programs
from tests.standin.driver import Driver, Gpu, Proc

SECONDS = 30
# Threads without Python frames, like NCCL's, the autograd engine's and OpenMP's.
TARGET = """
import ctypes, mmap, sys
libc = ctypes.CDLL(None)
for _ in range(int(sys.argv[1]) - 1):
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
if sys.argv[2] == "trains":
    import torch
    torch.set_num_threads(1)
    model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
    optimizer = torch.optim.AdamW(model.parameters())
print(flush=True)
while sys.argv[2] == "trains":
    optimizer.zero_grad()
    model(torch.randn(8, 64, 256)).square().mean().backward()
    optimizer.step()
while sys.argv[2] == "maps":
    with mmap.mmap(-1, 2**16, mmap.MAP_PRIVATE) as memory:
        memory[0] = 1
input()
"""


def unready_s(pid: int) -> float:
    """Grows while its main thread neither runs nor waits for a core."""
    running_ns, waiting_ns, _ = map(int, Path(f"/proc/{pid}/schedstat").read_text().split())
    return time.monotonic() - (running_ns + waiting_ns) / 1e9


def measure(ranks: int, threads: int, work: str, *, attached: bool) -> str:
    with Programs() as programs, tempfile.TemporaryDirectory() as folder:
        works = [work] + ["idles"] * (ranks - 1)
        pids = [programs.ready(sys.executable, "-c", TARGET, threads, each).pid for each in works]
        driver = Driver(Path(folder), gpus=[Gpu(processes=[Proc(pid) for pid in pids])])
        chosen = ["--pid", ",".join(map(str, pids))] if attached else ["--gpu", "0"]
        before_s = unready_s(pids[0])
        time.sleep(SECONDS / 2)
        alone_pct = 100 * (unready_s(pids[0]) - before_s) / (SECONDS / 2)
        started, before_s = time.monotonic(), unready_s(pids[0])
        mltop = programs.start(MLTOP, "--json", "--watch", "--interval", 0.25, *chosen, env=driver.env)
        first_s = None
        while time.monotonic() - started < SECONDS:
            profiles = [each["profile"] for each in json.loads(mltop.stdout.readline())["processes"]]
            if first_s is None and all(profiles):
                first_s = time.monotonic() - started
        held_pct = 100 * (unready_s(pids[0]) - before_s) / SECONDS
        samplers_pct = 100 * samplers_cpu_s(mltop) / SECONDS
        rate_hz = sum(each["samples"] / each["window_s"] for each in profiles) / ranks
    mode, budget = ("attached", 25) if attached else ("overview", 5)
    return (
        f"| {ranks} × {threads} | {work} | {mode} | {budget}% | {samplers_pct:.1f}% | {rate_hz:.0f} Hz "
        f"| {first_s:.1f} s | {held_pct:.2f}% ({alone_pct:.2f}%) |"
    )


def main() -> None:
    print("| Processes × threads | One | Mode | Budget | Samplers' CPU | Rate each | First breakdown | Held up |")
    print("|---|---|---|---|---|---|---|---|")
    for work, (ranks, threads) in itertools.product(("trains", "maps"), ((1, 4), (8, 150))):
        for attached in (False, True):
            print(measure(ranks, threads, work, attached=attached), flush=True)


if __name__ == "__main__":
    main()
