"""Phase shares against each job's own timers.

Each job gets 150 idle threads, as a real rank has. Two mltops watch it at once: one with the budget for 100 Hz, and one
with an eighth of the attached budget, which is a rank's share on a full node.
Run: python -m benchmarks.accuracy [--runs N] [--seconds S] [JOB[=PYTHON]]...
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.jobs.truth import shares_during
from tests.running import JOBS, MLTOP, Programs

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


def compare(snapshot: dict, timers: Path) -> Result:
    profile = snapshot["processes"][0]["profile"]
    true = shares_during(timers, snapshot, profile)
    return Result(
        rate_hz=profile["samples"] / profile["window_s"],
        # Time that the job does not name counts against mltop only through the phases that it is taken from.
        worst_phase_points=max(
            abs(share - true[phase]) for phase, share in profile["phases"].items() if phase != "other"
        ),
        margin_points=profile["margin_pct"],
        other_pct=profile["phases"]["other"],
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
    return (
        f"| {name} | {median.rate_hz:.0f} Hz | {median.worst_phase_points:.1f} | {median.margin_points:.1f} "
        f"| {median.other_pct:.1f}% |"
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", default=DEFAULT_JOBS)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    print("| Job | Rate | Worst phase, points off | Stated margin | `other` |")
    print("|---|---|---|---|---|")
    for job in options.jobs:
        name, _, python = job.partition("=")
        for results in measure(name, python or sys.executable, options.runs, options.seconds):
            print(row(name.removesuffix("_job"), results), flush=True)


if __name__ == "__main__":
    main()
