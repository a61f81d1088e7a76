"""What can be done to a process, on any screen that has one selected."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from mltop.feeds.replay.feed import NOT_LIVE
from mltop.model.process import Process
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.environment import EnvironmentScreen
from mltop.tui.screens.signals import SignalScreen


class ProcessActions(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("k,f9", "signal"), Binding("e", "environment")]

    def chosen_process(self) -> Process | None:
        return None

    def action_signal(self) -> None:
        if self.context.replay:
            self.warn(NOT_LIVE)
        elif self.context.settings.readonly:
            self.warn("mltop was started with --readonly, and sends no signals.")
        elif process := self._require_process():
            self.open(SignalScreen(self, process))

    def action_environment(self) -> None:
        if self.context.replay:
            self.warn(NOT_LIVE)
        elif process := self._require_process():
            self.open(EnvironmentScreen(self.context, process))

    def _require_process(self) -> Process | None:
        if (process := self.chosen_process()) is None:
            self.warn("Select a single process first. The t key lists every rank.")
        return process
