"""The CPU time of a process's descendants. Children too brief to be seen count in their parent's reaped time."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from mltop.collectors.processes.stat import Stat, read_stat


class Descendants:
    def __init__(self) -> None:
        self._previous: dict[int, float] = {}

    def read(
        self, roots: Collection[int], children: Mapping[int, Sequence[int]], already_read: Mapping[int, Stat]
    ) -> dict[int, float]:
        """Return the CPU seconds of all descendants of each of the `roots`, which must be in `already_read`."""
        times = {pid: already_read[pid] for pid in roots}
        order = list(times)
        for pid in order:
            for child in children.get(pid, ()):
                if child not in times:
                    with suppress(OSError):  # it has just ended
                        times[child] = already_read.get(child) or read_stat(f"/proc/{child}")
                        if times[child].ppid == pid:  # or else the PID has passed to another process
                            order.append(child)

        below = dict.fromkeys(order, 0.0)
        for pid in order:
            below[pid] += times[pid].reaped_s
            spent_s, above, seen = times[pid].cpu_s + times[pid].reaped_s, pid, {pid}
            while (above := times[above].ppid) in below and above not in seen:
                seen.add(above)
                below[above] += spent_s

        before, self._previous = self._previous, {pid: round(below[pid], 2) for pid in roots}
        # A child that is reaped during a read is missed. After such a dip, its whole life would count as new CPU time.
        return {pid: total_s for pid, total_s in self._previous.items() if total_s >= before.get(pid, 0)}
