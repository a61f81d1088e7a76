"""One figure of a heat map's cells: its scale, the look of each cell, and which cells stand out."""

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import median

from mltop.model.step_time import Counted
from mltop.tui.cluster.grid import Grid
from mltop.tui.widgets.graph import doubled
from mltop.views.cluster.heat_cells import FAULT, GPU_METRICS, RANK_METRICS, STEP, Cell, CellGroup, HeatMetric
from mltop.views.cluster.summary import ClusterSummary
from mltop.views.figures import show
from mltop.views.lines import Line, Piece, dim, join, plain
from mltop.views.palette import HEAT_LEVELS

_LEVELS = [(str(level), f"heat.{level}") for level in range(HEAT_LEVELS)]
_UNKNOWN_DEVIATIONS = {FAULT: math.inf, "": -1}  # by mark. A silent host comes right after a fault.


def sections_of(summary: ClusterSummary, figure: HeatMetric) -> Sequence[CellGroup]:
    return summary.gpus if figure in GPU_METRICS else summary.ranks


def is_known(summary: ClusterSummary, figure: HeatMetric) -> bool:
    at = _position_of(figure)
    blocks = (block for section in sections_of(summary, figure) for block in section.blocks)
    return any(cell.values[at] is not None for block in blocks for cell in block)


def _position_of(figure: HeatMetric) -> int:
    return [*(GPU_METRICS if figure in GPU_METRICS else RANK_METRICS)].index(figure)


class HeatScale:
    def __init__(self, summary: ClusterSummary, figure: HeatMetric) -> None:
        self.figure, self.of_gpus = figure, figure in GPU_METRICS
        self._sections, self._at = sections_of(summary, figure), _position_of(figure)
        self._cells = [[cell for block in section.blocks for cell in block] for section in self._sections]
        known = [[value for cell in cells if (value := cell.values[self._at]) is not None] for cells in self._cells]
        self._medians = [median(values) if values else 0 for values in known]
        self._main = max(range(len(known)), key=lambda number: len(known[number]))
        peak = max(max(values, default=0) for values in known)
        self._limit = doubled(figure.limit, peak) if figure.grows else figure.limit

    def grid(self, width: int) -> Grid:
        return Grid(self._sections, width, self.figure.width + 1)

    def outlier(self, cells: Sequence[Cell], section: int) -> Cell:
        """Return the cell that stands out most: a fault, a silent host, or the furthest from its section's median."""
        if len(cells) == 1:
            return cells[0]
        deviations = self._deviations(cells, section)
        return cells[deviations.index(max(deviations))]

    @cached_property
    def worst_outlier(self) -> Cell:
        found = [(self.outlier(cells, section), section) for section, cells in enumerate(self._cells)]
        return max(found, key=lambda each: self._deviation(*each))[0]

    def piece(self, cell: Cell, width: int) -> Piece:
        """Return a cell's text and colour: a digit for its level, or its value if there is room."""
        if (value := cell.values[self._at]) is None:
            text, role = cell.mark or "-", "fault" if cell.mark == FAULT else "warning" if cell.mark else "dim"
        else:
            text, role = _LEVELS[min(max(int(HEAT_LEVELS * value / self._limit), 0), HEAT_LEVELS - 1)]
            text = self.figure.form(self._value(cell) or 0) if width > 1 else text
        return (text, role) if width == 1 else (f"{text if len(text) < width else '…':>{width - 1}} ", role)

    def legend(self) -> Line:
        return [*dim("0 "), *_LEVELS, *dim(f" {self.figure.form(self._limit).lstrip('~')}")]

    def describe(self, cell: Cell) -> Line:
        value = [(cell.trouble, "warning")] if cell.mark else show(self._value(cell), self.figure.form, "bold")
        return join([plain(f"{cell.host} {cell.name}".strip()), value], " ")

    @cached_property
    def spread(self) -> list[Line]:
        """The median, lowest and highest value of the largest section. Different roles are not compared."""
        known = [cell for cell in self._cells[self._main] if cell.values[self._at] is not None]
        if not known:
            return [dim("unknown")]
        low, high = (pick(known, key=lambda cell: cell.values[self._at] or 0) for pick in (min, max))
        ends = [(low, "lowest "), (high, "highest ")]
        ends.sort(key=lambda end: -self._deviation(end[0], self._main))
        label = f"{self._sections[self._main].label}: " if len(self._sections) > 1 else ""
        usual = self._medians[self._main]
        usual = Counted(usual) if self.figure is STEP and all(cell.counted for cell in known) else usual
        middle = dim(f"{label}median ") + show(usual, self.figure.form)
        return [middle, *(dim(word) + self.describe(cell) for cell, word in ends)]

    def _value(self, cell: Cell) -> float | None:
        value = cell.values[self._at]
        return Counted(value) if value and cell.counted and self.figure is STEP else value

    def _deviation(self, cell: Cell, section: int) -> float:
        return self._deviations([cell], section)[0]

    def _deviations(self, cells: Sequence[Cell], section: int) -> list[float]:
        at, usual = self._at, self._medians[section]
        return [
            _UNKNOWN_DEVIATIONS.get(each.mark, 1e300) if (value := each.values[at]) is None else abs(value - usual)
            for each in cells
        ]
