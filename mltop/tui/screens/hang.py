"""A hang: the finding, and the ranks' last collectives side by side."""

from collections.abc import Callable, Sequence

from textual.geometry import Region

from mltop.model.finding import Finding
from mltop.model.snapshot import Snapshot
from mltop.tui.context import Context
from mltop.tui.screens.base import BaseScreen, TextScreen
from mltop.tui.widgets.sheet import Border, Sheet, inside, stacked, title
from mltop.views.findings import summary_lines
from mltop.views.hang_table import RULE, hang_lines
from mltop.views.lines import dim, plain


class HangScreen(TextScreen):
    BREADCRUMB = "Hang"
    KEYS = {"esc": "back", "↑↓": "scroll", "enter": "open the cause", "space": "pause"}

    def __init__(self, context: Context, finding: Finding, open_cause: Callable[[BaseScreen, Finding], None]) -> None:
        super().__init__(context)
        self._finding, self._open_cause, self._scrolled = finding, open_cause, False

    def headline_findings(self, snapshot: Snapshot) -> Sequence[Finding]:
        return ()

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        current = next((each for each in snapshot.findings if each.id == self._finding.id and each.hang), None)
        self._finding = finding = current or self._finding
        summary = [plain(" ") + line for line in summary_lines(finding, region.width - 2)][: region.height // 3]
        top, area = stacked(region, [len(summary), region.height - len(summary)])
        heading, *lines = (hang_lines(finding.hang, inside(area).width) if finding.hang else []) or [[]]
        if not self._scrolled:  # it opens with the rule above the first difference in the middle
            rule = next((at for at, line in enumerate(lines) if line and line[0][0].startswith(RULE)), len(lines))
            self._scrolled = self.pager.move(rule - inside(area).height // 2 + 1)
        sheet.write(top, summary)
        border = Border(title("Last collectives"), dim("" if current else "not at this moment"), focused=True)
        if all(lines):
            self.pager.show(sheet, area, border, lines, heading)
        else:  # several tables, each with its own heading
            self.pager.show(sheet, area, border, [heading, *lines])

    def action_open(self) -> None:
        self._open_cause(self, self._finding)
