"""The cluster screen's table of hosts."""

from textual.geometry import Region

from mltop.tui.widgets.sheet import Border, Sheet, inside
from mltop.tui.widgets.table import SortedTable
from mltop.views.bars import legend
from mltop.views.cluster.hosts import HOST_COLUMNS, HostLayout, HostRow
from mltop.views.cluster.summary import ClusterSummary
from mltop.views.lines import dim, join, plain, width_of

_ORDERS = {column.title: column.order for column in HOST_COLUMNS}


class HostList(SortedTable[HostRow]):
    """The hosts, those in trouble first. The selection stays on the top row until the user moves it."""

    def __init__(self) -> None:
        super().__init__(key=lambda row: row.name)
        self._moved = False
        self._built_from: tuple[object, ...] = ()

    def move(self, count: int) -> bool:
        self._moved = True
        return super().move(count)

    def click(self, x: int, y: int) -> bool:
        self._moved = True
        return super().click(x, y)

    def show_hosts(self, sheet: Sheet, region: Region, border: Border, summary: ClusterSummary) -> None:
        room, heading = inside(region), join([border.title, *self.modes()])
        self.region = region
        if (wanted := (summary.hosts, room.width, self.filter, self.sorted_by, self.reverse)) != self._built_from:
            self._built_from = wanted
            self.update(self._build_rows(summary), region, HOST_COLUMNS, kept=True)
            self.layout = HostLayout(self.layout.columns, self.layout.gap, room.width)
            self.index = self.index if self._moved else 0
        if (selected := self.selected) is None:
            sheet.box(region, border._replace(title=heading), [plain("No host matches. Esc shows all.")])
            return
        key = legend((row.phases for row in self.rows[:200]), room.width - width_of(heading) - 5)
        remark = dim(selected.remark) if selected.host else []
        self.draw(sheet, border._replace(title=heading, top_right=key, bottom=remark), self.sorted_by)

    def _build_rows(self, summary: ClusterSummary) -> list[HostRow]:
        rows = [row for row in summary.hosts if self.matches(row.name, row.state, row.remark, row.ranks, row.commands)]
        if order := _ORDERS.get(self.sorted_by or ""):
            rows.sort(key=order)
        return rows[::-1] if self.reverse else rows
