"""One process: its phases, its peers, its ops and its stacks."""

from collections.abc import Sequence
from datetime import datetime
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.geometry import Region

from mltop.analysis.peers import odd_ranks
from mltop.analysis.rulebook import load_rulebook
from mltop.model.process import Process
from mltop.model.profile import Op, Profile
from mltop.model.snapshot import Snapshot
from mltop.outputs.bars import labelled_phase_bar, legend
from mltop.outputs.lines import Line, dim, join, join_fitting, plain, wrap
from mltop.outputs.op_table import OP_COLUMNS, describe_sampling
from mltop.outputs.process_rows import short_command
from mltop.outputs.process_table import STALE_PROFILE_S
from mltop.outputs.units import duration
from mltop.tui.screens.base import Context
from mltop.tui.screens.process_panels import (
    RANK_COLUMNS,
    describe_process,
    explain_no_profile,
    phase_lines,
    process_graphs,
)
from mltop.tui.screens.process_view import ProcessView
from mltop.tui.screens.stack_tree import TREE_COLUMNS, Call, TreeRow, tree_rows
from mltop.tui.widgets.graph import draw_graphs
from mltop.tui.widgets.sheet import Border, Sheet, inside, side_by_side, stacked, title
from mltop.tui.widgets.table import Pager, Table

_WIDE = 110
_HINT_LINES = 3
_SMALLEST_PHASES = 5


