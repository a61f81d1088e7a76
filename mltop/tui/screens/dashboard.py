"""The keys that filter and sort a screen's main table."""

from typing import Any, ClassVar

from textual import events
from textual.binding import Binding, BindingType

from mltop.tui.context import Context
from mltop.tui.screens.base import BaseScreen
from mltop.tui.widgets.table import SortedTable
from mltop.views.lines import Line

_FILTER_LIMIT = 200


class Dashboard(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash,f4", "filter"),
        Binding("comma", "sort(-1)"),
        Binding("full_stop,f6", "sort(1)"),
        Binding("I", "reverse"),
    ]

    def __init__(self, context: Context, table: SortedTable[Any]) -> None:
        super().__init__(context)
        self._table = table
        self._typing = False

    def footer(self, width: int) -> Line:
        if not self._typing:
            return super().footer(width)
        return [("/", "key"), (self._table.filter, ""), (" ", "selected"), ("   enter keep  esc clear", "dim")]

    def take_key(self, event: events.Key) -> bool:
        if not self._typing or event.key in ("up", "down"):
            return super().take_key(event)
        text = self._table.filter
        edits = {"backspace": text[:-1], "escape": "", "ctrl+u": ""}
        self._typing = event.key not in ("enter", "escape")
        self._set_filter(edits.get(event.key, text + (event.character or "") * event.is_printable))
        return True

    def on_paste(self, event: events.Paste) -> None:
        if self._typing:
            self._set_filter(self._table.filter + event.text.strip())

    def on_click(self, event: events.Click) -> None:
        column = self._table.heading_at(event.screen_x, event.screen_y) if self._table.region else None
        if column and column.order:
            self._table.reverse = column.title == self._table.sorted_by and not self._table.reverse
            self._table.sorted_by = column.title

    def action_back(self) -> None:
        if self.zoomed or not self._table.show_all():
            super().action_back()
        else:
            self.redraw()

    def action_filter(self) -> None:
        self._typing, self.active = True, self._table
        self.zoomed = self.zoomed and self._table
        self.redraw()

    def action_sort(self, count: int) -> None:
        self._table.sort_by_next(count)
        self.redraw()

    def action_reverse(self) -> None:
        self._table.reverse = not self._table.reverse
        self.redraw()

    def _set_filter(self, text: str) -> None:
        self._table.filter = text[:_FILTER_LIMIT]
        self.redraw()
