"""Tables. A column is data, and the width decides which columns appear."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mltop.views.lines import Line, fit, join, width_of

Row = TypeVar("Row")

EXTRA = 10  # columns of this priority and above are extras


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    help: str
    cell: Callable[[Row, int], Line]  # is told its width
    width: int
    priority: int  # the lowest are the last to go
    right: bool = True
    fit_to: int = 0  # it widens to hold its text, up to this
    ideal: int = 0  # it widens to this before any of the extras is added
    grow_to: int = 0  # it takes spare room, up to this
    relevant: Callable[[Row], object] | None = None  # it appears only if this holds for some row
    order: Callable[[Row], Any] | None = None


@dataclass(frozen=True)
class Layout(Generic[Row]):
    columns: list[tuple[Column[Row], int]]
    gap: int

    def heading(self, marked: str | None = None) -> Line:
        cells = (
            fit([(column.title, "title" if column.title == marked else "heading")], width, right=column.right)
            for column, width in self.columns
        )
        return join(cells, " " * self.gap)

    def line(self, row: Row) -> Line:
        cells = (fit(column.cell(row, width), width, right=column.right) for column, width in self.columns)
        return join(cells, " " * self.gap)

    def column_at(self, x: int) -> Column[Row] | None:
        for column, width in self.columns:
            x -= width + self.gap
            if x < 0:
                return column
        return None

    def shows(self, title: str) -> bool:
        return any(column.title == title for column, _ in self.columns)


def lay_out(columns: Sequence[Column[Row]], rows: Sequence[Row], width: int) -> Layout[Row]:
    gap = 2 if width >= min(15 * len(columns), 100) else 1
    widths: dict[int, int] = {}

    def room() -> int:
        return width + gap - sum(widths.values()) - gap * len(widths)

    def add(position: int) -> None:
        column = columns[position]
        if column.relevant and not any(map(column.relevant, rows)):
            return
        # An extra appears whole or not at all.
        needed = _needed(column, rows)
        if (needed if column.priority >= EXTRA else column.width) + gap <= room() or not widths:
            widths[position] = max(min(needed, room() - gap), column.width)

    def grow(limit: Callable[[Column[Row]], int]) -> None:
        while (spare := room()) > 0 and (growing := [each for each in widths if widths[each] < limit(columns[each])]):
            for position in growing[:spare]:
                widths[position] = min(widths[position] + max(spare // len(growing), 1), limit(columns[position]))

    by_priority = sorted(range(len(columns)), key=lambda position: columns[position].priority)
    for position in (each for each in by_priority if columns[each].priority < EXTRA):
        add(position)
    grow(lambda column: column.ideal)
    for position in (each for each in by_priority if columns[each].priority >= EXTRA):
        add(position)
    grow(lambda column: column.grow_to)
    return Layout([(columns[position], widths[position]) for position in sorted(widths)], gap)


def draw_table(columns: Sequence[Column[Row]], rows: Sequence[Row], width: int) -> list[Line]:
    layout = lay_out(columns, rows, width)
    return [layout.heading(), *map(layout.line, rows)]


def _needed(column: Column[Row], rows: Sequence[Row]) -> int:
    if not column.fit_to:
        return column.width
    longest = max((width_of(column.cell(row, column.fit_to)) for row in rows), default=0)
    return max(column.width, min(longest, column.fit_to))
