"""The cluster screen's table of hosts."""

from textual.geometry import Region

from mltop.tui.widgets.sheet import Border, Sheet, inside
from mltop.tui.widgets.table import SortedTable
from mltop.views.cluster.hosts import HOST_COLUMNS, HostLayout, HostRow
from mltop.views.cluster.summary import ClusterSummary
from mltop.views.lines import dim, plain

_ORDERS = {column.title: column.order for column in HOST_COLUMNS}


class HostList(SortedTable[HostRow]):
    """The hosts, those in trouble first. The selection stays on the top row until the user moves it."""

    def __init__(self) -> None:
        super().__init__(key=lambda row: row.name)
        self._built_from: tuple[object, ...] = ()

    def show_hosts(self, sheet: Sheet, region: Region, border: Border, summary: ClusterSummary) -> None:
        self.region, room = region, inside(region)
        if (wanted := (summary.hosts, room.width, self.filter, self.sorted_by, self.reverse)) != self._built_from:
            self._built_from = wanted
            self.update(self._build_rows(summary), region, HOST_COLUMNS, kept=True)
            self.layout = HostLayout(self.layout.columns, self.layout.gap, room.width)
            self.index = self.index if self._moved else 0
        remark = dim(self.selected.remark) if self.selected and self.selected.host else []
        border = self.annotate(border, (row.phases for row in self.rows[:200]))._replace(bottom=remark)
        self.draw(sheet, border, empty=[plain("No host matches. Esc shows all.")])

    def _build_rows(self, summary: ClusterSummary) -> list[HostRow]:
        rows = [row for row in summary.hosts if self.matches(row.name, row.state, row.remark, row.ranks, row.commands)]
        if order := _ORDERS.get(self.sorted_by or ""):
            rows.sort(key=order)
        return rows[::-1] if self.reverse else rows
