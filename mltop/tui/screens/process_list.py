"""The overview's process panel: its filter, order and tree."""

import os
import pwd

from textual.geometry import Region

from mltop.model.history import History
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.tui.widgets.sheet import Border, Sheet, inside
from mltop.tui.widgets.table import SortedTable
from mltop.views.lines import Line, dim, plain, wrap
from mltop.views.notices import explain_no_process
from mltop.views.process_rows import ProcessRow, by_gpu, process_rows, short_command
from mltop.views.process_table import describe_owner, framework_title, process_columns
from mltop.views.progress import explain_no_progress, job_parts, join_parts
from mltop.views.serving import explain_no_metrics, server_of

_SCROLL_POSITION = 17  # its width in the border


class ProcessList(SortedTable[ProcessRow]):
    def __init__(self) -> None:
        super().__init__(key=lambda row: row.key)
        self.only_user: str | None = None
        self.tree = False

    def toggle_only_mine(self) -> None:
        self.only_user = None if self.only_user else _own_user()

    def show_all(self) -> bool:
        before, self.only_user = self.only_user, None
        return super().show_all() or bool(before)

    def build_rows(self, snapshot: Snapshot, room: int | None = None) -> list[ProcessRow]:
        orders = {column.title: column.order for column in process_columns(snapshot.time)}
        order = orders.get(self.sorted_by or "") or by_gpu
        shown = list(filter(self._passes, snapshot.processes)) if self.filter or self.only_user else snapshot.processes
        # Whoever sorts or filters is looking for one process, which must not hide in a fold.
        room = None if self.sorted_by or self.filter else room
        followed = self.selected.key if self.selected else None
        return process_rows(shown, order=order, reverse=self.reverse, workers=self.tree, room=room, followed=followed)

    def show_processes(
        self, sheet: Sheet, region: Region, border: Border, history: History, rows: list[ProcessRow], metrics_offer: str
    ) -> None:
        room, snapshot = inside(region), history.snapshots[-1]
        if len(rows) >= room.height and any(row.kind == "job" for row in rows):
            rows = self.build_rows(snapshot, room.height - 1)
        if rows and not self.rows and self.start_at is None:  # the border shows the selected job's progress
            me = _own_user()
            self.start_at = next((row.key for row in rows if row.process.user == me), None)
        self.update(rows, region, process_columns(snapshot.time))
        shares = (row.phases for row in rows[:200] if row.process.profile or row.kind != "process")
        border = self.annotate(border, shares, self.only_user and f"user {self.only_user}", "tree" if self.tree else "")
        reasons = ["No process matches. Esc shows all."] if snapshot.processes else explain_no_process(snapshot)
        empty = [line for reason in reasons for line in wrap(reason, room.width)]
        free = room.width - 2 - _SCROLL_POSITION * (len(rows) >= room.height)
        self.draw(sheet, border._replace(bottom=self._describe_selected(history, free, metrics_offer)), empty=empty)

    def _passes(self, process: Process) -> bool:
        if self.only_user not in (None, process.user):
            return False
        if not self.filter:
            return True
        parts = (str(process.pid), process.user, process.name, framework_title(process), describe_owner(process))
        return self.matches(*parts, *process.command)

    def _describe_selected(self, history: History, width: int, metrics_offer: str) -> Line:
        row = self.selected
        if row and (server := server_of(row.process, history.snapshots[-1].processes)):
            why = {6: dim("Enter shows why")} if explain_no_metrics(server, offer="") else {}
            return join_parts(job_parts(server, history, metrics_offer) | why, width)
        if row and row.process.profile_detail:
            return dim("Enter shows why it has no stacks")
        if row and (parts := job_parts(row.members, history)):
            return join_parts(parts, width)
        if row and explain_no_progress(row.members):
            return dim("Enter shows why its progress is unknown")
        return [] if row is None or self.layout.shows("COMMAND") else plain(short_command(row.process))


def _own_user() -> str:
    """Return the name of the user who started mltop, also through sudo."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = str(os.getuid())
    return os.environ.get("SUDO_USER", name)
