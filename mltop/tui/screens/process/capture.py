"""The `c` key: asks before a capture of ops, and shows the result when it comes."""

from datetime import datetime, timezone

from mltop.model.capture import CAPTURE_DEFAULT_S, CAPTURE_WARNING, Capture
from mltop.model.process import Process
from mltop.tui.captures import CaptureRequest, capture_ops
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.capture import CaptureScreen
from mltop.tui.screens.dialog import ConfirmScreen
from mltop.views.lines import Line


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
        elif isinstance(outcome, str):
            screen.warn(f"The capture of {request.name} has failed. C shows why.")
        else:
            screen.show_message(f"The capture of {request.name} is ready. C shows it.")

    screen.in_background(lambda: capture_ops(context.commands, process.key), finish)
