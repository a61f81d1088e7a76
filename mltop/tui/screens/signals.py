"""The signal menu. Nothing is sent without a `y`."""

import signal

from textual import events
from textual.geometry import Region

from mltop.model.process import Process
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.dialog import ConfirmScreen, dialog_room, draw_dialog
from mltop.tui.widgets.sheet import Sheet
from mltop.tui.widgets.table import Table
from mltop.views.lines import dim, fit, plain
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


class SignalScreen(BaseScreen):
    def __init__(self, below: BaseScreen, process: Process) -> None:
        super().__init__(below.context)
        self._below = below
        self._process = process
        self._menu = self.active = Table[signal.Signals](key=int)
        self._menu.rows = list(_SIGNALS)
        self._target = f"PID {process.pid}" + (f" on {self.context.host}" if self.context.host else "")
        self._heading, self._about = f"Signal PID {process.pid}", f"{process.user}: {short_command(process)[:200]}"
        self._choices = Region()
        self._first = 0

    @property
    def _signal(self) -> signal.Signals:
        return self._menu.selected or signal.SIGTERM

    def paint(self, width: int, height: int) -> Sheet:
        sheet, index = self._below.paint(width, height), self._menu.rows.index(self._signal)
        choices = [plain(f"{number.name:8} {does}") for number, does in _SIGNALS.items()]
        choices[index] = [(text, "selected") for text, _ in fit(choices[index], dialog_room(width))]
        self._first = max(index - (height - 4), 0)
        lines, keys = [dim(self._about), *choices[self._first :]], {"enter": "choose", "esc": "cancel"}
        region = draw_dialog(sheet, self._heading, lines, keys, index - self._first + 1)
        self._choices = region.shrink((2, 1, 1, 1))
        return sheet

    def take_key(self, event: events.Key) -> bool:
        return event.key not in ("up", "down", "home", "end", "enter", "escape", "q")

    def on_click(self, event: events.Click) -> None:
        if self._choices.contains(event.screen_x, event.screen_y):
            self._menu.select(self._menu.rows[self._first + event.screen_y - self._choices.y])
            self.action_open()

    def action_open(self) -> None:
        self.app.pop_screen()
        question = f"Send {self._signal.name} to {self._target}?"
        self._below.open(ConfirmScreen(self._below, self._heading, self._about, question, self._send))

    def _send(self) -> None:
        below, process, number = self._below, self._process, self._signal
        below.command(
            lambda commands: commands.send_signal(process.key, number),
            lambda: below.show_message(f"Sent {number.name} to {self._target}."),
        )
