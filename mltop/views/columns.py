"""Columns, which describe a table once for the terminal and the web page, and their layout in a terminal."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from mltop.views.figures import DASH, Form, show
from mltop.views.lines import Line, Piece, fit, join, width_of

Row = TypeVar("Row")

EXTRA = 10  # a column of this priority or above appears whole or not at all, once the others have their ideal width


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    help: str  # for the TUI's help screen, and the heading's tooltip on the page
    cell: Callable[[Row, int], Line]  # is given the row and the column's width
    width: int  # the least
    priority: int  # where room is short, the highest number goes first
    right: bool = True
    fit_to: int = 0  # it widens to hold its text, up to this
    ideal: int = 0  # it widens to this before any extra column is added
    grow_to: int = 0  # it takes spare room, up to this
    relevant: Callable[[Row], object] | None = None  # it appears only if this is true of some row
    order: Callable[[Row], Any] | None = None  # the key to sort by in the TUI
    code: bool = False  # the page sets it in a fixed-width font
    tooltip: Callable[[Row], str | None] | None = None  # for the page: what the cell shortens or leaves out
    page_only: bool = False
    whole: bool = False  # it appears only with room for its text, since a cut number would mislead

    def applies_to(self, rows: Sequence[Row]) -> bool:
        return self.relevant is None or any(map(self.relevant, rows))


def number_column(
    title: str,
    help: str,
    value: Callable[[Row], float | None],
    form: Form,
    width: int,
    priority: int,
    *,
    always: bool = False,
    **options: Any,
) -> Column[Row]:
    """Return a column of numbers that sorts largest first. It appears if some row has a value, or `always`."""

    def largest_first(row: Row) -> tuple[bool, float]:
        number = value(row)
        return number is None, -math.inf if number and math.isnan(number) else -(number or 0)

    options.setdefault("relevant", None if always else lambda row: value(row) is not None)
    return Column(title, help, lambda row, _: show(value(row), form), width, priority, order=largest_first, **options)


def text_column(
    title: str, help: str, text: Callable[[Row], str | None], width: int, priority: int, role: str = "", **options: Any
) -> Column[Row]:
    """Return a column of text in one style, where None is unknown. By default it appears if some row has text."""

    def cell(row: Row, _: int) -> Line:
        return DASH if (words := text(row)) is None else [(words, role)]

    defaults: dict[str, Any] = {"right": False, "relevant": text, "order": lambda row: text(row) or ""}
    return Column(title, help, cell, width, priority, **defaults | options)


def with_priorities(columns: Sequence[Column[Row]], priorities: Mapping[str, int]) -> list[Column[Row]]:
    """Return the columns, with new priorities for those whose titles are given."""
    return [replace(each, priority=priorities.get(each.title, each.priority)) for each in columns]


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
        line: Line = []
        gap = " " * self.gap, ""
        for column, width in self.columns:
            line += _fit_cell(width, column.right, *column.cell(row, width))
            line.append(gap)
        return line[:-1]

    def column_at(self, x: int) -> Column[Row] | None:
        for column, width in self.columns:
            x -= width + self.gap
            if x < 0:
                return column
        return None

    def shows(self, title: str) -> bool:
        return any(column.title == title for column, _ in self.columns)


def lay_out(columns: Sequence[Column[Row]], rows: Sequence[Row], width: int) -> Layout[Row]:
    """Choose the columns that fit in a terminal of this width, and their widths."""
    columns = [each for each in columns if not each.page_only]
    gap = 2 if width >= min(15 * len(columns), 100) else 1
    widths: dict[int, int] = {}

    def room() -> int:
        return width + gap - sum(widths.values()) - gap * len(widths)

    def add(position: int) -> None:
        column = columns[position]
        if not column.applies_to(rows):
            return
        needed = _needed(column, rows)
        if (needed if column.whole or column.priority >= EXTRA else column.width) + gap <= room() or not widths:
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


@functools.lru_cache(maxsize=2048)
def _fit_cell(width: int, right: bool, *pieces: Piece) -> Line:
    """Most of a screen's cells are the same as a tick ago. The result is shared, and must not be changed."""
    return fit(list(pieces), width, right=right)


def _needed(column: Column[Row], rows: Sequence[Row]) -> int:
    if not column.fit_to:
        return column.width
    longest = max((width_of(column.cell(row, column.fit_to)) for row in rows), default=0)
    return max(column.width, min(longest, column.fit_to))
