"""What a screen is handed."""

from typing import NamedTuple

from mltop.feeds.feed import Commands, Feed
from mltop.tui.captures import Captures
from mltop.tui.playback import Playback
from mltop.tui.replay.playback import Replay
from mltop.tui.settings import Settings
from mltop.views.palette import Palette


class Context(NamedTuple):
    feed: Feed
    settings: Settings
    playback: Playback
    palette: Palette
    captures: Captures
    host: str | None = None  # one of a cluster's

    @property
    def commands(self) -> Commands:
        return self.feed.commands(self.host or "")

    def visit(self, host: str) -> "Context":
        return self._replace(playback=self.playback.of_host(host), host=host)

    @property
    def replay(self) -> Replay | None:
        return self.playback if isinstance(self.playback, Replay) else None
