"""The process screen: its keys and its panels."""

from collections.abc import Sequence

from msgspec.structs import replace
from textual.geometry import Region

from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.ending import Ending
from mltop.model.finding import Finding
from mltop.model.process import Process
from mltop.model.profile import Profile
from mltop.model.servers import serving_of
from mltop.model.snapshot import Snapshot
from mltop.model.units import duration, plural
from mltop.model.wait_words import summarize_wait
from mltop.tui.context import Context
from mltop.tui.screens.capture import ask_to_capture, capture_badge
from mltop.tui.screens.network import NetworkScreen
from mltop.tui.screens.process.calls import merge_stacks
from mltop.tui.screens.process.ending import draw_ending
from mltop.tui.screens.process.figures import (
    RANK_COLUMNS,
    describe_process,
    describe_progress,
    describe_server,
    explain_no_profile,
    phase_lines,
    process_graphs,
)
from mltop.tui.screens.process.flame import Flame
from mltop.tui.screens.process.followed import FollowedProcess
from mltop.tui.screens.process.layout import arrange
from mltop.tui.screens.process.native import NativeControl
from mltop.tui.screens.process.ops import OpList
from mltop.tui.screens.process.timeline import draw_timeline
from mltop.tui.screens.process.tree import StackTree
from mltop.tui.screens.process_actions import ProcessActions
from mltop.tui.widgets.graph import draw_graphs
from mltop.tui.widgets.headline import headline
from mltop.tui.widgets.sheet import Border, Sheet, inside, stacked, title
from mltop.tui.widgets.table import Pager, Table
from mltop.views.bars import labelled_phase_bar, legend
from mltop.views.lines import Line, dim, join, join_fitting, plain, text_of, wrap
from mltop.views.notices import find_notices
from mltop.views.op_table import describe_sampling
from mltop.views.process_rows import short_command
from mltop.views.process_table import STALE_PROFILE_S
from mltop.views.progress import progress_lines
from mltop.views.serving import server_lines, server_of
from mltop.views.thread_tables import thread_lines

WINDOWS_S = (10, 30, 120)
_ROOM_FOR_SETTINGS = 26  # lines


