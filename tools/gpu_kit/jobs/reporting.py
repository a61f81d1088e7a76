"""What the kit's jobs share. They run in the machine's own PyTorch, and import nothing of mltop."""

import json
import os
from collections.abc import Callable

import torch


def report(**facts: object) -> None:
    """Tell the kit that the job's work is under way, and what the job knows about it."""
    print(f"\nreport: {json.dumps({'pid': os.getpid(), **facts})}", flush=True)


def device_seconds(work: Callable[[], object], repeats: int) -> float:
    """Return the time that `work` takes by CUDA's events, after one call to warm up."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats
