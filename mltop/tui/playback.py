"""Which moment the screens show: the latest, or an earlier one while paused."""

from collections.abc import Sequence

from mltop.analysis.history import History
from mltop.model.snapshot import Snapshot


class Playback:
    def __init__(self) -> None:
        self.live = History()
        self._frozen: History | None = None
        self._position = 0
        self.history = self.live  # up to the moment shown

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

    def receive(self, snapshots: Sequence[Snapshot]) -> None:
        for snapshot in snapshots:
            self.live.add(snapshot)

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
