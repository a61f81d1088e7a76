"""The network: every link, each job's traffic, and the details and collectives of what is selected."""

from collections.abc import Sequence

from textual.geometry import Region

from mltop.model.link import Link
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.model.units import byte_rate
from mltop.tui.context import Context
from mltop.tui.screens.heights import TABLE_FRAME
from mltop.tui.screens.process_actions import ProcessActions
from mltop.tui.widgets.graph import Graph, draw_graphs
from mltop.tui.widgets.sheet import Sheet, inside, side_by_side, stacked
from mltop.tui.widgets.table import Pager, Table
from mltop.views.collective_table import collective_lines, layout_text
from mltop.views.job_facts import job_lines
from mltop.views.job_table import JOB_COLUMNS, JobRow, job_rows, job_title
from mltop.views.lines import dim, plain, wrap
from mltop.views.link_facts import link_lines
from mltop.views.link_table import link_columns, link_figure, network_summary
from mltop.views.link_tree import LinkRow, link_rows

_DETAIL_HEIGHT, _SMALLEST_DETAIL = 14, 6
_SMALLEST_GRAPHS, _TALLEST_GRAPHS = 5, 12
_SMALLEST_CALLS, _TALL = 4, 22
_BOTH_DETAILS_WIDTH = 120
_NO_CALLS = "None are known. mltop reads those of PyTorch's ranks, while it samples their stacks."


