"""Which moment the screens show: the latest, or an earlier one while paused."""

from collections.abc import Sequence
from typing import NamedTuple

from mltop.model.history import History
from mltop.model.snapshot import Round, Snapshot
from mltop.views.cluster.summary import ClusterSummary


class Arrival(NamedTuple):
    snapshots: Round
    summary: ClusterSummary | None = None


class Outage(NamedTuple):
    """Why nothing new arrives."""

    badge: str
    text: str


_ENDED = Outage("ENDED", "The job has ended. This is the last that was seen of it.")


class Playback:
    def __init__(self) -> None:
        self.live = History()
        self._frozen: History | None = None
        self._position = 0
        self.history = self.live  # up to the moment shown
        self.outage: Outage | None = None

    @property
    def paused(self) -> bool:
        return self._frozen is not None

    @property
    def snapshot(self) -> Snapshot | None:
        return self.history.snapshots[-1] if self.history.snapshots else None

    @property
    def whole(self) -> History:
        """Everything that can be stepped to."""
        return self._frozen or self.live

    @property
    def summary(self) -> ClusterSummary | None:
        """On the cluster screen, where `snapshot` is of all hosts as one."""
        return None

    def receive(self, arrivals: Sequence[Arrival]) -> None:
        for snapshots, _ in arrivals:
            self.live.add(snapshots[0])

    def end(self) -> None:
        self.outage = _ENDED

    def forget(self) -> None:
        """A closed screen lives on until the garbage collector finds it, which can take long."""
        self.live = self.history = History()
        self._frozen = None

    def of_host(self, host: str) -> "Playback":
        return self

    def toggle_pause(self) -> None:
        if self.paused or not self.live.snapshots:
            self._frozen, self.history = None, self.live
        else:
            self._position = len(self.live.snapshots)
            self._frozen = self.history = self.live.until(self._position)

    def step(self, count: int) -> None:
        if self._frozen:
            self._position = min(max(self._position + count, 1), len(self._frozen.snapshots))
            self.history = self._frozen.until(self._position)
