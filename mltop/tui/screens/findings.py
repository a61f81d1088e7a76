"""The screen of all findings, which `F` opens from any other."""

from collections.abc import Sequence

from textual.geometry import Region

from mltop.model.finding import Finding
from mltop.model.snapshot import Snapshot
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.evidence import open_evidence
from mltop.tui.screens.finding_list import FindingList
from mltop.tui.widgets.sheet import Border, Sheet, title


class FindingsScreen(BaseScreen):
    BINDINGS = [("F", "back")]
    BREADCRUMB = "Findings"
    KEYS = {
        "esc": "back",
        "↑↓": "select",
        "enter": "evidence",
        "space": "pause",
    }

    def __init__(self, below: BaseScreen) -> None:
        """Open on the finding that the screen below shows."""
        super().__init__(below.context)
        self._list = self.active = FindingList(below.hides)
        self.panels = (self._list,)
        if snapshot := self.context.playback.snapshot:
            self._list.update(self.context.playback.history, follow=False)
            self._list.select(next(iter(below.headline_findings(snapshot)), None))

    def headline_findings(self, snapshot: Snapshot) -> Sequence[Finding]:
        return ()

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        self._list.update(self.context.playback.history, follow=True)
        self._list.draw(sheet, region, Border(title("Findings"), focused=True))

    def action_open(self) -> None:
        if self._list.selected:
            open_evidence(self, self._list.selected)

    def action_zoom(self, number: int) -> None:
        """Do nothing: its one panel already fills the screen."""
