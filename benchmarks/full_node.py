"""The overview of a full node: eight PyTorch ranks of 150 threads, sampled with 5% of one core.

Shares are compared with the ranks' own timers, over a run of 30 s. The GPUs are a stand-in.
Run on a quiet machine: python -m benchmarks.full_node
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.jobs.timers import true_shares
from tests.running import JOBS, MLTOP, Programs, timestamp
from tests.standin.driver import Driver, Gpu, Proc

RANKS, THREADS, SETTLE_S, SECONDS = 8, 150, 5, 30


def samplers_cpu_s(mltop):
    """Return the CPU time of the py-spy runs that have ended, and of the reader."""
    process = psutil.Process(mltop.pid)
    readers = [child for child in process.children() if "mltop.collectors.interpreter.child" in child.cmdline()]
    return sum(process.cpu_times()[2:4]) + sum(sum(reader.cpu_times()[:2]) for reader in readers)


def main():
    with Programs() as programs, tempfile.TemporaryDirectory() as folder:
        timers = [Path(folder, f"{rank}.jsonl") for rank in range(RANKS)]
        pids = [programs.ready(sys.executable, JOBS / "threaded_rank.py", path, THREADS).pid for path in timers]
        driver = Driver(Path(folder), gpus=[Gpu(processes=[Proc(pid)]) for pid in pids])
        gpus = ",".join(map(str, range(RANKS)))
        mltop = programs.start(MLTOP, "--json", "--duration", SECONDS, "--gpu", gpus, env=driver.env)
        time.sleep(SETTLE_S)
        before_s, first_s = samplers_cpu_s(mltop), time.monotonic()
        time.sleep(SECONDS - SETTLE_S - 1)
        cpu_pct = 100 * (samplers_cpu_s(mltop) - before_s) / (time.monotonic() - first_s)
        snapshot = json.loads(mltop.stdout.readline())
        rates, errors, samplers = [], [], set()
        for process in snapshot["processes"]:
            profile = process["profile"]
            end = timestamp(snapshot) - profile["age_s"]
            truth = true_shares(timers[pids.index(process["pid"])], end - profile["window_s"], end)
            rates.append(profile["samples"] / profile["window_s"])
            errors.append(max(abs(pct - truth[phase]) for phase, pct in profile["phases"].items()))
            samplers.add(profile["sampler"])
    print(
        f"Sampler: {', '.join(samplers)}. CPU after the first {SETTLE_S} s: {cpu_pct:.1f}% ({before_s:.2f} s in those)."
    )
    print(f"Rate: {min(rates):.0f} to {max(rates):.0f} Hz, over {profile['window_s']:.0f} s.")
    print(f"Largest error of a rank's phases: median {statistics.median(errors):.1f}, worst {max(errors):.1f} points.")


if __name__ == "__main__":
    main()
