"""A process's environment, read on demand and never kept in a snapshot."""

from textual.geometry import Region

from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.tui.context import Context
from mltop.tui.screens.base import TextScreen
from mltop.tui.widgets.sheet import Border, Sheet, inside, title
from mltop.views.lines import Line, clipped, dim, head, tail, width_of, wrap

_VALUE_LIMIT = 2000


class EnvironmentScreen(TextScreen):
    def __init__(self, context: Context, process: Process) -> None:
        super().__init__(context)
        self._process = process
        self._found: dict[str, str] | str = "reading…"

    def on_mount(self) -> None:
        # The read blocks for as long as the process holds its memory lock, which a hung one can do for good.
        self.in_background(lambda commands: commands.read_environment(self._process.key), self._show)

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        width = max(inside(region).width, 2)
        if isinstance(self._found, str):
            lines = wrap(self._found, width, "warning")
        else:
            lines = [line for name, value in self._found.items() for line in _variable(name, value, width)]
        note = dim("As it was when the process started. Secrets are masked.")
        border = Border(title(f"Environment of PID {self._process.pid}"), bottom=note, focused=True)
        self.pager.show(sheet, region, border, lines)

    def _show(self, found: dict[str, str] | str) -> None:
        self._found = found or "It is empty."
        if self.is_active:  # the user may have closed it meanwhile
            self.redraw()


def _variable(name: str, value: str, width: int) -> list[Line]:
    line: Line = [(name, "accent"), ("=", "dim"), (value[: 2 * _VALUE_LIMIT], "")]
    line = clipped(line, _VALUE_LIMIT)
    return [head(tail(line, start), width) for start in range(0, width_of(line), width)]
