"""The `n` key: asks before a native capture, and switches between its result and the live samples."""

from mltop.model.native import NATIVE_WARNING
from mltop.model.process import Process, ProcessKey
from mltop.model.profile import Profile
from mltop.model.units import duration
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.dialog import ConfirmScreen
from mltop.views.lines import Line


class NativeControl:
    def __init__(self, screen: BaseScreen) -> None:
        self._screen = screen
        self._shown_for: ProcessKey | None = None

    def toggle(self, process: Process) -> None:
        if self._shown_for == process.key and process.native and process.native.state != "running":
            self._shown_for = None
        else:
            question = f"Capture the native stacks of PID {process.pid}?"
            self._screen.open(
                ConfirmScreen(self._screen, "Native capture", NATIVE_WARNING, question, lambda: self._start(process))
            )

    def profile(self, process: Process) -> Profile | None:
        """Return the native profile, if it is to be shown in place of the live one."""
        return process.native.profile if process.native and self._shown_for == process.key else None

    def badge(self, process: Process) -> Line:
        if (native := process.native) is None:
            return []
        if native.state == "running":
            return [(f" CAPTURING {duration(round(native.remaining_s or 0))} ", "badge")]
        if self._shown_for != process.key:
            return []
        if native.profile is None:
            return [(f"Native capture: {native.detail}", "warning")]
        return [(f" NATIVE, {duration(round(native.profile.age_s))} ago ", "badge"), (" n returns to live", "dim")]

    def _start(self, process: Process) -> None:
        def started() -> None:
            self._shown_for = process.key
            if host := self._screen.context.host:
                self._screen.show_message(f"The capture has started on {host}.")

        self._screen.command(lambda commands: commands.capture_native(process.key), started)
