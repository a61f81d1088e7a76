"""The step, total and step time that mltop gives after 5 s, against the job's own timer.

A plain loop runs on the CPU, and on a simulated GPU, where it waits for the device for nearly all of a step. Then a
job in each framework runs on the CPU.
Run: python -m benchmarks.steps [--runs N] [JOB]...
"""

import argparse
import bisect
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.step_job import TOTAL_STEPS
from tests.running import Programs, process, snapshot, timestamp
from tests.standin.cuda import SimulatedNode

JOB = Path(__file__).with_name("step_job.py")
FRAMEWORK_JOB = JOB.with_name("step_frameworks.py")
FRAMEWORKS = ("transformers", "lightning", "keras", "accelerate", "xgboost")
STEPS_S = (0.003, 0.1, 1)  # that it sleeps or waits for the GPU, besides its own work
WATCH_S = 5
_READ_LAG_S = 0.3  # the counter's last read is a little older than the snapshot
_MATMULS_PER_STEP = 2


class Result(NamedTuple):
    true_s: float
    sync_pct: float
    error_pct: float  # infinite without a step time from the counter
    right: bool  # the step is one that the job had reached just then, and the total is the job's


def watch(pid: int, log: Path, env: dict[str, str] | None) -> Result:
    found = snapshot("--pid", pid, "--duration", WATCH_S, env=env)
    end, ends = timestamp(found), [float(line) for line in log.read_text().split("\n")[:-1]]
    profile, progress = process(found, pid)["profile"], process(found, pid)["progress"] or {}
    watched = [each for each in ends if end - WATCH_S <= each <= end]
    true_s = (watched[-1] - watched[0]) / (len(watched) - 1)
    possible = range(bisect.bisect(ends, end - _READ_LAG_S), bisect.bisect(ends, end + _READ_LAG_S) + 1)
    return Result(
        true_s=true_s,
        sync_pct=profile["phases"]["sync"],
        error_pct=100 * abs(profile["step_s"] / true_s - 1) if profile["step_source"] == "counter" else math.inf,
        right=progress.get("step") in possible and progress["total_steps"] == TOTAL_STEPS,
    )


def measure(name: str, set_step: Callable[[float], object], watch_once: Callable[[], Result], runs: int) -> None:
    for step_s in STEPS_S:
        set_step(step_s)
        time.sleep(0.2)
        results = [watch_once() for _ in range(runs)]
        true_s, sync_pct, error_pct, _ = map(statistics.median, zip(*results, strict=True))
        worst_pct, right = max(each.error_pct for each in results), sum(each.right for each in results)
        figures = f"{sync_pct:.0f}% | {error_pct:.2f}% | {worst_pct:.2f}% | {right} of {runs}"
        print(f"| {name} | {1000 * true_s:.1f} ms | {figures} |", flush=True)


def on_cpu(programs: Programs, log: Path, runs: int, name: str) -> None:
    job = programs.ready(sys.executable, JOB if name == "cpu" else FRAMEWORK_JOB, log, name, bufsize=0)
    measure(name, lambda step_s: job.stdin.write(b"%f\n" % step_s), lambda: watch(job.pid, log, None), runs)


def on_cuda(programs: Programs, log: Path, runs: int, name: str) -> None:
    with SimulatedNode(log.parent) as node:
        (pid,) = node.start(programs, JOB, log, name)

        def set_step(step_s: float) -> None:
            node.set_times(0, matmul=step_s / _MATMULS_PER_STEP)

        measure(name, set_step, lambda: watch(pid, log, node.env), runs)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", default=("cpu", "cuda", *FRAMEWORKS))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print("| Job | True step | In `sync` | Median error | Worst | Step and total right |\n|---|---|---|---|---|---|")
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder, Programs() as programs:
            (on_cuda if name == "cuda" else on_cpu)(programs, Path(folder, "steps"), options.runs, name)


if __name__ == "__main__":
    main()
