"""The first screen: is anything wrong, how are the jobs doing, and how are the GPUs and the network."""

import functools
from collections.abc import Sequence

from textual.geometry import Region

from mltop.model.process import Process, ProcessKey
from mltop.model.snapshot import Snapshot
from mltop.tui.context import Context
from mltop.tui.screens.dashboard import Dashboard
from mltop.tui.screens.gpu import GpuScreen
from mltop.tui.screens.heights import overview_heights
from mltop.tui.screens.network import NetworkScreen
from mltop.tui.screens.overview_graphs import overview_graphs
from mltop.tui.screens.process.screen import ProcessScreen
from mltop.tui.screens.process_actions import ProcessActions
from mltop.tui.screens.process_list import ProcessList
from mltop.tui.widgets.sheet import Sheet, inside
from mltop.tui.widgets.table import Table
from mltop.views.gpu_table import GpuRow, gpu_columns, gpu_rows
from mltop.views.heading import describe_gpus, describe_host
from mltop.views.lines import Line, dim, join, join_fitting, plain, wrap
from mltop.views.link_table import link_columns, network_summary
from mltop.views.link_tree import LinkRow, link_rows, shown_links
from mltop.views.notices import explain_no_activity, explain_no_gpu
from mltop.views.rank_figures import first_to_show


class OverviewScreen(Dashboard, ProcessActions):
    BINDINGS = [
        ("u", "only_mine"),
        ("t,f5", "tree"),
        ("N", "network"),
    ]
    KEYS = {
        "esc": "cluster",
        "enter": "attach",
        "s": "server metrics",
        "N": "network",
        "/": "filter",
        "k": "signal",
        "space": "pause",
        "1-4": "zoom",
        "t": "tree",
        ", .": "sort",
        "u": "mine",
        "e": "environment",
        "x": "export trace",
    }

    def __init__(self, context: Context, start_at: ProcessKey | None = None) -> None:
        self._processes = ProcessList()
        self._processes.start_at = start_at
        super().__init__(context, self._processes)
        self._gpus: Table[GpuRow] = Table(key=lambda row: row.key)
        self._links: Table[LinkRow] = Table(key=lambda row: row.link.name)
        self.panels = self.findings, self._processes, self._gpus, self._links
        self.joined = self._processes, self._gpus

    def heading(self, snapshot: Snapshot, width: int) -> Line:
        return join_fitting(describe_host(snapshot), width)

    def offers(self, key: str) -> bool:
        if key == "esc":
            return bool(self.zoomed or self.context.host)
        return super().offers(key) and not (key in ("enter", "k") and self.active is self.findings)

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        gpus, rows = gpu_rows(snapshot.gpus), self._processes.build_rows(snapshot)
        links = link_rows(snapshot.links if self.zoomed is self._links else shown_links(snapshot.links))
        heights = functools.partial(overview_heights, region.height, len(gpus), len(rows) or 4, len(links))
        process_area, gpu_area, network_area = self.draw_frame(sheet, region, overview_graphs(snapshot), heights)
        self._draw_gpus(sheet, gpu_area, snapshot, gpus)
        if process_area:
            border = self.border_of(self._processes, "Processes")
            history, offer = self.context.playback.history, self.context.metrics_offer
            self._processes.show_processes(sheet, process_area, border, history, rows, offer)
        self._draw_network(sheet, network_area, snapshot, links)

    def chosen_process(self) -> Process | None:
        row = self._processes.selected
        return row.process if row and row.own_process and self.active is self._processes else None

    def selected_process(self) -> Process | None:
        return self._processes.selected.members[0] if self._processes.selected else None

    def on_screen_resume(self) -> None:
        if self.is_active:
            self.context.commands.focus(())

    def action_open(self) -> None:
        if self.active is self._gpus and (gpu := self._gpus.selected):
            self.open(GpuScreen(self.context, gpu.gpu.key))
        elif self.active is self._processes and (row := self._processes.selected):
            self.open(ProcessScreen(self.context, first_to_show(row.members)))
        elif self.active is self._links:
            self.action_network()
        else:
            super().action_open()

    def action_network(self) -> None:
        row = self._links.selected if self.active is self._links else None
        self.open(NetworkScreen(self.context, link=row.link.name if row else None))

    def action_only_mine(self) -> None:
        self._processes.toggle_only_mine()

    def action_tree(self) -> None:
        self._processes.tree = not self._processes.tree

    def _draw_gpus(self, sheet: Sheet, region: Region, snapshot: Snapshot, rows: list[GpuRow]) -> None:
        border = self.border_of(self._gpus, "GPUs")
        if region.height == 1:
            about = join(describe_gpus(snapshot)) if rows else dim(explain_no_gpu(snapshot))
            sheet.write(region, [join([plain(" ") + border.title, about])])
        elif not rows:
            sheet.box(region, border, wrap(explain_no_gpu(snapshot), inside(region).width))
        elif region:
            self._gpus.update(rows, region, gpu_columns(snapshot.gpus, self.context.playback.history))
            about = join_fitting(describe_gpus(snapshot), region.width - 18)
            self._gpus.draw(sheet, border._replace(top_right=about, bottom=dim(explain_no_activity(snapshot))))

    def _draw_network(self, sheet: Sheet, region: Region, snapshot: Snapshot, links: Sequence[LinkRow]) -> None:
        border = self.border_of(self._links, "Network")
        if region.height == 1:
            sheet.write(region, [join([plain(" ") + border.title, network_summary(snapshot, region.width - 13)])])
        elif region:
            rdma = snapshot.source("rdma")
            note = dim(rdma.detail or "") if rdma and self.zoomed else []
            self._links.update(links, region, link_columns(self.context.playback.history))
            border = border._replace(top_right=network_summary(snapshot, region.width - 20), bottom=note)
            self._links.draw(sheet, border, empty=[dim("No network interface is visible.")])
