"""The latest capture of ops, or the reason why there is none."""

from textual.geometry import Region

from mltop.model.snapshot import Snapshot
from mltop.tui.context import Context
from mltop.tui.screens.base import BaseScreen, TextScreen
from mltop.tui.widgets.sheet import Border, Sheet, inside, title
from mltop.views.lines import Line, dim, hanging, wrap


class CaptureScreen(TextScreen):
    BINDINGS = [("C", "back")]

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._drawn_for: object = None
        self._lines: list[Line] = []

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        captures, width = self.context.captures, inside(region).width
        failure, result = captures.failure, captures.result
        if (state := (width, captures.running, failure, result and result[0])) != self._drawn_for:
            self._drawn_for, self._lines = state, self._describe(width)
        border = Border(title("Ops and kernels"), focused=True)
        if result:
            request = result[0]
            where = f"on {request.host}" if request.host else "and other options"  # --pid does not go with --hosts
            border = border._replace(
                top_right=dim(f"captured at {request.time.astimezone():%H:%M:%S}"),
                bottom=dim(f"For --html {where}: mltop capture --pid {request.process[0]}"),
            )
        self.pager.show(sheet, region, border, self._lines)

    def show_from_top(self) -> None:
        self.pager.move(-len(self._lines))
        self.redraw()

    def _describe(self, width: int) -> list[Line]:
        from mltop.outputs.text.capture import draw_capture

        captures = self.context.captures
        lines: list[Line] = []
        if captures.running:
            lines = wrap(f"Capturing {captures.running.name}…", width, "accent")
        elif captures.failure:
            request, reason = captures.failure
            lines = hanging(f"No capture of {request.name}: {reason}", width, "warning")
        if captures.result:
            lines += [[], *wrap("The capture before that:", width, "dim")] if lines else []
            lines += draw_capture(captures.result[1], width)
        return lines


def show_capture(screen: BaseScreen) -> None:
    captures = screen.context.captures
    if captures.running or captures.result or captures.failure:
        screen.open(CaptureScreen(screen.context))
    else:
        screen.warn("There is no capture yet. On a live process's screen, c makes one.")
