"""Reads jobs that churn their objects, threads and code, one on each Python, and counts the values that are wrong.

It reads as the reader's process does, but looks at the variables in every round instead of once a second.
Run, with python3.9 to python3.14 on PATH: python -m benchmarks.reader_churn [SECONDS]
"""

import sys
import tempfile
import time
from collections import Counter
from datetime import datetime
from pathlib import Path
from unittest import mock

import psutil

from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.interpreter import watched
from mltop.collectors.interpreter.layout import layouts
from tests.jobs import churning
from tests.running import JOBS, Programs

ROUND_S = 0.02


def tally(process, counts):
    jobs, window = process.take(0)
    for job in jobs:
        counts["values"] += len(job.found.values) + len(job.counts)
        wrong = churning.check_values(None, job.found.values)
        wrong += [name for count in job.counts for name in churning.check_values(count.step, {})]
        counts["wrong values"] += len(wrong)
        if wrong:
            print(wrong, job, file=sys.stderr)
    if window:
        counts.update({"samples": window.samples, "lost": window.errors})
        stacks = (span.stack for thread in window.threads for span in thread.spans)
        counts.update(f"{fault} stacks" for stack in stacks if (fault := churning.check_stack(stack)))


def measure(pythons, seconds, idle_share, round_s=ROUND_S):
    """Return the counts for each Python."""
    with Programs() as programs, tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "churning.toml")).write_text(churning.RULES)
        rules = load_ruleset((path,)).state_rules
        pids = {python: programs.ready(python, JOBS / "churning.py", idle_share).pid for python in pythons}
        processes = {
            python: watched.WatchedProcess((pid, datetime.now()), rules, lambda file: file.startswith(str(JOBS)))
            for python, pid in pids.items()
        }
        counts, end = {python: Counter() for python in pythons}, time.monotonic() + seconds
        with mock.patch.multiple(watched, _LOOK_S=0, _FIRST_LOOK_S=0):
            while time.monotonic() < end:
                for _ in range(25):
                    for process in processes.values():
                        process.visit(True, 0)
                    time.sleep(round_s)
                for python, process in processes.items():
                    tally(process, counts[python])
        for process in processes.values():
            process.close()
    return counts


def main():
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 3600
    counts = measure([f"python{version}" for version in layouts()], seconds, idle_share=0.8)
    columns = "values", "wrong values", "samples", "lost", "wrong stacks", "mixed stacks"
    print(f"| Python | {' | '.join(columns)} |")
    for python, counted in counts.items():
        print(f"| {python} | {' | '.join(f'{counted[column]:,}' for column in columns)} |")
    print(f"The reader held {psutil.Process().memory_info().rss / 2**20:.0f} MiB after {seconds:.0f} s.")


if __name__ == "__main__":
    main()
