"""The moment that the screens show in a replay. The player chooses it, on the feed's thread."""

from collections import deque
from collections.abc import Sequence

from mltop.feeds.replay.player import Player
from mltop.model.history import History
from mltop.tui.playback import Arrival, Playback, outage_of, with_findings_elsewhere
from mltop.tui.replay.seek_bar import SeekBar
from mltop.views.cluster.summary import summarize_cluster
from mltop.views.lines import Line, dim


class Replay(Playback):
    def __init__(self, player: Player, host: str | None = None) -> None:
        super().__init__(host)
        self.player, self.showing, self.seek_bar = player, player.showing, SeekBar()
        self.receive(())

    @property
    def paused(self) -> bool:
        return self.player.paused

    @property
    def keys(self) -> dict[str, str]:
        pace = {"space": "play", "←→": "step"} if self.paused else {"space": "pause", "- +": "speed"}
        return pace | {"{ }": "jump", "j": "finding", "g": "time"}

    @property
    def status(self) -> Line:
        showing = self.showing
        if self.paused:
            state: Line = [("paused", "bold")]
        elif showing.position < showing.outline.last:
            state = [(f"{self.player.speed}×", "good")]
        else:
            state = [("following", "good")] if showing.growing else dim("end")
        return [(" REPLAY ", "selected"), (" ", ""), *state]

    def receive(self, arrivals: Sequence[Arrival]) -> None:
        before = self.showing
        showing = self.showing = self.player.showing
        if self._host is not None:
            *past, now = showing.history_of(self._host).snapshots or self.history.snapshots
            self.history = History(deque([*past, with_findings_elsewhere(now, showing.snapshots)]))
            self.outage = outage_of(now)
        elif showing.snapshots[0].remote is None:
            self.history = showing.history
        elif self.summary is None or showing.snapshots is not before.snapshots:
            # Reading every host's past would make a seek slow, so the history is what has been played.
            summary = summarize_cluster(showing.snapshots)
            self._summaries = deque([summary])
            self.history = self.history if showing.position == before.position + 1 else History()
            self.history.add(summary.merged)
        self.live = self.history

    def of_host(self, host: str) -> Playback:
        return Replay(self.player, host)

    def toggle_pause(self) -> None:
        self.player.set_paused(paused=not self.paused)

    def step(self, count: int) -> None:
        self.player.set_paused(paused=True)
        self.player.seek("snapshots", count)

    def click(self, x: int, y: int) -> None:
        if (share := self.seek_bar.share_at(x, y)) is not None:
            self.player.seek("share", share)
