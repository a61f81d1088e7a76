"""Dialogs, which are drawn over the screen that opened them."""

from collections.abc import Callable

from textual import events
from textual.geometry import Region

from mltop.tui.screens.base import BaseScreen
from mltop.tui.widgets.sheet import Border, Sheet, key_hints, title
from mltop.views.lines import Line, join, wrap

_WIDTH = 60


class Dialog(BaseScreen):
    """A box over the screen below, with its `KEYS` on the lower edge."""

    def __init__(self, below: BaseScreen, caption: str) -> None:
        super().__init__(below.context)
        self.below, self.caption = below, caption
        self.box = Region()
        self.marked: int | None = None  # the line that has a pointer

    def content(self, width: int, height: int) -> list[Line]:
        """Return the lines in the box, which has this much room at most."""
        raise NotImplementedError

    def paint(self, width: int, height: int) -> Sheet:
        sheet, box_width = self.below.paint(width, height), min(_WIDTH, width)
        lines = self.content(box_width - 4, height - 2)
        box_height = min(len(lines) + 2, height)
        self.box = Region((width - box_width) // 2, (height - box_height) // 2, box_width, box_height)
        border = Border(title(self.caption), bottom=join(key_hints(self.KEYS.items())), focused=True)
        sheet.box(self.box, border, lines, self.marked)
        return sheet


class ConfirmScreen(Dialog):
    """A question that only `y` answers with yes."""

    KEYS = {"y": "yes", "any other key": "no"}

    def __init__(self, below: BaseScreen, caption: str, about: str, question: str, act: Callable[[], None]) -> None:
        super().__init__(below, caption)
        self._about, self._question, self._act = about, question, act

    def content(self, width: int, height: int) -> list[Line]:
        asked = wrap(self._question, width, "warning")
        return [*wrap(self._about, width)[: max(height - len(asked) - 1, 0)], [], *asked]

    def take_key(self, event: events.Key) -> bool:
        self.app.pop_screen()
        if event.key in ("y", "Y"):
            self._act()
        else:
            self.below.show_message("Nothing was done.")
        return True
