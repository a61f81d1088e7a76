"""Detaches CUPTI as PyTorch's profiler stops. Left attached, it slows each kernel launch for the rest of the job."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

_SWITCH = "TEARDOWN_CUPTI"
_SAFE_FROM = (12, 6)  # as in PyTorch: before that, detaching crashes jobs with CUDA graphs
_DRAIN_S, _DETACH_S = 5, 2


def should_detach(torch: Any) -> bool:
    """Return whether the hook must detach CUPTI. ROCm has none, and Kineto does it if the job set the switch."""
    return bool(torch.version.cuda) and os.environ.get(_SWITCH) != "1"


def why_not_detach(torch: Any) -> str | None:
    """Return why CUPTI must stay attached, or None once the GPUs have finished what was launched."""
    if _SWITCH in os.environ:
        return f"it has set {_SWITCH}"
    if tuple(map(int, torch.version.cuda.split(".")[:2])) < _SAFE_FROM:
        return "detaching can crash a job before CUDA 12.6"
    if torch.cuda.is_current_stream_capturing() or not _drain(torch):
        return "its GPU did not become idle"
    return None


@contextlib.contextmanager
def detaching(torch: Any) -> Iterator[None]:
    """Make Kineto detach CUPTI if it stops within the block. The job's own profiler never sees the switch on."""
    before = _threads()
    os.putenv(_SWITCH, "1")
    try:
        yield
        # Kineto has started a thread, which ends after a later call to CUDA. A profiler that starts sooner can crash.
        started, deadline = _threads() - before, time.monotonic() + _DETACH_S
        while started & _threads() and time.monotonic() < deadline:
            torch.cuda.current_stream().query()
            time.sleep(0.001)
    finally:
        os.putenv(_SWITCH, "0")


def _drain(torch: Any) -> bool:
    """Return whether the GPUs became idle. Another thread waits, as a kernel may need a peer that waits for us."""
    idle = threading.Event()

    def wait() -> None:
        with contextlib.suppress(Exception):  # the job meets a CUDA error by itself
            for device in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
                torch.cuda.set_device(device)  # or this thread would make a context on the first GPU
                torch.cuda.synchronize()
            idle.set()

    try:
        threading.Thread(target=wait, daemon=True).start()
    except RuntimeError:  # the job is exiting
        return False
    return idle.wait(_DRAIN_S)


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))
