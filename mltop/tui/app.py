"""The app: it takes in rounds and keys, and holds what all screens share."""

import os
from typing import cast

from textual import events
from textual.app import App
from textual.binding import Binding

from mltop.feeds.feed import Feed
from mltop.tui.captures import Captures
from mltop.tui.cluster.screen import ClusterScreen
from mltop.tui.context import Context
from mltop.tui.inbox import Inbox
from mltop.tui.playback import Playback
from mltop.tui.screens.base import BaseScreen
from mltop.tui.screens.capture import show_capture
from mltop.tui.screens.findings import FindingsScreen
from mltop.tui.screens.help import HelpScreen
from mltop.tui.screens.overview import OverviewScreen
from mltop.tui.screens.process.screen import ProcessScreen
from mltop.tui.settings import Settings
from mltop.tui.widgets.canvas import Canvas
from mltop.views.palette import Palette


class MltopApp(App[None]):
    CSS_PATH = "mltop.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS = [
        Binding("ctrl+c,f10", "quit", priority=True),
        ("q", "quit"),
        Binding("ctrl+z", "suspend_process", priority=True),
        ("question_mark,h,f1", "help"),
        ("F", "findings"),
        ("C", "latest_capture"),
    ]

    def __init__(self, feed: Feed, inbox: Inbox, settings: Settings, playback: Playback | None = None) -> None:
        super().__init__(ansi_color=True)
        self._inbox = inbox
        self._playbacks: set[Playback] = set()
        colours = None if os.environ.get("NO_COLOR") else self.console.color_system
        palette = Palette(colours, ascii_only=settings.ascii_only)
        self._shared = Context(feed, settings, playback or Playback(), palette, Captures())

    @property
    def top_screen(self) -> BaseScreen:
        return cast(BaseScreen, self.screen)

    def get_default_screen(self) -> BaseScreen:
        return ClusterScreen(self._shared) if self._shared.settings.remote else OverviewScreen(self._shared)

    def on_mount(self) -> None:
        # After `fg` the terminal is blank, and the canvas would send only the cells that change.
        self.app_resume_signal.subscribe(self, lambda _: self.screen.query(Canvas).refresh())
        if self._shared.settings.pids:
            summary = self._shared.playback.summary  # of the one host that `replay --hosts` has chosen
            context = self._shared.visit(summary.hosts[0].name) if summary else self._shared
            self.push_screen(ProcessScreen(context, None))
        if self._shared.settings.duration_s:
            self.set_timer(self._shared.settings.duration_s, self.exit)
        self._receive()

    async def on_event(self, event: events.Event) -> None:
        # Textual would queue keys at the screen first, so that in a burst such as `/q` the `q` overtakes the `/`.
        if not isinstance(event, events.Key):
            await super().on_event(event)
            return
        self._inbox.yield_to_key()
        screen = self.top_screen
        bound = screen.active_bindings.get(event.key)
        taken = not (bound and bound.binding.priority) and screen.take_key(event)
        if bound and not taken:
            await self.run_action(bound.binding.action, bound.node)
        if (bound or taken) and screen is self.screen:  # a screen that opens or resumes draws itself
            screen.redraw()

    def _receive(self) -> None:
        arrivals, ended = self._inbox.take(notify=lambda: self.call_later(self._receive))
        shown = (cast(BaseScreen, screen).context.playback for screen in self.screen_stack)
        before, self._playbacks = self._playbacks, {self._shared.playback, *shown}
        for playback in before - self._playbacks:
            playback.forget()
        for playback in self._playbacks:
            playback.receive(arrivals)
            if ended:
                playback.end()
        if self._inbox.failure:
            self.exit()
        self.show_arrivals()

    def show_arrivals(self) -> None:
        self.top_screen.redraw()

    def action_findings(self) -> None:
        self.top_screen.open(FindingsScreen(self.top_screen))

    def action_latest_capture(self) -> None:
        show_capture(self.top_screen)

    def action_help(self) -> None:
        self.top_screen.open(HelpScreen(self.top_screen.context))
