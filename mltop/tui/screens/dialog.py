"""Dialogs, which are drawn over the screen that opened them."""

from collections.abc import Callable

from textual import events
from textual.geometry import Region

from mltop.tui.screens.base import BaseScreen
from mltop.tui.widgets.sheet import Border, Sheet, key_hints, title
from mltop.views.lines import Line, join, wrap

_WIDTH = 60


def dialog_room(width: int) -> int:
    """Return the width of the text in a dialog, on a screen of this width."""
    return min(_WIDTH, width) - 4


def draw_dialog(
    sheet: Sheet, heading: str, lines: list[Line], keys: dict[str, str], marked: int | None = None
) -> Region:
    _, _, width, height = sheet.region
    box_width, box_height = dialog_room(width) + 4, min(len(lines) + 2, height)
    region = Region((width - box_width) // 2, (height - box_height) // 2, box_width, box_height)
    sheet.box(region, Border(title(heading), bottom=join(key_hints(keys.items())), focused=True), lines, marked)
    return region


class ConfirmScreen(BaseScreen):
    """A question that only `y` answers with yes."""

    def __init__(self, below: BaseScreen, heading: str, about: str, question: str, act: Callable[[], None]) -> None:
        super().__init__(below.context)
        self._below = below
        self._texts = heading, about, question
        self._act = act

    def paint(self, width: int, height: int) -> Sheet:
        sheet, (heading, about, question) = self._below.paint(width, height), self._texts
        asked = wrap(question, dialog_room(width), "warning")
        lines = [*wrap(about, dialog_room(width))[: max(height - len(asked) - 3, 0)], [], *asked]
        draw_dialog(sheet, heading, lines, {"y": "yes", "any other key": "no"})
        return sheet

    def take_key(self, event: events.Key) -> bool:
        self.app.pop_screen()
        if event.key in ("y", "Y"):
            self._act()
        else:
            self._below.show_message("Nothing was done.")
        return True
