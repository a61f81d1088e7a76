"""The recent snapshots, for graphs and for stepping back in time."""

from collections import deque
from collections.abc import Callable, Hashable
from itertools import islice

from mltop.model.snapshot import Snapshot

MOST_SNAPSHOTS = 300
# Memory grows with processes times snapshots, so a crowded host keeps a shorter history.
MOST_PROCESS_ENTRIES = 12_000


class History:
    def __init__(self, snapshots: deque[Snapshot] | None = None) -> None:
        self.snapshots = snapshots or deque()
        self._series: dict[Hashable, tuple[Snapshot, list[float | None]]] = {}  # each with its last snapshot

    def add(self, snapshot: Snapshot) -> None:
        self._series = {name: kept for name, kept in self._series.items() if kept[0] is self.snapshots[-1]}
        self.snapshots.append(snapshot)
        entries = sum(1 + len(process.workers) for process in snapshot.processes)
        while len(self.snapshots) > max(min(MOST_SNAPSHOTS, MOST_PROCESS_ENTRIES // max(entries, 1)), 2):
            self.snapshots.popleft()

    def until(self, count: int) -> "History":
        """Return a copy with the first `count` snapshots."""
        return History(deque(islice(self.snapshots, count)))

    def series(
        self, figure: Callable[[Snapshot], float | None], count: int, name: Hashable = None
    ) -> list[float | None]:
        """Return the last `count` values of a figure, oldest first, padded with None before the first snapshot.

        A figure with a `name` is cached, and computed only for the snapshots that are new since the last call.
        """
        last, kept = self._series.get((name, count), (None, []))
        values: list[float | None] = []
        for snapshot in islice(reversed(self.snapshots), count):
            if snapshot is last:
                values = (values + kept)[: min(count, len(self.snapshots))]
                break
            values.append(figure(snapshot))
        if name and values:
            self._series[name, count] = self.snapshots[-1], values
        return [None] * (count - len(values)) + values[::-1]

    def overall(self, figure: Callable[[Snapshot], float | None], count: int, name: Hashable) -> list[float | None]:
        """Return a figure over the whole history in `count` values, each the mean of those known in its stretch."""
        values = self.series(figure, MOST_SNAPSHOTS, name)[-len(self.snapshots) :]
        parts = max(min(count, len(values)), 1)
        stretches = (values[len(values) * at // parts : len(values) * (at + 1) // parts] for at in range(parts))
        known = ([value for value in stretch if value is not None] for stretch in stretches)
        return [None] * (count - parts) + [sum(each) / len(each) if each else None for each in known]