class ProcessScreen(ProcessView):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left_square_bracket", "peer(-1)"),
        Binding("right_square_bracket", "peer(1)"),
        Binding("f", "fold"),
    ]
    KEYS: ClassVar[Sequence[tuple[str, str]]] = [
        ("esc", "back"),
        ("[ ]", "rank"),
        ("tab", "panel"),
        ("1-4", "zoom"),
        ("f", "unfold"),
        ("space", "pause"),
        ("x", "export trace"),
        ("e", "environment"),
        ("k", "signal"),
    ]

    def __init__(self, context: Context, process: Process | None) -> None:
        """Without a process, it shows one of those that `--pid` stands for."""
        super().__init__(context)
        self._process = process
        self._exited = False
        self._seen: datetime | None = None
        self._peers: list[Process] = []
        self._phases = Pager()
        self._ranks: Table[Process] = Table(key=lambda each: each.key)
        self._ops: Table[Op] = Table(key=lambda op: (op.phase, op.name, op.site))
        self._calls: Table[TreeRow] = Table(key=lambda row: row.path)
        self.panels, self.active = (self._phases, self._ranks, self._ops, self._calls), self._ops
        self._opened: dict[tuple[Call, ...], bool] = {}
        self._folded = True

    def heading(self, snapshot: Snapshot, width: int) -> Line:
        if self._process is None:
            return super().heading(snapshot, width)
        state = "exited" if self._exited else "stopped" if self._process.state == "stopped" else ""
        badge = [(f" {state.upper()} ", "badge")] if state else []
        return join([[("› ", "dim"), (str(self._process.pid), "bold")], badge, plain(short_command(self._process))])

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        if (process := self._follow(snapshot)) is None:
            text = "Waiting for the process to appear. It may have exited, or --user or --gpu may hide it."
            sheet.box(region, Border(title("Process")), wrap(text, inside(region).width))
            return
        figures, region = stacked(region, [1, region.height - 1])
        about = describe_process(process, self._seen or snapshot.time)
        sheet.write(figures, [plain(" ") + join_fitting(about, region.width - 1)])
        if process.profile is None or (process.profile_detail and not self._exited):
            width = inside(region).width
            lines = wrap("It has exited. Esc goes back.", width) if self._exited else explain_no_profile(process, width)
            message, graphs = stacked(
                region, [height := min(len(lines) + 2, region.height), min(region.height - height, 20)]
            )
            sheet.box(message, Border(title("Where its time goes")), lines)
            draw_graphs(sheet, graphs, process_graphs(process, snapshot), self.context.playback.history)
            return
        graphs, places = self._arrange(region, process.profile)
        draw_graphs(sheet, graphs, process_graphs(process, snapshot), self.context.playback.history)
        self._draw_phases(sheet, places[0], process.profile)
        self._draw_ranks(sheet, places[1], process)
        self._draw_ops(sheet, places[2], process.profile)
        self._draw_calls(sheet, places[3], process.profile)

    def chosen_process(self) -> Process | None:
        return self._process

    def selection_moved(self) -> None:
        if self.active is self._ranks and self._ranks.region:
            self._process = self._ranks.selected or self._process
        self.redraw()

    def action_open(self) -> None:
        if self.active is self._calls and (row := self._calls.selected) and row.is_open is not None:
            self._opened[row.path] = not row.is_open
        self.redraw()

    def action_peer(self, count: int) -> None:
        if self._peers:
            position = self._peers.index(self._process) if self._process in self._peers else 0
            self._process = self._peers[(position + count) % len(self._peers)]
            self.redraw()

    def action_fold(self) -> None:
        self._folded = not self._folded
        self.redraw()

    def _follow(self, snapshot: Snapshot) -> Process | None:
        """Finds the process in this snapshot, or keeps its last figures, and has the feed sample it with its peers."""
        working = [each for each in snapshot.processes if each.role != "launcher"]
        attached = [each for each in working if each.pid in self.context.feed.attached]
        shown = self._process or min(odd_ranks(attached) or attached, key=_by_rank, default=None)
        if shown is None:
            return None
        # A worker stands for its trainer, and a launcher for its first rank.
        matches = (each for each in working if shown.key in (each.key, *(worker.key for worker in each.workers)))
        current = next(matches, None)
        if current is None and any(each.key == shown.key for each in snapshot.processes):
            current = min((each for each in working if each.ppid == shown.pid), key=_by_rank, default=None)
        self._process, self._exited = current or shown, current is None
        self._seen = snapshot.time if current else self._seen
        job = [each for each in working if each.job and each.job == self._process.job]
        together = {
            each.pid: each for each in job + (attached if current in attached else [current] if current else [])
        }
        self._peers = sorted(together.values(), key=_by_rank)
        self.context.feed.focus([each.key for each in self._peers])
        return self._process

    def _arrange(self, region: Region, profile: Profile) -> tuple[Region, list[Region]]:
        """The graphs' region, and each panel's."""
        if self.zoomed:
            return Region(), [region if panel is self.zoomed else Region() for panel in self.panels]
        wide, has_peers = region.width >= _WIDE, len(self._peers) > 1
        graphs = min(region.height // 5, 10) if region.height >= 28 else 0
        wanted = max(len(phase_lines(profile, 0)) + 2, 6, (len(self._peers) + 3) * (wide and has_peers))
        top = min(wanted, (region.height - graphs) * (2 if wide else 1) // (5 if wide else 3))
        top = top if top >= _SMALLEST_PHASES else 1
        graph_area, upper, lower = stacked(region, [graphs, top, region.height - graphs - top])
        phases, ranks = side_by_side(upper, 2) if wide and has_peers and top > 1 else (upper, Region())
        if wide:
            ops, calls = side_by_side(lower, 2)
        elif lower.height >= 10:
            ops, calls = stacked(lower, [lower.height // 2, lower.height - lower.height // 2])
        else:
            ops, calls = lower, Region()
        places = [phases, ranks, ops, calls]
        if not places[self.panels.index(self.active or self._ops)]:
            self.active = self._ops
        return graph_area, places

    def _draw_phases(self, sheet: Sheet, region: Region, profile: Profile) -> None:
        if region.height == 1:
            sheet.write(region, [plain(" ") + labelled_phase_bar(profile.phases, region.width - 2)])
            return
        stale: Line = [(f"{duration(profile.age_s)} old", "warning")] if profile.age_s > STALE_PROFILE_S else []
        border = Border(
            title(f"Where {profile.thread} spends its time", 1),
            top_right=stale or dim("host time, not kernel time"),
            bottom=dim(describe_sampling(profile)),
            focused=self.active is self._phases,
        )
        self._phases.show(sheet, region, border, phase_lines(profile, inside(region).width))

    def _draw_ranks(self, sheet: Sheet, region: Region, process: Process) -> None:
        self._ranks.update(self._peers, region, RANK_COLUMNS)
        self._ranks.select(process.key)
        heading = title("Ranks on this node" if process.job else "Attached processes", 2)
        shares = (each.profile.phases for each in self._peers if each.profile)
        border = Border(heading, bottom=legend(shares, region.width - 6), focused=self.active is self._ranks)
        self._ranks.draw(sheet, border, always_marked=True)

    def _draw_ops(self, sheet: Sheet, region: Region, profile: Profile) -> None:
        hint_height = _HINT_LINES + 2 if region.height >= 16 else 0
        table, hint_area = stacked(region, [region.height - hint_height, hint_height])
        self._ops.update(profile.ops, table, OP_COLUMNS)
        op = self._ops.selected
        hint = (load_rulebook().hint(op.rule) if op and op.rule else None) or ""
        self._ops.draw(
            sheet,
            Border(title("Operations", 3), bottom=[] if hint_height else dim(hint), focused=self.active is self._ops),
        )
        if op:
            width = inside(region).width
            rule = dim(f"rule {op.rule}" if op.rule else "no rule matches")
            sheet.box(hint_area, Border(plain(op.name), rule), wrap(op.site or "", width, "dim") + wrap(hint, width))

    def _draw_calls(self, sheet: Sheet, region: Region, profile: Profile) -> None:
        if region:
            self._calls.update(tree_rows(profile, self._opened, folded=self._folded), region, TREE_COLUMNS)
            note = dim("framework frames folded") if self._folded else []
            self._calls.draw(sheet, Border(title("Stacks", 4), note, focused=self.active is self._calls))


def _by_rank(process: Process) -> tuple[int, int]:
    return process.rank or 0, process.pid
