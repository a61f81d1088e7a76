"""The first screen with many hosts: the findings, where the ranks are, a heat map, the hosts and their traffic."""

import functools

from textual.geometry import Region

from mltop.model.process import ProcessKey
from mltop.model.snapshot import Snapshot
from mltop.tui.cluster.heat_map import HeatMap
from mltop.tui.cluster.host_list import HostList
from mltop.tui.context import Context
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.dashboard import Dashboard
from mltop.tui.screens.gpu import GpuScreen
from mltop.tui.screens.heights import cluster_heights
from mltop.tui.screens.network import NetworkScreen
from mltop.tui.screens.overview import OverviewScreen
from mltop.tui.screens.overview_graphs import overview_graphs
from mltop.tui.screens.process.followed import find_process
from mltop.tui.screens.process.screen import ProcessScreen
from mltop.tui.widgets.sheet import Sheet, inside
from mltop.tui.widgets.table import Table
from mltop.views.cluster.groups import GROUP_COLUMNS, GroupRow
from mltop.views.cluster.summary import ClusterSummary
from mltop.views.cluster.traffic import NO_RDMA_PEERS, TRAFFIC_COLUMNS, TrafficRow, describe_traffic
from mltop.views.lines import Line, dim, join, join_fitting, plain
from mltop.views.progress import join_parts

_GRAPHS = ("GPU UTIL", "SM", "CPU", "RDMA TX", "IP RX")
_NO_ROWS = [dim("No host has sent any.")]


class ClusterScreen(Dashboard):
    BINDINGS = [
        ("m", "figure(1)"),
        ("M", "figure(-1)"),
        ("r", "switch_map"),
        ("N", "zoom(5)"),
    ]
    KEYS = {
        "enter": "open",
        "m": "figure",
        "r": "ranks/GPUs",
        "1-5": "zoom",
        "/": "filter",
        ", .": "sort",
        "tab": "panel",
        "space": "pause",
    }

    def __init__(self, context: Context) -> None:
        self._hosts = HostList()
        super().__init__(context, self._hosts)
        self._map = HeatMap()
        self._groups: Table[GroupRow] = Table(key=lambda row: row.key)
        self._traffic: Table[TrafficRow] = Table(key=lambda row: row.name)
        self.panels = self.findings, self._groups, self._map, self._hosts, self._traffic
        self.joined = self._map, self._hosts

    def heading(self, snapshot: Snapshot, width: int) -> Line:
        summary = self.context.playback.summary
        return join_fitting(summary.heading, width) if summary else []

    def offers(self, key: str) -> bool:
        summary = self.context.playback.summary
        return super().offers(key) and (key != "r" or bool(summary and summary.gpus and summary.ranks))

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        summary, width = self.context.playback.summary, inside(region).width
        assert summary
        self._map.update(summary)
        graphs = [each for each in overview_graphs(snapshot) if each.title in _GRAPHS]
        rows = len(summary.hosts), len(summary.groups), len(summary.traffic)
        heights = functools.partial(cluster_heights, region.height, lambda most: self._map.height(width, most), rows)
        group_area, map_area, host_area, traffic_area = self.draw_frame(sheet, region, graphs, heights)
        if map_area:
            self._map.draw(sheet, map_area, focused=self.active is self._map)
        if host_area:
            self._hosts.show_hosts(sheet, host_area, self.border_of(self._hosts, "Hosts"), summary)
        if group_area:
            self._groups.update(summary.groups, group_area, GROUP_COLUMNS, kept=True)
            progress = join_parts(self._groups.selected.progress, width - 18) if self._groups.selected else []
            border = self.border_of(self._groups, "Where the ranks are")._replace(bottom=progress)
            self._groups.draw(sheet, border, empty=_NO_ROWS)
        self._draw_traffic(sheet, traffic_area, summary)

    def action_figure(self, count: int) -> None:
        self._map.next_figure(count)

    def action_switch_map(self) -> None:
        if not self._map.switch():
            self.warn("The map needs both GPUs and ranks for that.")

    def action_open(self) -> None:
        if self.active is self._map and (cell := self._map.selected):
            self._visit(cell.host, cell.key)
        elif self.active is self._hosts and (host := self._hosts.selected):
            self._visit(host.name)
        elif self.active is self._groups and (group := self._groups.selected) and group.first:
            self._visit(*group.first)
        elif self.active is self._traffic and (traffic := self._traffic.selected):
            self._visit(traffic.name, network=True)
        else:
            super().action_open()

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
            screen = NetworkScreen(context)
        elif isinstance(key, str):
            screen = GpuScreen(context, key)
        elif process := key and find_process(snapshot, key):
            screen = ProcessScreen(context, process)
        else:
            causes = [pid for finding in snapshot.findings if finding.host == host for pid in finding.pids]
            first_cause = next((each.key for each in snapshot.processes if each.pid in causes[:1]), None)
            screen = OverviewScreen(context, first_cause)
        self.open(screen)

    def _draw_traffic(self, sheet: Sheet, region: Region, summary: ClusterSummary) -> None:
        border, host = self.border_of(self._traffic, "Traffic"), summary.merged.host
        if region.height == 1:
            sheet.write(region, [join([plain(" ") + border.title, describe_traffic(host, region.width - 13)])])
        elif region:
            note = dim(NO_RDMA_PEERS) if host.rdma_tx_bytes_per_s is not None else []
            border = border._replace(top_right=describe_traffic(host, region.width - 20), bottom=note)
            self._traffic.update(summary.traffic, region, TRAFFIC_COLUMNS, kept=True)
            self._traffic.draw(sheet, border, empty=_NO_ROWS)
