"""The dialog that asks for a time, and seeks to it."""

from textual import events

from mltop.feeds.replay.player import Player
from mltop.tui.screens.base import BaseScreen, edit_text
from mltop.tui.screens.dialog import Dialog
from mltop.views.lines import Line, wrap

_FORMS = "14:30, 2026-01-15 14:30:05, 1h30m from the start, or -5m from the end"
_LONGEST = 35


class GoToScreen(Dialog):
    KEYS = {"enter": "go", "esc": "cancel"}

    def __init__(self, below: BaseScreen, player: Player) -> None:
        super().__init__(below, "Go to")
        self._player = player
        self._text, self._refused = "", False

    def content(self, width: int, height: int) -> list[Line]:
        text, role = (f"That is no time. Use {_FORMS}", "warning") if self._refused else (_FORMS, "dim")
        return [[(self._text, "bold"), (" ", "selected")], [], *wrap(text, width, role)]

    def take_key(self, event: events.Key) -> bool:
        if event.key == "escape" or (event.key == "enter" and not self._text.strip()):
            self.app.pop_screen()
        elif event.key == "enter":
            self._go()
        else:
            self._edit(edit_text(self._text, event))
        return True

    def on_paste(self, event: events.Paste) -> None:
        self._edit(self._text + event.text.strip())
        self.redraw()

    def _edit(self, text: str) -> None:
        self._text, self._refused = text[:_LONGEST], False

    def _go(self) -> None:
        try:
            time = self.context.settings.read_time(self._text)
        except ValueError:
            self._refused = True
            return
        self.app.pop_screen()
        self._player.seek("time", time.timestamp())
        outline = self._player.showing.outline
        if not outline.start.replace(microsecond=0) <= time <= outline.end:
            self.below.warn(f"{time.astimezone():%F %T} is outside the recording.")
