"""The app, with the keys that move through a recording."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from mltop.feeds.replay.feed import ReplayFeed
from mltop.feeds.replay.player import Unit
from mltop.tui.app import MltopApp
from mltop.tui.context import Context
from mltop.tui.inbox import Inbox
from mltop.tui.replay.go_to import GoToScreen
from mltop.tui.replay.playback import Replay
from mltop.tui.screens.base import BaseScreen
from mltop.tui.settings import Settings

_LEAPS = 20  # across the whole run


class ReplayApp(MltopApp):
    CSS_PATH = "../mltop.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("minus", "speed(-1)"),
        Binding("plus,equals_sign", "speed(1)"),
        Binding("less_than_sign,shift+left", "seek('seconds', -10)"),
        Binding("greater_than_sign,shift+right", "seek('seconds', 10)"),
        Binding("left_parenthesis", "seek('seconds', -300)"),
        Binding("right_parenthesis", "seek('seconds', 300)"),
        Binding("left_curly_bracket", "leap(-1)"),
        Binding("right_curly_bracket", "leap(1)"),
        Binding("0", "seek('share', 0)"),
        Binding("dollar_sign", "seek('share', 1)"),
        Binding("J", "finding(-1)"),
        Binding("j", "finding(1)"),
        Binding("g", "go_to"),
    ]

    def __init__(self, feed: ReplayFeed, inbox: Inbox, settings: Settings) -> None:
        self._player, self._stated = feed.player, set[str]()
        settings = settings._replace(remote=feed.player.showing.snapshots[0].remote is not None)
        super().__init__(feed, inbox, settings, Replay(feed.player))

    def attached_context(self) -> Context:
        context = super().attached_context()
        return context.visit(self._player.showing.snapshots[0].host.name) if context.settings.remote else context

    def show_arrivals(self, view: BaseScreen) -> None:
        losses = self._player.showing.losses
        unstated, self._stated = [each for each in losses if each not in self._stated], set(losses)
        if text := self._player.take_remark() or " ".join(unstated):
            view.warn(text)
        else:
            view.redraw()

    def action_speed(self, count: int) -> None:
        self._player.change_speed(count)
        self._player.set_paused(paused=False)
        self.on_arrived()

    def action_seek(self, unit: Unit, amount: float) -> None:
        self._player.seek(unit, amount)

    def action_leap(self, count: int) -> None:
        self._player.seek("snapshots", count * max(len(self._player.showing.outline.levels) // _LEAPS, 1))

    def action_finding(self, count: int) -> None:
        self._player.set_paused(paused=True)
        self._player.seek("findings", count)

    def action_go_to(self) -> None:
        if isinstance(view := self.screen, BaseScreen):
            view.open(GoToScreen(view, self._player, view.context.settings.read_time))
