"""Watches the memory that is free for a job, which its profiler must not use up."""

from pathlib import Path

import psutil

from mltop.collectors.cgroup_limits import CgroupLimits
from mltop.collectors.sysfs import read_text

_MIN_FREE_SHARE = 0.9  # to stop, PyTorch's profiler takes eight times what it holds


class FreeMemoryWatch:
    """Compares free memory with that at the start. The ranks share it, so the others' profilers count too."""

    def __init__(self, pid: int) -> None:
        self._pid, self._cgroups = pid, read_text(f"/proc/{pid}/cgroup") or ""
        self._limits = CgroupLimits(Path("/sys"))
        self._start_bytes = self._free_bytes()

    def shortage(self) -> str | None:
        """Return the reason to end the capture now, or None while enough memory is free."""
        if (free := self._free_bytes()) >= _MIN_FREE_SHARE * self._start_bytes:
            return None
        return (
            f"It ended early, because the memory that is free for the job fell from {self._start_bytes / 1e6:,.0f} "
            f"to {free / 1e6:,.0f} MB, and stopping the profiler takes more."
        )

    def _free_bytes(self) -> int:
        self._limits.begin_tick()
        in_group, on_host = self._limits.read(self._pid, self._cgroups).memory_left_bytes, psutil.virtual_memory()
        return on_host.available if in_group is None else min(in_group, on_host.available)
