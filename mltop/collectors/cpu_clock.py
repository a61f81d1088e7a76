"""Tells whether a process has run. One that has not cannot have opened, loaded, allocated or written anything."""

import time

_SCHEDULER_CLOCK = 2  # in the id that clock_getcpuclockid(3) makes of a PID, and which Python does not wrap


class CpuClock:
    """The nanoseconds for which a process's threads have run. Anybody may read it, and that opens no file."""

    def __init__(self, pid: int) -> None:
        self._id = ~pid << 3 | _SCHEDULER_CLOCK
        self._run_ns = 0

    def has_run(self) -> bool:
        """Return whether the process has run since the previous call. In doubt, it has."""
        before = self._run_ns
        try:
            self._run_ns = time.clock_gettime_ns(self._id)
        except OSError:
            self._run_ns = 0
        # A sandbox such as gVisor counts in whole ticks, and misses a short run.
        return before != self._run_ns or before % 1_000_000 == 0