class ProcessScreen(ProcessActions):
    BINDINGS = [
        ("left_square_bracket", "peer(-1)"),
        ("right_square_bracket", "peer(1)"),
        ("f", "fold"),
        ("T", "zoom(6)"),
        ("7,S", "zoom(7)"),
        ("w", "window"),
        ("n", "native"),
        ("c", "capture"),
        ("N", "network"),
    ]
    KEYS = {
        "esc": "back",
        "s": "server metrics",
        "[ ]": "rank",
        "5": "flame",
        "S": "settings",
        "T": "threads",
        "c": "capture",
        "C": "last capture",
        "n": "native",
        "w": "window",
        "N": "network",
        "tab": "panel",
        "1-7": "zoom",
        "f": "unfold",
        "space": "pause",
        "x": "export trace",
        "e": "environment",
        "k": "signal",
    }

    def __init__(self, context: Context, process: Process | None, *, site: str | None = None) -> None:
        """Open on the process, with the largest op at `site` selected."""
        super().__init__(context)
        self._followed = FollowedProcess(process)
        self._native = NativeControl(self)
        self._offer_native = process is None and context.settings.native  # once the process has appeared
        self._phases, self._threads, self._settings = Pager(), Pager(), Pager()
        self._ranks: Table[Process] = Table(key=lambda each: each.key)
        ops = process.profile.ops if site and process and process.profile else ()
        self._ops = OpList(load_ruleset(context.settings.rule_files), next((op for op in ops if op.site == site), None))
        self._tree, self._flame = StackTree(), Flame()
        self.panels = self._phases, self._ranks, self._ops, self._tree, self._flame, self._threads, self._settings
        self.active: Pager | None = self._ops
        self._folded = True
        self._window_s = WINDOWS_S[0]

    def heading(self, snapshot: Snapshot, width: int) -> Line:
        if (process := self._followed.process) is None:
            return super().heading(snapshot, width)
        state = self._followed.missing_reason or ("stopped" if process.state == "stopped" else "")
        badge = [(f" {state.upper()} ", "badge")] if state else self._native.badge(process)
        trainer = self._followed.trainer
        path = dim(f"› {trainer.pid} › worker ") if trainer and trainer.pid != process.pid else dim("› ")
        return join(
            [[*path, (str(process.pid), "bold")], capture_badge(self, process), badge, plain(short_command(process))]
        )

    def headline_findings(self, snapshot: Snapshot) -> Sequence[Finding]:
        """Return the findings about its own job, and then those about the host. Other jobs' are left out."""
        followed = self._followed
        followed.follow(self.context.playback.history, self.context.commands.attached, self.context.settings.pids)
        own = [each for each in snapshot.findings if followed.is_affected_by(each, snapshot)]
        return own + [each for each in snapshot.findings if not (each in own or each.pids or each.ending)]

    def hides(self, ending: Ending) -> bool:
        asked = self.context.settings.pids
        return bool(asked) and not self._followed.is_own(ending, asked)

    def headline_lines(self, snapshot: Snapshot, width: int, height: int) -> list[Line]:
        shown, ended = self.headline_findings(snapshot), self._ending_finding(snapshot)
        own, others = (
            [each for each in shown if each is not ended],
            [each for each in snapshot.without_endings(self.hides).findings if each not in shown],
        )
        if own:
            return headline(own + others, find_notices(snapshot), width, height)
        if self._followed.ending or self._followed.exited or not self._followed.process:
            return headline((), (), width, otherwise=f"Other jobs: {plural(len(others), 'finding')}") if others else []
        elsewhere = f" Other jobs: {plural(len(others), 'finding')}" if others else ""
        return headline((), (), width, otherwise=f"No finding about this job so far.{elsewhere}")

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        followed, commands = self._followed, self.context.commands
        if followed.ending:
            finding = self._ending_finding(snapshot)
            region = draw_ending(sheet, region, followed.ending, finding, alone=followed.process is None)
        if (process := followed.process) is None:
            text = "Waiting for the process to appear. It may have exited, or --user or --gpu may hide it."
            text = "mltop has no figures from before its end." if followed.ending else text
            sheet.box(region, Border(title("Process")), wrap(text, inside(region).width))
            return
        commands.focus([each.key for each in followed.peers])
        commands.set_window(self._window_s)
        about = describe_process(process, followed.seen or snapshot.time)
        if followed.exited and process.progress:
            process = replace(process, progress=replace(process.progress, eta_s=None))
        progress = describe_progress(process, followed.history, region.width - 2)
        lines = [join_fitting([dim("Last seen with:") if followed.exited else [], *about], region.width - 1)]
        lines += progress[: 2 if region.height >= _ROOM_FOR_SETTINGS else 1]
        server, offer = server_of(process, followed.history.snapshots[-1].processes), self.context.metrics_offer
        lines += describe_server(server, region.width - 2, offer)
        at_rest = (load := serving_of(server)) and not (load.has_requests or load.unanswered_s)  # so it has to wait
        if process.wait and process.wait.prevails and not (followed.exited or at_rest):
            lines += wrap(summarize_wait(process.wait), region.width - 2)[:2]
        figures, region = stacked(region, [len(lines), region.height - len(lines)])
        sheet.write(figures, [plain(" ") + (dim(text_of(line)) if followed.exited else line) for line in lines])
        if self._offer_native:
            self._offer_native = False
            self.call_later(self.action_native)
        profile = self._native.profile(process) or process.profile
        if self.zoomed is self._settings:
            border = self.border_of(self._settings, "Progress and settings")._replace(top_right=[])
            width = inside(region).width
            lines = server_lines(server, width, offer) if server else progress_lines(process, width)
            self._settings.show(sheet, region, border, lines)
        elif profile is None or (process.profile_detail and not followed.exited):
            self._draw_without_stacks(sheet, region, process)
        else:
            self._draw_profile(sheet, region, process, profile)

    def is_live(self) -> bool:
        return not (self._followed.process and self._native.profile(self._followed.process))

    def chosen_process(self) -> Process | None:
        return self._followed.process

    def offers(self, key: str) -> bool:
        if key in ("k", "e", "n", "c") and self._followed.exited:
            return False
        if key == "C":
            return bool(self.context.captures.result or self.context.captures.failure)
        return super().offers(key) and (key != "[ ]" or len(self._followed.peers) > 1)

    def selection_moved(self) -> None:
        if self.active is self._ranks and self._ranks.region:
            self._followed.process = self._ranks.selected or self._followed.process

    def on_unmount(self) -> None:
        self.context.commands.set_window(WINDOWS_S[0])

    def action_network(self) -> None:
        self.open(NetworkScreen(self.context, process=self._followed.trainer or self._followed.process))

    def action_open(self) -> None:
        process, op = self._followed.process, self._ops.selected
        if self.active is self._tree:
            self._tree.toggle()
        elif self.active is self._flame:
            self._flame.zoom_in()
        elif self.active is self._ops and process and op and op.phase == "data":
            loaders = (each for each in process.workers if each.profile)
            self._followed.process = max(loaders, key=lambda each: each.cpu_pct or 0, default=process)

    def action_back(self) -> None:
        if self.active is self._flame and self._flame.zoom_out():
            return
        if not self.zoomed and self._followed.process is not self._followed.trainer:
            self._followed.process = self._followed.trainer
        else:
            super().action_back()

    def action_peer(self, count: int) -> None:
        self._followed.step(count)

    def action_fold(self) -> None:
        self._folded = not self._folded

    def action_window(self) -> None:
        if self.allows("w"):
            self._window_s = WINDOWS_S[(WINDOWS_S.index(self._window_s) + 1) % len(WINDOWS_S)]
            self.show_message(f"Shares cover the last {duration(self._window_s)} from the next snapshot on.")

    def action_native(self) -> None:
        if self.allows("n") and self._followed.process and not self._followed.exited:
            self._native.toggle(self._followed.process)

    def action_capture(self) -> None:
        if self.allows("c") and self._followed.process and not self._followed.exited:
            ask_to_capture(self, self._followed.process)

    def border_of(self, panel: Pager, name: str) -> Border:
        age = [] if panel in (self._phases, self._ranks) else self.context.details_age
        return super().border_of(panel, name)._replace(top_right=age)

    def _ending_finding(self, snapshot: Snapshot) -> Finding | None:
        ending = self._followed.ending
        return next(
            (each for each in snapshot.findings if ending and each.ending and each.ending.id == ending.id), None
        )

    def _draw_without_stacks(self, sheet: Sheet, region: Region, process: Process) -> None:
        width, history = inside(region).width, self._followed.history
        missing = self._followed.missing_reason
        reason = wrap(f"It has {missing}. Esc goes back.", width) if missing else explain_no_profile(process, width)
        top = min(len(reason) + 2, region.height)
        graphs = min((region.height - top) // 3, 12) if region.height >= 26 else 0
        message, graph_area, threads = stacked(region, [top, graphs, region.height - top - graphs])
        sheet.box(message, Border(title("Where its time goes")), reason)
        draw_graphs(sheet, graph_area, process_graphs(process, history), history)
        if process.profile_state != "pending":
            self.active, self.zoomed = self._threads, None
        self._threads.show(sheet, threads, self.border_of(self._threads, "Threads"), thread_lines(process, width))

    def _draw_profile(self, sheet: Sheet, region: Region, process: Process, profile: Profile) -> None:
        history, trainer = self._followed.history, self._followed.trainer or process
        loaders = [each for each in trainer.workers if each.role == "loader"]
        ranks = [each for peer in self._followed.peers for each in (peer, *(loaders if peer is trainer else ()))]
        if self.zoomed:
            graphs, timeline, areas = Region(), Region(), self.zoomed_regions(region)[:-1]
        else:
            graphs, timeline, *areas = arrange(region, len(phase_lines(profile, 0)), len(ranks))
            if self.active is self._settings or not areas[self.panels.index(self.active or self._ops)]:
                self.active = self._ops
        phases, rank_area, ops, tree, flame, threads = areas

        draw_graphs(sheet, graphs, process_graphs(process, history), history)
        draw_timeline(sheet, timeline, history, process.key, self._window_s)
        self._draw_phases(sheet, phases, profile)
        self._draw_ranks(sheet, rank_area, ranks, process)
        self._ops.show_ops(sheet, ops, self.border_of(self._ops, "Operations"), process, profile)
        if tree or flame:
            calls = merge_stacks(profile, folded=self._folded)
            note = dim("framework frames folded") if self._folded else []
            border = self.border_of(self._tree, "Stacks")
            self._tree.show_calls(sheet, tree, border._replace(top_right=border.top_right or note), calls)
            self._flame.show_calls(sheet, flame, self.border_of(self._flame, "Flame graph"), calls)
        if threads:
            lines = thread_lines(process, inside(threads).width)
            self._threads.show(sheet, threads, self.border_of(self._threads, "Threads"), lines)

    def _draw_phases(self, sheet: Sheet, region: Region, profile: Profile) -> None:
        if region.height == 1:
            sheet.write(region, [plain(" ") + labelled_phase_bar(profile.phases, region.width - 2)])
            return
        stale: Line = [(f"{duration(profile.age_s)} old", "warning")] if profile.age_s > STALE_PROFILE_S else []
        border = self.border_of(self._phases, f"Where {profile.thread} spends its time")
        border = border._replace(
            top_right=stale or dim("host time, not kernel time"), bottom=dim(describe_sampling(profile))
        )
        self._phases.show(sheet, region, border, phase_lines(profile, inside(region).width))

    def _draw_ranks(self, sheet: Sheet, region: Region, ranks: list[Process], process: Process) -> None:
        self._ranks.update(ranks, region, RANK_COLUMNS)
        self._ranks.select(process.key)
        name = "Ranks on this node" if any(each.job and not each.server for each in ranks) else "Processes and workers"
        key = legend((each.profile.phases for each in ranks if each.profile), region.width - 6)
        self._ranks.draw(sheet, self.border_of(self._ranks, name)._replace(bottom=key), always_marked=True)
