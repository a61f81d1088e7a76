"""The app, with the keys that move through a recording."""

from mltop.feeds.replay.feed import ReplayFeed
from mltop.feeds.replay.player import Unit
from mltop.tui.app import MltopApp
from mltop.tui.inbox import Inbox
from mltop.tui.replay.go_to import GoToScreen
from mltop.tui.replay.playback import Replay
from mltop.tui.settings import Settings

_JUMPS = 20  # `{` and `}` cross the whole run in this many


class ReplayApp(MltopApp):
    CSS_PATH = "../mltop.tcss"
    BINDINGS = [
        ("minus", "speed(-1)"),
        ("plus,equals_sign", "speed(1)"),
        ("less_than_sign,shift+left", "seek('seconds', -10)"),
        ("greater_than_sign,shift+right", "seek('seconds', 10)"),
        ("left_parenthesis", "seek('seconds', -300)"),
        ("right_parenthesis", "seek('seconds', 300)"),
        ("left_curly_bracket", "jump(-1)"),
        ("right_curly_bracket", "jump(1)"),
        ("0", "seek('share', 0)"),
        ("dollar_sign", "seek('share', 1)"),
        ("J", "finding(-1)"),
        ("j", "finding(1)"),
        ("g", "go_to"),
    ]

    def __init__(self, feed: ReplayFeed, inbox: Inbox, settings: Settings) -> None:
        self._player, self._shown_losses = feed.player, set[str]()
        settings = settings._replace(remote=feed.player.showing.snapshots[0].remote is not None)
        super().__init__(feed, inbox, settings, Replay(feed.player))

    def show_arrivals(self) -> None:
        losses = self._player.showing.losses
        new_losses, self._shown_losses = [each for each in losses if each not in self._shown_losses], set(losses)
        if text := self._player.take_remark() or " ".join(new_losses):
            self.top_screen.warn(text)
        else:
            super().show_arrivals()

    def action_speed(self, count: int) -> None:
        self._player.change_speed(count)
        self._player.set_paused(paused=False)

    def action_seek(self, unit: Unit, amount: float) -> None:
        self._player.seek(unit, amount)

    def action_jump(self, count: int) -> None:
        self._player.seek("snapshots", count * max(len(self._player.showing.outline.levels) // _JUMPS, 1))

    def action_finding(self, count: int) -> None:
        self._player.set_paused(paused=True)
        self._player.seek("findings", count)

    def action_go_to(self) -> None:
        self.top_screen.open(GoToScreen(self.top_screen, self._player))
