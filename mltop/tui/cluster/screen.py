"""The first screen with many hosts: a heat map, the hosts, where the ranks are, traffic and findings."""

from collections.abc import Sequence
from typing import Any, ClassVar

from textual.binding import Binding, BindingType
from textual.geometry import Region

from mltop.model.finding import Finding
from mltop.model.process import ProcessKey
from mltop.model.snapshot import Snapshot
from mltop.tui.cluster.heat_map import HeatMap
from mltop.tui.cluster.host_list import HostList
from mltop.tui.cluster.layout import Heights, share_height
from mltop.tui.context import Context
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.dashboard import Dashboard
from mltop.tui.screens.evidence import open_evidence
from mltop.tui.screens.finding_list import FindingList
from mltop.tui.screens.gpu import GpuScreen
from mltop.tui.screens.network import NetworkScreen
from mltop.tui.screens.overview import OverviewScreen
from mltop.tui.screens.overview_graphs import overview_graphs
from mltop.tui.screens.process.followed import find_process
from mltop.tui.screens.process.screen import ProcessScreen
from mltop.tui.widgets.graph import draw_graphs
from mltop.tui.widgets.sheet import Border, Sheet, inside, stacked, title
from mltop.tui.widgets.table import Pager, Table
from mltop.views.cluster.groups import GROUP_COLUMNS, GroupRow
from mltop.views.cluster.summary import ClusterSummary
from mltop.views.cluster.traffic import NO_RDMA_PEERS, TRAFFIC_COLUMNS, TrafficRow, describe_traffic
from mltop.views.columns import Column
from mltop.views.lines import Line, dim, join, join_fitting, plain

_GRAPHS = ("GPU UTIL", "SM", "CPU", "RDMA TX", "IP RX")


