"""Which moment the screens show in a replay. The player decides, on the feed's thread."""

from collections.abc import Sequence

from mltop.feeds.replay.player import Player
from mltop.model.snapshot import Snapshot
from mltop.outputs.lines import Line, dim
from mltop.tui.playback import Playback
from mltop.tui.replay.strip import Strip


class Replay(Playback):
    def __init__(self, player: Player) -> None:
        super().__init__()
        self.player, self.showing, self.strip = player, player.showing, Strip()
        self.receive(())

    @property
    def paused(self) -> bool:
        return self.player.paused

    @property
    def keys(self) -> Sequence[tuple[str, str]]:
        pace = [("space", "play"), ("←→", "step")] if self.paused else [("space", "pause"), ("- +", "speed")]
        return [*pace, ("{ }", "jump"), ("j", "finding"), ("g", "time")]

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

    def receive(self, snapshots: Sequence[Snapshot]) -> None:
        self.showing = self.player.showing
        self.live = self.history = self.showing.history

    def toggle_pause(self) -> None:
        self.player.set_paused(paused=not self.paused)

    def step(self, count: int) -> None:
        self.player.set_paused(paused=True)
        self.player.seek("snapshots", count)

    def click(self, x: int, y: int) -> None:
        if (share := self.strip.share_at(x, y)) is not None:
            self.player.seek("share", share)
