"""The base of the overview and the cluster screen: the findings, a table to filter and sort, and graphs."""

from collections.abc import Callable, Sequence
from typing import Any

from textual import events
from textual.geometry import Region

from mltop.model.finding import Finding
from mltop.model.snapshot import Snapshot
from mltop.tui.context import Context
from mltop.tui.screens.base import BaseScreen, edit_text
from mltop.tui.screens.evidence import open_evidence
from mltop.tui.screens.finding_list import FindingList
from mltop.tui.screens.heights import FindingLines
from mltop.tui.widgets.graph import Graph, draw_graphs
from mltop.tui.widgets.sheet import Sheet, stacked
from mltop.tui.widgets.table import SortedTable
from mltop.views.lines import Line

_FILTER_LIMIT = 200


class Dashboard(BaseScreen):
    BINDINGS = [
        ("slash,f4", "filter"),
        ("comma", "sort(-1)"),
        ("full_stop,f6", "sort(1)"),
        ("I", "reverse"),
    ]

    def __init__(self, context: Context, table: SortedTable[Any]) -> None:
        super().__init__(context)
        self._table = self.active = table
        self.findings = FindingList()
        self._typing = False

    def headline_findings(self, snapshot: Snapshot) -> Sequence[Finding]:
        return () if self.zoomed in (None, self.findings) else snapshot.findings

    def draw_frame(
        self, sheet: Sheet, region: Region, graphs: Sequence[Graph], share_height: Callable[[FindingLines], list[int]]
    ) -> list[Region]:
        """Draw the findings at the top and the graphs at the bottom, and return the other panels' regions."""
        history = self.context.playback.history
        self.findings.update(history, follow=self.active is self.findings, with_ended=self.zoomed is self.findings)
        wanted = self.findings.wanted(region.width)
        if self.zoomed:
            heights = [*(region.height if panel is self.zoomed else 0 for panel in self.panels), 0]
        else:
            heights = share_height(wanted)
            if heights[self.panels.index(self.active or self._table)] < 3:
                self.active = self._table
        top, *between, bottom = stacked(region, heights)
        draw_graphs(sheet, bottom, graphs, history)
        border = self.border_of(self.findings, "Findings")
        self.findings.draw_fitting(sheet, top, border, wanted, zoomed=bool(self.zoomed))
        return between

    def footer(self, width: int) -> Line:
        if not self._typing:
            return super().footer(width)
        return [("/", "key"), (self._table.filter, ""), (" ", "selected"), ("   enter keep  esc clear", "dim")]

    def take_key(self, event: events.Key) -> bool:
        if not self._typing or event.key in ("up", "down"):
            return super().take_key(event)
        self._typing = event.key not in ("enter", "escape")
        self._set_filter("" if event.key == "escape" else edit_text(self._table.filter, event))
        return True

    def on_paste(self, event: events.Paste) -> None:
        if self._typing:
            self._set_filter(self._table.filter + event.text.strip())
            self.redraw()

    def on_click(self, event: events.Click) -> None:
        column = self._table.heading_at(event.screen_x, event.screen_y) if self._table.region else None
        if column and column.order:
            self._table.reverse = column.title == self._table.sorted_by and not self._table.reverse
            self._table.sorted_by = column.title

    def action_open(self) -> None:
        if self.active is self.findings and self.findings.selected:
            open_evidence(self, self.findings.selected)

    def action_back(self) -> None:
        if self.zoomed or not self._table.show_all():
            super().action_back()

    def action_filter(self) -> None:
        self._typing, self.active = True, self._table
        self.zoomed = self.zoomed and self._table

    def action_sort(self, count: int) -> None:
        self._table.sort_by_next(count)

    def action_reverse(self) -> None:
        self._table.reverse = not self._table.reverse

    def _set_filter(self, text: str) -> None:
        self._table.filter = text[:_FILTER_LIMIT]
