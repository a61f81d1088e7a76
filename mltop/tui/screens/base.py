"""The base of all screens: the heading, the top finding, the line of keys, panel focus, scrolling, zoom and pause."""

import threading
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar, cast

from textual import events
from textual.app import ComposeResult
from textual.geometry import Region
from textual.screen import Screen

from mltop.feeds.feed import Commands
from mltop.model.ending import Ending
from mltop.model.finding import Finding
from mltop.model.snapshot import Snapshot
from mltop.tui.context import Context
from mltop.tui.export import write_trace
from mltop.tui.widgets.canvas import Canvas
from mltop.tui.widgets.headline import headline
from mltop.tui.widgets.sheet import Border, Sheet, key_hints, title
from mltop.tui.widgets.table import Pager
from mltop.views.lines import Line, dim, join, join_fitting, spread, text_of, width_of
from mltop.views.notices import find_notices

T = TypeVar("T")

_MESSAGE_S = 8
_FAR = 10**6
_TALL = 24  # from this height on, the top finding may take two lines
_NAME: Line = [(" mltop", "title")]


class BaseScreen(Screen[None]):
    """A screen that is drawn whole, from the snapshot shown, after each key and each round."""

    BINDINGS = [
        ("up", "move(-1)"),
        ("down", "move(1)"),
        ("pageup", "page(-1)"),
        ("pagedown", "page(1)"),
        ("home", f"move(-{_FAR})"),
        ("end", f"move({_FAR})"),
        ("tab", "next_panel(1)"),
        ("shift+tab", "next_panel(-1)"),
        *((str(number), f"zoom({number})") for number in range(1, 7)),
        ("enter", "open"),
        ("escape", "back"),
        ("space", "pause"),
        ("left", "step(-1)"),
        ("right", "step(1)"),
        ("x", "export"),
    ]
    KEYS: ClassVar[dict[str, str]] = {}  # the footer's keys, and what each does
    BREADCRUMB = ""  # the screen's name in the heading
    BLANK = True  # the canvas covers it, and Textual would keep the drawn background of a thousand closed screens

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.panels: Sequence[Pager] = ()  # in the order of their zoom keys
        self.joined: Sequence[Pager] = ()  # an upper and a lower panel, between which the arrows move
        self.active: Pager | None = None
        self.zoomed: Pager | None = None
        self._canvas = Canvas(context.palette)
        self._message: Line = []

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        """Fill the region between the heading and the keys."""

    def heading(self, snapshot: Snapshot, width: int) -> Line:
        if not self.BREADCRUMB:
            return [(snapshot.host.name, "bold")]
        return [("› ", "dim"), (self.BREADCRUMB, "bold"), ("" if self.context.host else f"  {snapshot.host.name}", "")]

    def headline_findings(self, snapshot: Snapshot) -> Sequence[Finding]:
        """Return the findings for the line below the heading, which shows the first and counts the others."""
        return snapshot.findings

    def hides(self, ending: Ending) -> bool:
        """Return True if this screen, and the findings that `F` opens from it, leave out that job's end."""
        return False

    def headline_lines(self, snapshot: Snapshot, width: int, height: int) -> list[Line]:
        findings = self.headline_findings(snapshot)
        return headline(findings, find_notices(snapshot), width, height) if findings else []

    def is_live(self) -> bool:
        """Return False while the screen shows an earlier measurement in place of the snapshot's own figures."""
        return True

    def border_of(self, panel: Pager, name: str) -> Border:
        """Return a panel's border, with its name and its zoom key."""
        return Border(title(name, self.panels.index(panel) + 1), focused=self.active is panel)

    def zoomed_regions(self, region: Region) -> list[Region]:
        """Return each panel's region while one of them is zoomed."""
        return [region if panel is self.zoomed else Region() for panel in self.panels]

    def footer(self, width: int) -> Line:
        keys = self.context.playback.keys | ({"esc": "unzoom"} if self.zoomed else {})
        keys |= {key: does for key, does in self.KEYS.items() if key not in keys}
        always = join(key_hints([("?", "help"), ("q", "quit")]))
        offered = key_hints((key, does) for key, does in keys.items() if self.offers(key))
        return self._message or join([join_fitting(offered, width - width_of(always) - 2), always])

    def offers(self, key: str) -> bool:
        """Return True if the footer lists this key."""
        return not self.context.refusal(key)

    def allows(self, key: str) -> bool:
        """Return True if this key may act. Otherwise, show the reason."""
        if refusal := self.context.refusal(key):
            self.warn(refusal)
        return not refusal

    def paint(self, width: int, height: int) -> Sheet:
        sheet, snapshot, replay = Sheet(width, height), self.context.playback.snapshot, self.context.replay
        for panel in self.panels:
            panel.region = Region()
        outage = self.context.playback.outage
        if snapshot is None:
            sheet.write(sheet.region, [join([_NAME, dim("The job has ended. q quits." if outage else "reading…")])])
            return sheet
        top: list[Line] = [[(f" {outage.text}", "warning")]] if outage else []
        top += self.headline_lines(snapshot, width, 2 if height >= _TALL else 1)
        bottom = height - 1 - (replay.seek_bar.draw(sheet, replay.showing) if replay else 0)
        self.draw(sheet, Region(0, 1 + len(top), width, max(bottom - 1 - len(top), 0)), snapshot)
        sheet.write(Region(0, 1, width, len(top)), top)
        right = self.context.status(snapshot, narrow=width < 60, live=self.is_live())
        heading = self.heading(snapshot, width - width_of(_NAME) - width_of(right) - 3)
        host: Line = [(self.context.host, "bold")] if self.context.host and text_of(heading)[:1] == "›" else []
        left = join([_NAME, join([host, heading], " ")])
        sheet.write(Region(0, 0, width, 1), [spread(left, right, width)])
        sheet.write(Region(1, height - 1, width - 1, 1), [self.footer(width - 1)])
        return sheet

    def redraw(self) -> None:
        self._canvas.show(self.paint(*self.app.size).lines)

    def open(self, screen: "BaseScreen") -> None:
        self.app.push_screen(screen)
        screen.paint(*self.app.size)  # the next key may come before it is mounted, and needs its rows

    def take_key(self, event: events.Key) -> bool:
        """Handle a key before the bindings do. Return True to keep it from them."""
        if self._message:
            self._message = []
            self.redraw()
        return False

    def show_message(self, text: str, role: str = "") -> None:
        """Show a message in place of the keys for a while, on the screen that the user is on by now."""
        self._message = []
        top = cast(BaseScreen, self.app.screen)
        message = top._message = [(text, role)]

        def clear() -> None:
            if top._message is message:
                top._message = []
                top.redraw()

        top.set_timer(_MESSAGE_S, clear)
        top.redraw()

    def warn(self, text: str) -> None:
        self.show_message(text, "warning")

    def in_background(self, act: Callable[[Commands], T], done: Callable[[T | str], object]) -> None:
        """Attempt a command on a daemon thread, which cannot hold up the exit, and pass the outcome to `done`."""
        app, attempt = self.app, self.context.attempt
        threading.Thread(target=lambda: app.call_later(done, attempt(act)), name="command", daemon=True).start()

    def command(self, act: Callable[[Commands], None], done: Callable[[], None]) -> None:
        """Send a command, then call `done` or show the refusal. Keys do not wait for a remote host's answer."""

        def finish(refusal: str | None) -> None:
            return done() if refusal is None else self.warn(refusal)

        if self.context.host is None:
            finish(self.context.attempt(act))
        else:
            self.show_message(f"Asking {self.context.host}…")
            self.in_background(act, finish)

    def selection_moved(self) -> None:
        """React to a key, a click or the wheel having moved the active panel's selection."""

    def enter_panel(self, panel: Pager) -> None:
        """Make a joined panel active, after the arrows have run off the end of the other."""
        self.active = panel

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_resize(self) -> None:
        self.redraw()

    def on_screen_resume(self) -> None:
        if self.is_active:
            self.context.feed.look_at(self.context.host)
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if self.context.replay:
            self.context.replay.click(event.screen_x, event.screen_y)
        if panel := self._panel_at(event):
            was_active, self.active = panel is self.active, panel
            if panel.click(event.screen_x, event.screen_y) and was_active:
                self.action_open()
            self.selection_moved()
            self.redraw()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._wheel(event, -1)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._wheel(event, 1)

    def action_move(self, count: int) -> None:
        if self.active and not self.active.move(count) and abs(count) == 1 and self.active in self.joined:
            neighbour = self.joined[0 if count < 0 else 1]
            if neighbour is not self.active and neighbour.region:
                self.enter_panel(neighbour)
        self.selection_moved()

    def action_page(self, count: int) -> None:
        self.action_move(count * max(self.active.region.height - 3, 1) if self.active else 0)

    def action_next_panel(self, count: int) -> None:
        shown = [panel for panel in self.panels if self.zoomed or panel.region or panel is self.active]
        if self.active in shown:
            self.active = shown[(shown.index(self.active) + count) % len(shown)]
            self.zoomed = self.zoomed and self.active

    def action_zoom(self, number: int) -> None:
        if number <= len(self.panels):
            self.active = self.panels[number - 1]
            self.zoomed = None if self.zoomed is self.active else self.active

    def action_open(self) -> None:
        pass

    def action_back(self) -> None:
        if self.zoomed:
            self.zoomed = None
        elif len(self.app.screen_stack) > 1 and self.is_active:
            self.app.pop_screen()

    def action_pause(self) -> None:
        self.context.playback.toggle_pause()

    def action_step(self, count: int) -> None:
        if not (self.active and self.active.move_sideways(count)):
            self.context.playback.step(count)

    def action_export(self) -> None:
        try:
            path = write_trace(self.context.playback.full_history.snapshots)
        except OSError as error:
            self.warn(f"Cannot write a trace in this folder: {error.strerror}.")
        else:
            self.show_message(f"Wrote {path}. Open it in ui.perfetto.dev.")

    def _wheel(self, event: events.MouseEvent, count: int) -> None:
        self.active = self._panel_at(event) or self.active
        if self.active:
            self.active.move(count)
            self.selection_moved()
            self.redraw()

    def _panel_at(self, event: events.MouseEvent) -> Pager | None:
        return next((panel for panel in self.panels if panel.region.contains(event.screen_x, event.screen_y)), None)


class TextScreen(BaseScreen):
    """A screen with one panel of text that scrolls."""

    KEYS = {"esc": "back", "↑↓": "scroll"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.pager = self.active = Pager()


def edit_text(text: str, event: events.Key) -> str:
    """Return a line of input after one more key."""
    typed = event.character if event.character and event.is_printable else ""
    return {"backspace": text[:-1], "ctrl+u": ""}.get(event.key, text + typed)
