"""The heat map: a cell for every GPU or every rank, coloured by one figure."""

from collections.abc import Sequence

from textual.geometry import Region

from mltop.tui.cluster.grid import Density, GridLine
from mltop.tui.cluster.heat_scale import HeatScale, is_known, sections_of
from mltop.tui.widgets.sheet import Border, Sheet, inside, title
from mltop.tui.widgets.table import Pager
from mltop.views.cluster.heat_cells import GPU_METRICS, RANK_METRICS, Cell, HeatMetric
from mltop.views.cluster.summary import ClusterSummary
from mltop.views.lines import Line, dim, fit, join, join_fitting, plain

_FIGURES = [*GPU_METRICS, *RANK_METRICS]

_ZOOM_KEY = 3


class HeatMap(Pager):
    def __init__(self) -> None:
        super().__init__()
        self._summary: ClusterSummary | None = None
        self._chosen: HeatMetric | None = None
        self._scale: HeatScale | None = None
        self._density: Density | None = None
        self._width = 0
        self._lines: list[GridLine] = []
        self._drawn: list[Line] = []
        self._cursor: tuple[int, int] | None = None  # a line, and a slot in it

    @property
    def selected(self) -> Cell | None:
        """The cell under the cursor, which rests on the worst outlier until it is moved."""
        if not (self._scale and self._lines):
            return None
        line, slot = self._position()
        return self._scale.outlier(self._lines[line].slots[slot].cells, self._lines[line].section)

    def update(self, summary: ClusterSummary) -> None:
        if summary is not self._summary:
            self._summary = summary
            self._choose(self._chosen)

    def height(self, width: int, most_lines: int) -> int:
        """Return the number of lines that the map would take, or 0 if it is empty."""
        return min(self._scale.grid(width).best(most_lines)[1], most_lines) if self._scale else 0

    def next_figure(self, count: int) -> None:
        if self._scale and (known := self._known(_FIGURES)):
            at = known.index(self._scale.figure) + count if self._scale.figure in known else 0
            self._choose(known[at % len(known)])

    def switch(self) -> bool:
        """Switch between GPUs and ranks. Return False if the other kind has no known figure."""
        others = self._known([*(RANK_METRICS if self._scale and self._scale.of_gpus else GPU_METRICS)])
        if others:
            self._choose(others[0])
        return bool(others)

    def move(self, count: int) -> bool:
        if not self._lines:
            return False
        line, slot = self._position()
        there = max(min(line + count, len(self._lines) - 1), 0)
        self._cursor = there, self._nearest(there, self._lines[line].slots[slot].x)
        return there != line

    def move_sideways(self, count: int) -> bool:
        """Move the cursor along its line, and wrap at the ends."""
        if self._lines:
            line, slot = self._position()
            if 0 <= slot + count < len(self._lines[line].slots):
                self._cursor = line, slot + count
            elif 0 <= line + count < len(self._lines):
                self._cursor = line + count, 0 if count > 0 else len(self._lines[line + count].slots) - 1
        return True

    def click(self, x: int, y: int) -> bool:
        room = inside(self.region)
        if not (room.contains(x, y) and self._density and (line := self._top + y - room.y) < len(self._lines)):
            return False
        before, self._cursor = self._position(), (line, self._nearest(line, x - room.x - self._density.slot_width // 2))
        return self._cursor == before

    def draw(self, sheet: Sheet, region: Region, *, focused: bool) -> None:
        room, scale = inside(region), self._scale
        density, height = scale.grid(room.width).best(room.height) if scale else (None, 0)
        if not (scale and density and height):
            self._lines, self._density = [], None
            text = dim("No host shows a GPU or an ML process.")
            self.show(sheet, region, Border(title("Map", _ZOOM_KEY), focused=focused), [text])
            return
        if (density, room.width) != (self._density, self._width):
            self._density, self._width, self._lines = density, room.width, scale.grid(room.width).lines(density)
            self._drawn = [_draw_line(line, scale, density) for line in self._lines]
        lines = list(self._drawn)
        if focused:
            line, slot = self._position()
            lines[line] = _draw_line(self._lines[line], scale, density, slot)
            self._top = min(max(self._top, line - room.height + 1), line)
        heading = title(f"{'GPUs' if scale.of_gpus else 'Ranks'} by {scale.figure.title}", _ZOOM_KEY)
        folded = dim(f"the oddest of each {density.per_slot}") if density.per_slot > 1 else []
        about = [scale.describe(self.selected)] if focused and self.selected else scale.spread
        border = Border(join([heading, folded]), scale.legend(), join_fitting(about, region.width - 6), focused=focused)
        self.show(sheet, region, border, lines)

    def _known(self, figures: Sequence[HeatMetric]) -> list[HeatMetric]:
        return [each for each in figures if self._summary and is_known(self._summary, each)]

    def _choose(self, figure: HeatMetric | None) -> None:
        """Show this figure. If it is None or has no cells, show the first one with a known value."""
        summary, before, self._density = self._summary, self._scale, None
        assert summary
        self._chosen = figure
        if figure is None or not sections_of(summary, figure):
            possible = [each for each in _FIGURES if sections_of(summary, each)]
            figure = next((each for each in possible if is_known(summary, each)), next(iter(possible), None))
        self._scale = HeatScale(summary, figure) if figure else None
        if not (before and self._scale and before.of_gpus == self._scale.of_gpus):
            self._cursor, self._lines = None, []

    def _position(self) -> tuple[int, int]:
        if self._cursor:
            line = min(self._cursor[0], len(self._lines) - 1)
            return line, min(self._cursor[1], len(self._lines[line].slots) - 1)
        odd = self._scale and self._scale.worst_outlier
        found = (
            (y, at) for y, line in enumerate(self._lines) for at, slot in enumerate(line.slots) if odd in slot.cells
        )
        return next(found, (0, 0))

    def _nearest(self, line: int, x: int) -> int:
        slots = self._lines[line].slots
        return min(range(len(slots)), key=lambda at: abs(slots[at].x - x))


def _draw_line(line: GridLine, scale: HeatScale, density: Density, cursor: int | None = None) -> Line:
    parts = [(x, width, fit(dim(text), width - 1) + plain(" ")) for x, width, text in line.labels if width]
    for at, (x, cells) in enumerate(line.slots):
        text, role = scale.piece(scale.outlier(cells, line.section), density.slot_width)
        parts.append((x, density.slot_width, [(text, "badge" if at == cursor else role)]))
    drawn: Line = []
    reached = 0
    for x, width, pieces in sorted(parts, key=lambda part: part[0]):
        drawn += [(" " * (x - reached), ""), *pieces] if x > reached else pieces
        reached = x + width
    return drawn
