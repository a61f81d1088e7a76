"""The keys that act on a process, on any screen that has one selected."""

from mltop.model.process import Process
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.environment import EnvironmentScreen
from mltop.tui.screens.signals import SignalScreen


class ProcessActions(BaseScreen):
    BINDINGS = [("k,f9", "signal"), ("e", "environment")]

    def chosen_process(self) -> Process | None:
        return None

    def action_signal(self) -> None:
        if self.allows("k") and (process := self._require_process()):
            self.open(SignalScreen(self, process))

    def action_environment(self) -> None:
        if self.allows("e") and (process := self._require_process()):
            self.open(EnvironmentScreen(self.context, process))

    def _require_process(self) -> Process | None:
        if (process := self.chosen_process()) is None:
            self.warn("Select a single process first. The t key lists every rank.")
        return process
