"""The recent snapshots, for graphs and for stepping back in time."""

from collections import deque
from collections.abc import Callable
from itertools import islice

from mltop.model.snapshot import Snapshot

MOST_SNAPSHOTS = 300
# Memory grows with processes times snapshots, so a crowded host keeps a shorter history.
MOST_PROCESS_ENTRIES = 40_000


class History:
    def __init__(self, snapshots: deque[Snapshot] | None = None) -> None:
        self.snapshots = snapshots or deque()

    def add(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)
        entries = sum(1 + len(process.workers) for process in snapshot.processes)
        while len(self.snapshots) > max(min(MOST_SNAPSHOTS, MOST_PROCESS_ENTRIES // max(entries, 1)), 2):
            self.snapshots.popleft()

    def until(self, count: int) -> "History":
        """A copy of the first `count` snapshots."""
        return History(deque(islice(self.snapshots, count)))

    def series(self, figure: Callable[[Snapshot], float | None], count: int) -> list[float | None]:
        """Exactly `count` values, oldest first. Time before the first snapshot is a gap."""
        values = [figure(snapshot) for snapshot in islice(reversed(self.snapshots), count)]
        return [None] * (count - len(values)) + values[::-1]
