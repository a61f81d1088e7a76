"""A position in a recording, with the rounds before it that the graphs need."""

from collections import deque
from collections.abc import Callable, Iterator

from mltop.feeds.replay.excerpt import Excerpt
from mltop.model.history import MOST_PROCESS_ENTRIES, MOST_SNAPSHOTS, History
from mltop.model.snapshot import Round

_PARTS = 5  # to be quick, a seek reads only the last of so many parts of the history. `fill` brings the rest.
_MOST_LINES = 8000  # the other hosts' lines have to be read past


class Cursor:
    """Reads the hosts of the `snapshots` that it starts with. It keeps a history only if that is a single host.

    At a damaged round, it shows the nearest earlier one that it holds.
    """

    def __init__(self, excerpt: Excerpt, snapshots: Round, position: int = 0) -> None:
        self.position = self._read_from = position
        self._excerpt, self._hosts = excerpt, tuple(each.host.name for each in snapshots)
        self._held = deque([(position, snapshots)])
        self._ahead: Iterator[tuple[int, Round]] = iter(())

    @property
    def snapshots(self) -> Round:
        return self._held[-1][1]

    @property
    def history(self) -> History:
        """A copy of the first host's history, for another thread."""
        return History(deque(snapshots[0] for _, snapshots in self._held))

    @property
    def is_filled(self) -> bool:
        return self._read_from <= max(self.position + 1 - self._depth(self.snapshots), 0)

    def move(self, position: int) -> None:
        depth = self._depth(self.snapshots)
        at_once = min(max(depth // _PARTS, 2), depth)
        if self.position < position <= self.position + at_once:
            self._advance(position)
        elif 0 < (back := self.position - position) < len(self._held) - min(at_once // 2, position):
            self._retreat(position)
        elif back:
            self._load(position, at_once)

    def fill(self, interrupted: Callable[[], bool]) -> None:
        """Read the whole history, of which `move` reads only the end."""
        before, self._read_from = self._read_from, 0  # if it fails, it is not tried again
        if not self._load(self.position, self._depth(self.snapshots), interrupted):
            self._read_from = before

    def _depth(self, snapshots: Round) -> int:
        """Return how many rounds to keep."""
        if len(snapshots) > 1:
            return 1
        entries = sum(1 + len(process.workers) for process in snapshots[0].processes)
        readable = _MOST_LINES // len(self._excerpt.recording.hosts)
        return max(min(MOST_SNAPSHOTS, MOST_PROCESS_ENTRIES // max(entries, 1), readable), 2)

    def _hold(self, held: deque[tuple[int, Round]], position: int, snapshots: Round) -> None:
        held.append((position, snapshots))
        for _ in range(len(held) - self._depth(snapshots)):
            held.popleft()

    def _advance(self, position: int) -> None:
        """Move forward. The reader stays open, since a new one has to start from a segment's beginning."""
        if not self._read_to(position):
            self._ahead = self._excerpt.rounds(self.position + 1, hosts=self._hosts)
            self._read_to(position)
        self.position = max(self.position, position)

    def _read_to(self, position: int) -> bool:
        for at, snapshots in self._ahead:
            self.position = at
            self._hold(self._held, at, snapshots)
            if at >= position:
                return True
        return False

    def _retreat(self, position: int) -> None:
        self._read_from = max(self._read_from, self.position + 1 - len(self._held))
        while len(self._held) > 1 and self._held[-1][0] > position:
            self._held.pop()
        self.position, self._ahead = position, iter(())

    def _load(self, position: int, count: int, interrupted: Callable[[], bool] = lambda: False) -> bool:
        first, held = position + 1 - count, deque[tuple[int, Round]]()
        for at, snapshots in self._excerpt.rounds(first, position + 1, self._hosts):
            if interrupted():
                return False
            self._hold(held, at, snapshots)
        self._held = held or self._held
        self.position, self._read_from, self._ahead = position, first, iter(())
        return True
