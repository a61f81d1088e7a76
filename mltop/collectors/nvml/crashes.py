"""Explains a child's crash from its stderr, and tracks the calls that the next child should avoid."""

import re
import signal
from collections import Counter

from mltop.collectors.nvml.protocol import CALL_FRAME
from mltop.model.readings import Gap

_FIRST_AVOIDANCE_S = 5.0
_AVOIDANCE_GROWTH = 12
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class Crashes:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._avoid_until: dict[str, float] = {}

    def record(self, status: int | None, stderr: str, now: float) -> Gap:
        killer = _SIGNAL_NAMES.get(-status, f"signal {-status}") if status is not None and status < 0 else None
        if match := re.search(rf" in {CALL_FRAME}(\S+)\n", stderr):
            call = match[1]
            # A crash can be a passing fault, so the call gets more chances, ever further apart.
            self._avoid_until[call] = now + _FIRST_AVOIDANCE_S * _AVOIDANCE_GROWTH ** self._counts[call]
            self._counts[call] += 1
            cause = f"NVML crashed with {killer or 'a signal'} in {call}."
            return Gap("failed", f"{cause} mltop restarts it; update the driver if this recurs.")
        if killer:
            return Gap("failed", f"The NVML reader died of {killer}. mltop restarts it; check `dmesg` if this recurs.")
        reason = stderr.strip().rpartition("\n")[2][:120].rstrip(".") or f"status {status}"
        return Gap("failed", f"The NVML reader ended ({reason}). mltop restarts it; report this if it recurs.")

    def calls_to_avoid(self, now: float) -> frozenset[str]:
        return frozenset(call for call, until in self._avoid_until.items() if now < until)
