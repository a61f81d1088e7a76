"""Runs each program in a file of loop styles, and waits for a line wherever it would compute, load or evaluate.

This file plays the framework. It counts the passes and updates itself, and prints the counts at each wait.
"""

import contextlib
import json
import sys
import types

counts = {}


def wait(place):
    print(json.dumps({"place": place, **counts}), flush=True)
    sys.stdin.readline()


class Tensor:
    def __init__(self, value):
        self.value = value

    def backward(self):
        counts["backward"] += 1

    def item(self):
        return self.value


class Optimizer:
    def step(self):
        counts["optimizer"] += 1

    def zero_grad(self):
        pass


def model(*_):
    wait("work")
    counts["passes"] += 1
    return Tensor(counts["passes"] / 8)


def stream(length=10**6):
    """A generator whose position does not show."""
    while length := length - 1:
        wait("data")
        yield 0, 0
    yield 0, 0


def run(name, source):
    counts.update(optimizer=0, passes=0, backward=0)
    given = {
        "model": model,
        "optimizer": Optimizer(),
        "scheduler": types.SimpleNamespace(step=lambda: None),
        "score": lambda *_: wait("evaluation") or Tensor(99.0),
        "idle": lambda *_: wait("idle"),
        "stream": stream,
        "loader": [(0, 0)] * 3,
        "val_loader": [(0, 0)] * 2,
        "args": types.SimpleNamespace(epochs=3, max_steps=5, accumulation=2, no_limit=None, dry_run=False),
        "autocast": contextlib.nullcontext,
    }
    exec(compile(source, f"/own/{name}.py", "exec"), given)
    wait("end")


for style in json.loads(sys.stdin.readline()):
    run(*style)
