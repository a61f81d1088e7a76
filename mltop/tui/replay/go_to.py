"""The dialog that asks for a time, and seeks to it."""

from textual import events

from mltop.feeds.replay.player import Player
from mltop.tui.screens.base import BaseScreen, edit_text
from mltop.tui.screens.dialog import dialog_room, draw_dialog
from mltop.tui.widgets.sheet import Sheet
from mltop.views.lines import Line, wrap

_FORMS = "14:30, 2026-01-15 14:30:05, 1h30m from the start, or -5m from the end"
_LONGEST = 35


class GoToScreen(BaseScreen):
    def __init__(self, below: BaseScreen, player: Player) -> None:
        super().__init__(below.context)
        self._below, self._player = below, player
        self._text, self._refused = "", False

    def paint(self, width: int, height: int) -> Sheet:
        sheet, room = self._below.paint(width, height), dialog_room(width)
        typed: Line = [(self._text, "bold"), (" ", "selected")]
        hint = wrap(f"That is no time. Use {_FORMS}", room, "warning") if self._refused else wrap(_FORMS, room, "dim")
        draw_dialog(sheet, "Go to", [typed, [], *hint], {"enter": "go", "esc": "cancel"})
        return sheet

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
            self._below.warn(f"{time.astimezone():%F %T} is outside the recording.")
