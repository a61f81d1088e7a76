"""Captures of ops: `c` asks and starts one, and `C` shows the latest, or the reason why there is none."""

from datetime import datetime, timezone

from textual.geometry import Region

from mltop.model.capture import CAPTURE_DEFAULT_S, CAPTURE_WARNING, Capture
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.tui.captures import CaptureRequest
from mltop.tui.context import Context
from mltop.tui.screens.base import BaseScreen, TextScreen
from mltop.tui.screens.dialog import ConfirmScreen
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


def ask_to_capture(screen: BaseScreen, process: Process) -> None:
    snapshot = screen.context.playback.snapshot
    if snapshot and snapshot.simulated:
        screen.warn("This process is simulated, and has no profiler.")
    elif running := screen.context.captures.running:
        screen.warn(f"The capture of {running.name} is still running.")
    else:
        question = f"Capture the ops of PID {process.pid} for {CAPTURE_DEFAULT_S} s?"
        about = f"{CAPTURE_WARNING} It must have been started through `mltop run`."
        screen.open(ConfirmScreen(screen, "Capture", about, question, lambda: _start(screen, process)))


def capture_badge(screen: BaseScreen, process: Process) -> Line:
    if (running := screen.context.captures.running) is None:
        return []
    own = (running.host, running.process) == (screen.context.host, process.key)
    return [(f" CAPTURING {'OPS' if own else running.name} ", "badge")]


def _start(screen: BaseScreen, process: Process) -> None:
    app, context = screen.app, screen.context
    request = context.captures.running = CaptureRequest(context.host, process.key, datetime.now(timezone.utc))

    def finish(outcome: Capture | str) -> None:
        context.captures.finish(request, outcome)
        if app.screen is screen:
            screen.open(CaptureScreen(context))
        elif isinstance(app.screen, CaptureScreen):
            app.screen.show_from_top()
        elif context.captures.failure:
            screen.warn(f"The capture of {request.name} has failed. C shows why.")
        else:
            screen.show_message(f"The capture of {request.name} is ready. C shows it.")

    screen.in_background(lambda commands: commands.capture_ops(process.key), finish)
