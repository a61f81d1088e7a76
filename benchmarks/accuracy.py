"""Phase shares and step times against each job's own timers.

Each job gets 150 idle threads, as a real rank has. Two mltops watch it at once: one with the budget for 100 Hz, and one
with an eighth of the attached budget, which is a rank's share on a full node.
Run: python -m benchmarks.accuracy [--runs N] [--seconds S] [JOB[=PYTHON]]...
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.jobs.timers import true_step_s
from tests.jobs.truth import shares_during
from tests.running import JOBS, MLTOP, Programs, timestamp

# MXNet and Estimator need environments of their own: name them as `mxnet_job=/path/to/python`.
DEFAULT_JOBS = (
    "train",
    "torch_compile_job",
    "lightning_job",
    "huggingface_job",
    "keras_job",
    "tensorflow_eager_job",
    "jax_job",
    "xgboost_job",
)
BUDGETS_PCT = (70, 25 / 8)
IDLE_THREADS = """
import ctypes
libc = ctypes.CDLL(None)
for _ in range(150):
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
"""


class Result(NamedTuple):
    rate_hz: float
    worst_phase_points: float
    margin_points: float
    other_pct: float
    true_step_s: float
    step_error_pct: float  # infinite without an estimate


def compare(snapshot: dict, timers: Path) -> Result:
    profile = snapshot["processes"][0]["profile"]
    true, end = shares_during(timers, snapshot, profile), timestamp(snapshot)
    step_s = true_step_s(timers, end - profile["window_s"], end, profile["step_unit"])
    return Result(
        rate_hz=profile["samples"] / profile["window_s"],
        # Time that the job does not name counts against mltop only through the phases that it is taken from.
        worst_phase_points=max(
            abs(share - true[phase]) for phase, share in profile["phases"].items() if phase != "other"
        ),
        margin_points=profile["margin_pct"],
        other_pct=profile["phases"]["other"],
        true_step_s=step_s,
        step_error_pct=100 * abs(profile["step_s"] / step_s - 1) if profile["step_s"] else math.inf,
    )


def measure(name: str, python: str, runs: int, seconds: float) -> list[list[Result]]:
    """For each budget, a result for each run."""
    with Programs() as programs, tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(IDLE_THREADS)
        timers = Path(folder, "timers")
        job = programs.ready(python, JOBS / f"{name}.py", timers, env={"PYTHONPATH": folder})
        rounds = []
        for _ in range(runs):
            options = ("--json", "--pid", job.pid, "--duration", seconds)
            watchers = [programs.start(MLTOP, *options, "--sample-budget", budget) for budget in BUDGETS_PCT]
            rounds.append([json.loads(watcher.stdout.read()) for watcher in watchers])
        time.sleep(1)  # the job writes its timers at the end of a step
        return [[compare(snapshot, timers) for snapshot in snapshots] for snapshots in zip(*rounds, strict=True)]


def row(name: str, results: list[Result]) -> str:
    median = Result(*map(statistics.median, zip(*results, strict=True)))
    errors = [each.step_error_pct for each in results if math.isfinite(each.step_error_pct)]
    step = f"{statistics.median(errors):.1f}% ({len(errors)} of {len(results)})" if errors else "no estimate"
    return (
        f"| {name} | {median.rate_hz:.0f} Hz | {median.worst_phase_points:.1f} | {median.margin_points:.1f} "
        f"| {median.other_pct:.1f}% | {1000 * median.true_step_s:.0f} ms | {step} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", default=DEFAULT_JOBS)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    print("| Job | Rate | Worst phase, points off | Stated margin | `other` | True step | Step error (runs with one) |")
    print("|---|---|---|---|---|---|---|")
    for job in options.jobs:
        name, _, python = job.partition("=")
        for results in measure(name, python or sys.executable, options.runs, options.seconds):
            print(row(name.removesuffix("_job"), results), flush=True)


if __name__ == "__main__":
    main()