class NetworkScreen(ProcessActions):
    BREADCRUMB = "Network"
    KEYS = {
        "esc": "back",
        "tab": "panel",
        "enter": "open",
        "1-4": "zoom",
        "5": "collectives",
        "space": "pause",
    }

    def __init__(
        self, context: Context, *, link: str | None = None, process: Process | None = None, nccl: bool = False
    ) -> None:
        """Open on the `link` or the `process`, or else on the link with the worst trouble.

        Where only one fits, a job's collectives are shown in place of its details, unless `nccl` asks for those.
        """
        super().__init__(context)
        self._links: Table[LinkRow] = Table(key=lambda row: row.link.name)
        self._jobs: Table[JobRow] = Table(key=lambda row: row.key)
        self._about_link, self._about_job, self._collectives = Pager(), Pager(), Pager()
        self.panels = self._links, self._jobs, self._about_link, self._about_job, self._collectives
        self._details_first = nccl
        self.joined = self._links, self._jobs
        self.active: Pager | None = self._links
        if snapshot := context.playback.snapshot:
            self._links.rows, self._jobs.rows = link_rows(snapshot.links), job_rows(snapshot)
            self._links.select(link or _most_troubled(snapshot.links))
            for row in (row for row in self._jobs.rows if process and row.members[0].key == process.key):
                self._jobs.select(row.key)
                self.active = self._jobs

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        links, jobs, history = link_rows(snapshot.links), job_rows(snapshot), self.context.playback.history
        self._jobs.update(jobs, Region(), JOB_COLUMNS)  # the selected job decides the heights
        ranks = self._jobs.selected.members if self._jobs.selected else ()
        calls = collective_lines(ranks, inside(region).width) if ranks else []
        graphs, areas = self._arrange(region, len(links), len(jobs), len(calls))
        link_area, job_area, about_link, about_job, call_area = areas
        keeps_details = call_area or self._details_first or self.active is self._about_job
        if not keeps_details and about_job.width == region.width and any(each.groups for each in ranks):
            about_job, call_area = call_area, about_job
        self._links.update(links, link_area, link_columns(history))
        self._jobs.update(jobs, job_area, JOB_COLUMNS)
        link, job = self._links.selected.link if self._links.selected else None, self._jobs.selected
        draw_graphs(sheet, graphs, _graphs(snapshot, link), history)

        border = self.border_of(self._links, "Links")._replace(top_right=network_summary(snapshot, region.width - 18))
        if link:
            rdma = snapshot.source("rdma")
            self._links.draw(sheet, border._replace(bottom=dim(rdma.detail or "") if rdma else []), always_marked=True)
            lines = link_lines(link, inside(about_link).width) if about_link else []
            self._about_link.show(sheet, about_link, self.border_of(self._about_link, f"Link {link.name}"), lines)
        else:
            sheet.box(link_area or about_link, border, [dim("No network interface is visible.")])
        if job:
            self._jobs.draw(sheet, self.border_of(self._jobs, "Jobs"), always_marked=True)
            lines = job_lines(job, inside(about_job).width) if about_job else []
            self._about_job.show(sheet, about_job, self.border_of(self._about_job, _name(job)), lines)
        else:
            reason = wrap(_explain_no_job(snapshot), inside(job_area or about_job).width, "dim")
            sheet.box(job_area or about_job, self.border_of(self._jobs, "Jobs"), reason)
        border = self.border_of(self._collectives, f"Collectives of {job_title(job)}" if job else "Collectives")
        border = border._replace(top_right=plain(layout_text(ranks)), bottom=self.context.details_age)
        self._collectives.show(sheet, call_area, border, calls or wrap(_NO_CALLS, inside(region).width, "dim"))

    def chosen_process(self) -> Process | None:
        row = self._jobs.selected
        return row.members[0] if row and len(row.members) == 1 and self._on_jobs else None

    def enter_panel(self, panel: Pager) -> None:
        if panel is self._links or self._jobs.rows:
            self.active = panel

    def action_open(self) -> None:
        from mltop.tui.screens.process.screen import ProcessScreen  # which imports this screen

        if self.active is self._collectives:
            self.action_zoom(len(self.panels))
        elif process := self.chosen_process():
            self.open(ProcessScreen(self.context, process))
        else:
            self.action_zoom(self.panels.index(self._about_job if self._on_jobs else self._about_link) + 1)

    def action_back(self) -> None:
        if self.zoomed and self.zoomed not in self.joined:
            self.active = self._jobs if self._on_jobs else self._links
        super().action_back()

    @property
    def _on_jobs(self) -> bool:
        return self.active in (self._jobs, self._about_job, self._collectives)

    def _arrange(self, region: Region, link_count: int, job_count: int, call_lines: int) -> tuple[Region, list[Region]]:
        """Return the graphs' region, and each panel's."""
        if self.zoomed:
            return Region(), self.zoomed_regions(region)
        links, jobs = max(link_count, 1) + TABLE_FRAME, max(job_count, 1) + TABLE_FRAME
        # The collectives take what the tables leave, and a part of a tall screen in any case.
        calls = max(region.height - links - jobs - _SMALLEST_DETAIL, min(region.height - _TALL, region.height // 4))
        calls = min(call_lines + 2, calls, region.height // 2) if call_lines and calls >= _SMALLEST_CALLS else 0
        region, call_area = stacked(region, [region.height - calls, calls])
        room = region.height - (_SMALLEST_DETAIL if region.height >= 16 or calls else 0)
        if links + jobs > room:  # the table in use gets the larger part
            share = room * (1 if self._on_jobs else 2) // 3
            links = min(links, max(share, room - jobs, TABLE_FRAME + 1))
            jobs = min(jobs, room - links)
        spare = region.height - links - jobs
        graphs = min(spare - _DETAIL_HEIGHT, _TALLEST_GRAPHS)
        if graphs < _SMALLEST_GRAPHS:
            graphs = _SMALLEST_GRAPHS if spare >= _SMALLEST_GRAPHS + 8 else 0
        top, link_area, job_area, details = stacked(region, [graphs, links, jobs, spare - graphs])
        if job_count and region.width >= _BOTH_DETAILS_WIDTH:
            return top, [link_area, job_area, *side_by_side(details, 2), call_area]
        about = [Region(), details] if self._on_jobs and job_count else [details, Region()]
        return top, [link_area, job_area, *about, call_area]


def _name(row: JobRow) -> str:
    return f"{'Job of' if row.is_job and len(row.job.pids) > 1 else 'PID'} {job_title(row)}"


def _most_troubled(links: Sequence[Link]) -> str | None:
    for severity in ("critical", "warning"):
        for link in links:
            if link.troubles and link.troubles[0].severity == severity:
                return link.name
    return None


def _graphs(snapshot: Snapshot, link: Link | None) -> list[Graph]:
    graphs = []
    if link:
        limit = link.speed_bits_per_s and link.speed_bits_per_s / 8
        for way in ("rx", "tx"):
            figure = link_figure(link.name, f"{way}_bytes_per_s")
            graphs.append(Graph(f"{link.name} {way.upper()}", figure, byte_rate, "traffic", limit, 1e6))
    if any(each.rdma for each in snapshot.links):
        graphs.append(Graph("Host RDMA TX", lambda now: now.host.rdma_tx_bytes_per_s, byte_rate, "accent", floor=1e9))
    return [*graphs, Graph("Host IP RX", lambda now: now.host.network_rx_bytes_per_s, byte_rate, "accent", floor=1e6)]


def _explain_no_job(snapshot: Snapshot) -> str:
    hidden = next((process.tcp_detail for process in snapshot.processes if process.tcp_detail), None)
    return f"No ML process is seen to use the network. {hidden or ''}"