class ClusterScreen(Dashboard):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("m", "figure(1)"),
        Binding("M", "figure(-1)"),
        Binding("r", "switch_map"),
        Binding("5", "zoom(5)"),
        Binding("N", "zoom(4)"),
    ]
    KEYS: ClassVar[Sequence[tuple[str, str]]] = [
        ("enter", "open"),
        ("m", "figure"),
        ("r", "ranks/GPUs"),
        ("1-5", "zoom"),
        ("/", "filter"),
        (", .", "sort"),
        ("tab", "panel"),
        ("space", "pause"),
    ]

    def __init__(self, context: Context) -> None:
        self._hosts = HostList()
        super().__init__(context, self._hosts)
        self._map, self._findings = HeatMap(), FindingList()
        self._groups: Table[GroupRow] = Table(key=lambda row: row.key)
        self._traffic: Table[TrafficRow] = Table(key=lambda row: row.name)
        self.panels = self._map, self._hosts, self._groups, self._traffic, self._findings
        self.active: Pager | None = self._hosts
        self._widths: dict[Pager, int] = {}

    def heading(self, snapshot: Snapshot, width: int) -> Line:
        summary = self.context.playback.summary
        return join_fitting(summary.heading, width) if summary else []

    def headline_findings(self, snapshot: Snapshot) -> Sequence[Finding]:
        return () if self.zoomed in (None, self._findings) else snapshot.findings

    def offers(self, key: str) -> bool:
        summary = self.context.playback.summary
        return super().offers(key) and (key != "r" or bool(summary and summary.gpus and summary.ranks))

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        summary, history, width = self.context.playback.summary, self.context.playback.history, inside(region).width
        assert summary
        self._map.update(summary)
        self._findings.update(history, follow=self.active is self._findings)
        wanted = self._findings.wanted(region.width)
        if self.zoomed:
            heights = Heights(0, *(region.height * (panel is self.zoomed) for panel in self.panels))
        else:
            rows = len(summary.hosts), len(summary.groups), len(summary.traffic)
            heights = share_height(region.height, lambda most: self._map.height(width, most), rows, wanted)
            if heights[1 + self.panels.index(self.active or self._hosts)] < 3:
                self.active = self._hosts
        graphs, map_area, host_area, group_area, traffic_area, finding_area = stacked(region, heights)
        draw_graphs(sheet, graphs, [each for each in overview_graphs(snapshot) if each.title in _GRAPHS], history)
        if map_area:
            self._map.draw(sheet, map_area, 1, focused=self.active is self._map)
        if host_area:
            self._hosts.show_hosts(sheet, host_area, summary, 2, focused=self.active is self._hosts)
        border = Border(title("Where the ranks are", 3))
        self._draw_table(sheet, group_area, self._groups, border, summary.groups, GROUP_COLUMNS)
        self._draw_traffic(sheet, traffic_area, summary)
        border = Border(title("Findings", 5), focused=self.active is self._findings)
        self._findings.draw_fitting(sheet, finding_area, border, wanted, zoomed=bool(self.zoomed))

    def action_figure(self, count: int) -> None:
        self._map.next_figure(count)
        self.redraw()

    def action_switch_map(self) -> None:
        if self._map.switch():
            self.redraw()
        else:
            self.warn("The map needs both GPUs and ranks for that.")

    def action_move(self, count: int) -> None:
        """The arrows run on between the map and the hosts."""
        if self.active and not self.active.move(count):
            if self.active is self._hosts and count == -1 and self._map.region:
                self.active = self._map
            elif self.active is self._map and count == 1 and self._hosts.region:
                self.active = self._hosts
        self.redraw()

    def action_step(self, count: int) -> None:
        if self.active is self._map:
            self._map.move_sideways(count)
            self.redraw()
        else:
            super().action_step(count)

    def action_open(self) -> None:
        if self.active is self._map and (cell := self._map.selected):
            self._visit(cell.host, cell.key)
        elif self.active is self._hosts and (host := self._hosts.selected):
            self._visit(host.name)
        elif self.active is self._groups and (group := self._groups.selected) and group.first:
            self._visit(*group.first)
        elif self.active is self._traffic and (traffic := self._traffic.selected):
            self._visit(traffic.name, network=True)
        elif self.active is self._findings and self._findings.selected:
            open_evidence(self, self._findings.selected)

    def action_export(self) -> None:
        self.warn("Open a host to export its history. For all hosts, use mltop record and mltop export.")

    def _visit(self, host: str, key: str | ProcessKey | None = None, *, network: bool = False) -> None:
        context = self.context.visit(host)
        snapshot, outage = context.playback.snapshot, context.playback.outage
        if snapshot is None or not (snapshot.reached or snapshot.gpus or snapshot.processes):
            self.warn(outage.text if outage else f"{host} has sent nothing.")
            return
        screen: BaseScreen
        if network:
            screen = NetworkScreen(context, ProcessScreen)
        elif isinstance(key, str):
            screen = GpuScreen(context, key)
        elif process := key and find_process(snapshot, key):
            screen = ProcessScreen(context, process)
        else:
            causes = [pid for finding in snapshot.findings if finding.host == host for pid in finding.pids][:1]
            screen = OverviewScreen(
                context, next((each.key for each in snapshot.processes if each.pid in causes), None)
            )
        self.open(screen)

    def _draw_table(
        self,
        sheet: Sheet,
        region: Region,
        table: Table[Any],
        border: Border,
        rows: Sequence[Any],
        columns: Sequence[Column[Any]],
    ) -> None:
        table.region, border = region, border._replace(focused=self.active is table)
        # Laying out reads every row, which a key need not wait for.
        if region and (rows is not table.rows or region.width != self._widths.get(table)):
            self._widths[table] = region.width
            table.update(rows, region, columns, kept=True)
        if region and rows:
            table.draw(sheet, border)
        else:
            sheet.box(region, border, [dim("No host has sent any.")])

    def _draw_traffic(self, sheet: Sheet, region: Region, summary: ClusterSummary) -> None:
        heading, host = title("Traffic", 4), summary.merged.host
        if region.height == 1:
            sheet.write(region, [join([plain(" ") + heading, describe_traffic(host, region.width - 13)])])
            return
        note = dim(NO_RDMA_PEERS) if host.rdma_tx_bytes_per_s is not None else []
        border = Border(heading, describe_traffic(host, region.width - 20), note)
        self._draw_table(sheet, region, self._traffic, border, summary.traffic, TRAFFIC_COLUMNS)
