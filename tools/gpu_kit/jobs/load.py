"""Puts a known, steady load on the GPU: `load.py KIND`, where the kinds are the functions below."""

import sys
import time
from collections.abc import Callable

import torch
from reporting import device_seconds, report

Work = Callable[[], object]
# The work between two waits. For `half`, it must be far shorter than the driver's sampling window.
BURST_S, HALF_BURST_S = 0.25, 0.02
COPY_BYTES = 2**28


def matmul() -> Work:
    """Fills the tensor cores."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    return lambda: matrix @ matrix


def spin() -> Work:
    """Keeps one thread busy, as a collective that waits does."""
    return lambda: torch.cuda._sleep(10**7)


def memory() -> Work:
    """Reads and writes far more than the cache holds."""
    values = torch.randn(2**28, device="cuda")
    return lambda: values.add_(1)


def upload() -> Work:
    """Copies from the host without a pause."""
    source = torch.ones(COPY_BYTES, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device="cuda")
    return lambda: target.copy_(source, non_blocking=True)


def main(kind: str) -> None:
    """`half` is `matmul` for half of the time."""
    work = {"matmul": matmul, "half": matmul, "spin": spin, "memory": memory, "upload": upload}[kind]()
    work_s = device_seconds(work, 5)
    repeats = max(round((HALF_BURST_S if kind == "half" else BURST_S) / work_s), 1)
    upload_bytes_per_s = COPY_BYTES / work_s if kind == "upload" else None
    report(work_s=work_s, reserved_bytes=torch.cuda.memory_reserved(), upload_bytes_per_s=upload_bytes_per_s)
    while True:
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        if kind == "half":
            time.sleep(time.perf_counter() - began)


if __name__ == "__main__":
    main(sys.argv[1])
