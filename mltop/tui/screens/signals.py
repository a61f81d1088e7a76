"""The signal menu. Nothing is sent without a `y`."""

import functools
import signal

from textual import events

from mltop.model.process import Process
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.dialog import ConfirmScreen, Dialog
from mltop.tui.widgets.table import Table
from mltop.views.lines import Line, dim, fit, plain
from mltop.views.process_rows import short_command

_SIGNALS = {
    signal.SIGTERM: "Ask it to end",
    signal.SIGINT: "Interrupt it, as Ctrl-C does",
    signal.SIGKILL: "End it at once, with no checkpoint",
    signal.SIGHUP: "Hang up",
    signal.SIGUSR1: "Ends it unless it has a handler",
    signal.SIGUSR2: "Ends it unless it has a handler",
    signal.SIGSTOP: "Freeze it. Other ranks will wait",
    signal.SIGCONT: "Let it go on after a freeze",
}


class SignalScreen(Dialog):
    KEYS = {"enter": "choose", "esc": "cancel"}

    def __init__(self, below: BaseScreen, process: Process) -> None:
        super().__init__(below, f"Signal PID {process.pid}")
        self._process = process
        self._menu = self.active = Table[signal.Signals](key=int)
        self._menu.rows = list(_SIGNALS)
        self._about = f"{process.user}: {short_command(process)[:200]}"
        self._first = 0

    def content(self, width: int, height: int) -> list[Line]:
        index = self._menu.index
        choices = [plain(f"{number.name:8} {does}") for number, does in _SIGNALS.items()]
        choices[index] = [(text, "selected") for text, _ in fit(choices[index], width)]
        self._first = max(index - (height - 2), 0)
        self.marked = index - self._first + 1
        return [dim(self._about), *choices[self._first :]]

    def take_key(self, event: events.Key) -> bool:
        return event.key not in ("up", "down", "home", "end", "enter", "escape", "q")

    def on_click(self, event: events.Click) -> None:
        choices = self.box.shrink((2, 1, 1, 1))
        if choices.contains(event.screen_x, event.screen_y):
            self._menu.index = self._first + event.screen_y - choices.y
            self.action_open()

    def action_open(self) -> None:
        below, process, number = self.below, self._process, self._menu.rows[self._menu.index]
        what = f"{number.name} to PID {process.pid}" + (f" on {self.context.host}" if self.context.host else "")

        def send() -> None:
            sent = functools.partial(below.show_message, f"Sent {what}.")
            below.command(lambda commands: commands.send_signal(process.key, number), sent)

        self.app.pop_screen()
        below.open(ConfirmScreen(below, self.caption, self._about, f"Send {what}?", send))
