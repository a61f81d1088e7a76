"""The job's C heap, where a profiler keeps its events. No profiler tells how many it has."""

from __future__ import annotations

import ctypes
from collections import deque

# PyTorch holds 0.55 kB for each op while it records, and needs 15 µs for each to stop.
BYTES_PER_S = 40_000_000
_MIN_DURATION_S = 2
_SAMPLES = 3  # a tensor comes and goes, and the events stay

_libc = ctypes.CDLL(None)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("after", ctypes.c_int * 2))


class HeapGrowth:
    """Watches the heap's growth. RSS would mislead: a profiled CPU job leaves holes of hundreds of MB a second."""

    def __init__(self, duration_s: float) -> None:
        self._max_bytes = BYTES_PER_S * max(duration_s, _MIN_DURATION_S)
        self._start_bytes = _in_use()
        self._recent = deque([0], _SAMPLES)

    def is_excessive(self) -> bool:
        self._recent.append(ctypes.c_int(_in_use() - self._start_bytes).value)  # the count wraps
        return min(self._recent) > self._max_bytes


def trim() -> None:
    """Return freed memory to the system. glibc would keep the events' blocks, and the holes between them."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _in_use() -> int:
    if not hasattr(_libc, "mallinfo"):  # musl
        return 0
    _libc.mallinfo.restype = _Mallinfo
    return int(_libc.mallinfo().in_use)
