"""The snapshot at a position, with the ones before it that the graphs need."""

from collections import deque
from collections.abc import Callable, Iterator

from mltop.analysis.history import MOST_PROCESS_ENTRIES, MOST_SNAPSHOTS, History
from mltop.feeds.replay.excerpt import Excerpt
from mltop.model.snapshot import Snapshot

_PARTS = 5  # to be quick, a seek reads only the last of so many parts of the history. `fill` brings the rest.


class Reel:
    """Where a snapshot is damaged, it stays at the nearest one before that it has."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.position = 0
        self._excerpt = excerpt
        self._held = History(deque([excerpt.opening]))
        self._positions = deque([0], maxlen=MOST_SNAPSHOTS)
        self._read_from = 0
        self._ahead: Iterator[tuple[int, Snapshot]] = iter(())

    @property
    def snapshot(self) -> Snapshot:
        return self._held.snapshots[-1]

    @property
    def history(self) -> History:
        """A copy, for another thread."""
        return self._held.until(MOST_SNAPSHOTS)

    @property
    def is_filled(self) -> bool:
        return self._read_from <= max(self.position + 1 - self._depth, 0)

    def move(self, position: int) -> None:
        at_once = max(self._depth // _PARTS, 2)
        if self.position < position <= self.position + at_once:
            self._advance(position)
        elif 0 < (back := self.position - position) < len(self._held.snapshots) - min(at_once // 2, position):
            self._retreat(position, back)
        elif back:
            self._load(position, at_once)

    def fill(self, interrupted: Callable[[], bool]) -> None:
        before, self._read_from = self._read_from, 0  # if it fails, it is not tried again
        if not self._load(self.position, self._depth, interrupted):
            self._read_from = before

    @property
    def _depth(self) -> int:
        """No more is read than the history would keep."""
        entries = sum(1 + len(process.workers) for process in self.snapshot.processes)
        return min(MOST_SNAPSHOTS, MOST_PROCESS_ENTRIES // max(entries, 1) + 2)

    def _advance(self, position: int) -> None:
        """The reader stays open, since it has to start from a segment's beginning."""
        if not self._read_to(position):
            self._ahead = self._excerpt.snapshots(self.position + 1)
            self._read_to(position)
        self.position = max(self.position, position)

    def _read_to(self, position: int) -> bool:
        for at, snapshot in self._ahead:
            self.position = at
            self._held.add(snapshot)
            self._positions.append(at)
            if at >= position:
                return True
        return False

    def _retreat(self, position: int, count: int) -> None:
        self._read_from = max(self._read_from, self.position + 1 - len(self._held.snapshots))
        for _ in range(count):
            if self._positions[-1] > position:
                self._positions.pop()
                self._held.snapshots.pop()
        self.position, self._ahead = position, iter(())

    def _load(self, position: int, count: int, interrupted: Callable[[], bool] = lambda: False) -> bool:
        first, held, positions = position + 1 - count, History(), deque[int](maxlen=MOST_SNAPSHOTS)
        for at, snapshot in self._excerpt.snapshots(first, position + 1):
            if interrupted():
                return False
            held.add(snapshot)
            positions.append(at)
        if positions:
            self._held, self._positions = held, positions
        self.position, self._read_from, self._ahead = position, first, iter(())
        return True
