"""Each process's share of time with a kernel running, from the driver's buffer of samples."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple

import pynvml

from mltop.collectors.nvml.calls import CallError, Code, Handle, array, call, call_symbol, first_supported

# Drivers sample every 1/6 s to 1 s and skip idle processes, so only a longer silence than this means idle.
_SILENCE_S = 1.5
_MAX_PERIOD_S = 1.0
_REPEAT_WITHIN_S = 0.1


class _Sample(NamedTuple):
    age_s: float
    pct: int


class Utilization:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._read_at: float | None = None
        self._listed_at: dict[int, float] = {}

    def read(self, pids: Collection[int], device_busy: bool) -> dict[int, float]:
        """Return the utilization in percent by PID, without the PIDs for which it is unknown."""
        now = time.monotonic()
        window_s = _SILENCE_S if self._read_at is None else max(now - self._read_at, _SILENCE_S)
        self._read_at = now
        # A process that has just ended still has samples, and they are no sign of a foreign PID namespace.
        self._listed_at = {pid: at for pid, at in self._listed_at.items() if now - at < window_s + _SILENCE_S}
        self._listed_at |= dict.fromkeys(pids, now)
        if not pids:
            return {}

        samples = _samples(self._handle, window_s)
        measured = {pid: _mean_pct(samples[pid], window_s) for pid in pids if pid in samples}
        unmatched = any(pid not in self._listed_at for pid in samples)
        unexplained = device_busy and all(pct is None for pct in measured.values())
        idle = {} if unmatched or unexplained else {pid: 0.0 for pid in pids if pid not in measured}
        return idle | {pid: round(pct, 1) for pid, pct in measured.items() if pct is not None}


def _samples(handle: Handle, window_s: float) -> dict[int, list[_Sample]]:
    """Return the samples by PID, newest first. The window ends now, so a step of the wall clock does no harm."""
    now_us = time.time_ns() // 1000
    entries = _entries(handle, max(now_us - round(window_s * 1e6), 0))
    future_us = time.time_ns() // 1000 + _SILENCE_S * 1e6
    samples = defaultdict(list)
    # If two entries have one timestamp, the later in the buffer is taken for the newer.
    for entry in sorted(entries, key=lambda entry: entry.timeStamp)[::-1]:
        age_s = (now_us - entry.timeStamp) / 1e6
        # Drivers pad the buffer with PID 0 and return entries that are older than asked for.
        if entry.pid and age_s < window_s and entry.timeStamp < future_us:
            samples[entry.pid].append(_Sample(age_s, entry.smUtil))
    # An old sample counts as part of a series. Alone, it is only the last sign of a process that has gone quiet.
    return {
        pid: series
        for pid, series in samples.items()
        if series[0].age_s < _SILENCE_S or series[-1].age_s - series[0].age_s > _REPEAT_WITHIN_S
    }


def _entries(handle: Handle, since_us: int) -> list[Any]:
    def fill(entries: Any, count: Any) -> None:
        call_symbol("nvmlDeviceGetProcessUtilization", handle, entries, count, ctypes.c_ulonglong(since_us))

    try:
        return first_supported(
            lambda: array(pynvml.c_nvmlProcessUtilizationSample_t, fill),
            lambda: list(call("nvmlDeviceGetProcessesUtilizationInfo", handle, since_us)),
        )
    except CallError as error:
        # pynvml raises error 0 when the sizing call succeeds, which means that there is nothing to fetch.
        if error.code in (Code.NOT_FOUND, 0):
            return []
        raise


def _mean_pct(samples: list[_Sample], window_s: float) -> float | None:
    series: list[_Sample] = []
    for sample in samples:
        if sample.pct <= 100 and (not series or sample.age_s - series[-1].age_s > _REPEAT_WITHIN_S):
            series.append(sample)
    if not series:
        return None
    if len(series) == 1 or window_s <= _SILENCE_S:
        return float(series[0].pct) if series[0].age_s < _SILENCE_S else None
    # The time before the oldest sample is left out: it may have been idle, or have dropped out of the buffer.
    spacings = [older.age_s - newer.age_s for newer, older in pairwise(series)]
    period_s = min(median(spacings), _MAX_PERIOD_S)
    idle_s = sum(spacing - period_s for spacing in spacings if spacing > _SILENCE_S)
    if series[0].age_s > _SILENCE_S:
        idle_s += series[0].age_s
    return fmean(sample.pct for sample in series) * (1 - idle_s / (max(series[-1].age_s, 0) + period_s))
