"""The one Textual widget. Screens draw lines, and it sends the terminal only the pieces that changed."""

from collections.abc import Iterator

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from mltop.views.lines import Line, starts, width_of
from mltop.views.palette import Palette


class Canvas(Widget):
    def __init__(self, palette: Palette) -> None:
        super().__init__()
        self._palette = palette
        self._lines: list[Line] = []
        self._escapes: dict[str, list[str]] = {}  # before and after the text of each role

    def show(self, lines: list[Line]) -> None:
        """Show these lines, each of which must be as wide as the screen."""
        before, self._lines = self._lines, lines
        # Textual would send each changed line from its first cell, at several times the bytes and the CPU.
        terminal = self.app._driver if self._is_on_terminal() else None
        if not (terminal and before and len(before) == len(lines) and width_of(before[0]) == width_of(lines[0])):
            self.refresh()
            return
        changed = ((y, old, new) for y, (old, new) in enumerate(zip(before, lines, strict=True)) if old != new)
        terminal.write("".join([part for each in changed for part in self._changes(*each)]))

    def render_lines(self, crop: Region) -> list[Strip]:
        lines = (self._lines[y] if y < len(self._lines) else [] for y in crop.line_range)
        return [Strip(self._palette.segments(line)).crop_extend(crop.x, crop.right, None) for line in lines]

    def _is_on_terminal(self) -> bool:
        return self.is_mounted and self.screen.is_active and self.app.return_code is None

    def _changes(self, y: int, old: Line, new: Line) -> Iterator[str]:
        shown, follows = set(zip(starts(old), old, strict=False)), False
        for placed in zip(starts(new), new, strict=False):
            if placed in shown:
                follows = False
                continue
            x, (text, role) = placed
            if not follows:
                yield f"\x1b[{y + 1};{x + 1}H"
            follows = True
            yield self._palette.spell(text).join(self._escapes.get(role) or self._cache_escapes(role))

    def _cache_escapes(self, role: str) -> list[str]:
        self._escapes[role] = Strip(self._palette.segments([("_", role)])).render(self.app.console).split("_")
        return self._escapes[role]
