"""Reports what /proc shows of this process at each step of starting CUDA, and then idles."""

import contextlib
import os
import re
import time
from pathlib import Path

import torch
from reporting import report

LIBRARY = re.compile(r"lib(cu|nv|nccl|torch|c10)")


def look() -> dict[str, list[str]]:
    """Return its threads' names, the GPU devices that it has open and mapped, and its CUDA libraries."""
    time.sleep(0.3)  # a new thread takes a moment to name itself
    threads, descriptors = [], []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            threads.append((task / "comm").read_text().strip())
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            descriptors.append(os.readlink(descriptor))
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    files = [(fields[1], fields[5]) for fields in maps if len(fields) == 6]
    return {
        "threads": sorted(threads),
        "device_descriptors": sorted(path for path in descriptors if path.startswith("/dev/nvidia")),
        "device_maps": sorted(f"{path} {rights}" for rights, path in files if path.startswith("/dev/nvidia")),
        "libraries": sorted({name for _, path in files if LIBRARY.match(name := os.path.basename(path))}),
    }


steps = {"import torch": look()}
torch.cuda.is_available()
steps["torch.cuda.is_available()"] = look()
tensor = torch.ones(8, device="cuda")
torch.cuda.synchronize()
steps["the first CUDA tensor"] = look()
report(steps=steps)
time.sleep(600)
