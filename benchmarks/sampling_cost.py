"""What sampling costs: the samplers' CPU against their budget, and the time to the first breakdown.

The targets are idle Python processes with as many threads as real ranks have. The GPUs are the tests' stand-in.
Run on a quiet machine: python -m benchmarks.sampling_cost
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.running import MLTOP, Programs
from tests.standin.driver import Driver, Gpu, Proc

SECONDS = 30
# Threads without Python frames, like NCCL's, the autograd engine's and OpenMP's.
TARGET = """
import ctypes, sys
libc = ctypes.CDLL(None)
for _ in range(int(sys.argv[1]) - 1):
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
print(flush=True)
input()
"""


def measure(ranks: int, threads: int, *, attached: bool) -> str:
    with Programs() as programs, tempfile.TemporaryDirectory() as folder:
        pids = [programs.ready(sys.executable, "-c", TARGET, threads).pid for _ in range(ranks)]
        driver = Driver(Path(folder), gpus=[Gpu(processes=[Proc(pid) for pid in pids])])
        chosen = ["--pid", ",".join(map(str, pids))] if attached else ["--gpu", "0"]
        started = time.monotonic()
        mltop = programs.start(MLTOP, "--json", "--watch", "--interval", 0.25, *chosen, env=driver.env)
        first_s = None
        while time.monotonic() - started < SECONDS:
            profiles = [each["profile"] for each in json.loads(mltop.stdout.readline())["processes"]]
            if first_s is None and all(profiles):
                first_s = time.monotonic() - started
        times = psutil.Process(mltop.pid).cpu_times()
        samplers_pct = 100 * (times.children_user + times.children_system) / SECONDS
        rate_hz = sum(each["samples"] / each["window_s"] for each in profiles) / ranks
    mode, budget = ("attached", 25) if attached else ("overview", 5)
    return f"| {ranks} × {threads} | {mode} | {budget}% | {samplers_pct:.1f}% | {rate_hz:.0f} Hz | {first_s:.1f} s |"


def main() -> None:
    print("| Processes × threads | Mode | Budget | Samplers' CPU | Rate each | All have a breakdown after |")
    print("|---|---|---|---|---|---|")
    for ranks, threads in ((1, 4), (8, 150)):
        for attached in (False, True):
            print(measure(ranks, threads, attached=attached), flush=True)


if __name__ == "__main__":
    main()
