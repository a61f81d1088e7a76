"""A job's own account of its time, as ground truth. Standard library only."""

import contextlib
import json
import time
from collections import Counter


class Timers:
    """Writes a line for each step, and says on stdout when the job has warmed up."""

    def __init__(self, path, warm_up_steps=3):
        self._file = open(path, "w")  # noqa: SIM115
        self._spans = []
        self._steps_to_go = warm_up_steps

    @contextlib.contextmanager
    def __call__(self, phase):
        start = time.time()
        yield
        self._spans.append((phase, start, time.time()))

    def end_step(self):
        print(json.dumps(self._spans), file=self._file, flush=True)
        self._spans = []
        self._steps_to_go -= 1
        if self._steps_to_go == 0:
            print("ready", flush=True)


def read_steps(path):
    with open(path) as file:
        return [json.loads(line) for line in file if line.endswith("\n")]


def true_shares(path, start, end):
    """Percent of the wall time from `start` to `end`, by phase."""
    shares = Counter()
    for step in read_steps(path):
        for phase, began, ended in step:
            shares[phase] += 100 * max(min(ended, end) - max(began, start), 0) / (end - start)
    return shares
