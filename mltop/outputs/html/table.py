"""The tables and styled lines of `mltop.views`, as HTML."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from mltop.outputs.html.markup import Content, Html, tag
from mltop.outputs.html.parts import DASH, colour_of, dim, stacked_bar, swatch
from mltop.views import figures
from mltop.views.columns import EXTRA, Column, Row
from mltop.views.lines import Line, text_of, width_of

# Cells are drawn this wide, so that no text is cut and each character of a bar stands for 0.1%.
CELL_WIDTH = 1000
_FOLD = 500  # rows that a browser lays out without a wait
# Widths in characters, as page.css has them. A column that needs N is hidden in a narrower table by the class `wN`.
_BAR, _WRAPPED_CODE, _LONGEST_TEXT, _PADDING = 10, 16, 26, 1.4
_NEEDS = range(36, 200, 2)
COLUMN_STYLE = "".join(f"@container (width < {each}ch) {{ .w{each} {{ display: none; }} }}\n" for each in _NEEDS)

_CLASSES = {"fault": "flag critical", "warning": "flag warning", "good": "flag good", "accent": "accent"}


def styled(line: Line) -> Content:
    """Return the line as spans, with a phase bar or a meter as SVG."""
    if _is_meter(line):
        return stacked_bar({line[0][1].removeprefix("phase."): 100 * text_of(line).count("■") / CELL_WIDTH})
    cells, spans = Counter[str](), []
    for text, role in line:
        kind, _, phase = role.partition(".")
        if kind in ("bar", "label"):
            cells[phase] += len(text)
        elif text:
            spans.append(_span(text, role))
    if not cells:
        return spans
    bar = stacked_bar({phase: 100 * count / cells.total() for phase, count in cells.items()})
    return tag("div", bar, tag("span", spans), class_="phases") if spans else bar


def _span(text: str, role: str) -> Content:
    if [(text, role)] == figures.DASH:
        return DASH
    if role.startswith("phase."):
        return swatch(text, colour_of(role.removeprefix("phase.")))
    if role in _CLASSES:
        return tag("span", text, class_=_CLASSES[role])
    return dim(text) if role == "dim" else tag("b", text) if role else text


class Table(Generic[Row]):
    """A table without the columns that are unknown in every row. A narrow one hides columns by their priority."""

    def __init__(
        self,
        columns: Sequence[Column[Row]],
        rows: Sequence[Row],
        cells: Mapping[str, Callable[[Row], Content]] | None = None,
    ) -> None:
        """`cells`, by a column's title, draw what only a page can have, such as a link."""
        self._rows, self._cells = rows, cells or {}
        columns = [each for each in columns if each.applies_to(rows)]
        # The first column that can grow takes the spare room, or else the last.
        self._wide = wide = next((each for each in columns if each.grow_to), columns[-1] if columns else None)
        widths = {each: width for each in columns if (width := _width(each, rows, wide=each is wide))}
        needs = _needs(widths)
        self._classes = {column: _classes(column, needs[column], wide=column is wide) for column in widths}

    def draw(self) -> Html:
        return self._draw(self._rows, None)

    def folded(self, first: int, things: str, under: Callable[[Row], Content] | None = None) -> Content:
        """Return the `first` rows, and the rest in folds. `under` draws the rows that stand under each."""

        def fold(start: int) -> Html:
            some = self._rows[start : start + _FOLD]
            summary = tag("summary", f"{things} {start + 1:,} to {start + len(some):,} of {len(self._rows):,}")
            return tag("details", summary, self._draw(some, under), class_="more")

        return self._draw(self._rows[:first], under), list(map(fold, range(first, len(self._rows), _FOLD)))

    def row(self, row: Row) -> Html:
        return tag("tr", (self._cell(column, row) for column in self._classes))

    def fold_row(self, summary: str) -> Html:
        """Return a row that hides the rest of its group until it is opened."""
        *blank, last = self._classes.values()
        switch = tag("td", tag("details", tag("summary", summary)), class_=last)
        return tag("tr", (tag("td", class_=classes) for classes in blank), switch, class_="fold")

    def _draw(self, rows: Sequence[Row], under: Callable[[Row], Content] | None) -> Html:
        head = (
            tag("th", column.title.strip(), class_=classes, title=column.help or None)
            for column, classes in self._classes.items()
        )
        if under:
            bodies = [tag("tbody", self.row(each), under(each), class_="grouped") for each in rows]
        else:
            bodies = [tag("tbody", map(self.row, rows))]
        return tag("div", tag("table", tag("thead", tag("tr", head)), bodies), class_="scrolls")

    def _cell(self, column: Column[Row], row: Row) -> Html:
        tooltip = column.tooltip(row) if column.tooltip else None
        if special := self._cells.get(column.title):
            return tag("td", special(row), class_=self._classes[column], title=tooltip or None)
        line = column.cell(row, CELL_WIDTH)
        if len(text := text_of(line)) > _LONGEST_TEXT and not _has_bar(line):
            tooltip = tooltip or text
            if column is not self._wide:  # the cell knows best what to leave out, such as the middle of a path
                line = column.cell(row, _LONGEST_TEXT)
        return tag("td", styled(line), class_=self._classes[column], title=tooltip or None)


def keep_notable(rows: Sequence[Row], is_notable: Callable[[Row], bool], most: int) -> list[Row]:
    """Return at most so many rows, in their order. The notable ones are the last to be left out."""
    kept = sorted(range(len(rows)), key=lambda at: not is_notable(rows[at]))[:most]
    return [rows[at] for at in sorted(kept)]


def _is_meter(line: Line) -> bool:
    return len(text := text_of(line)) == CELL_WIDTH and not text.strip("■·")


def _has_bar(line: Line) -> bool:
    return _is_meter(line) or any(role.startswith("label.") for _, role in line)


def _width(column: Column[Row], rows: Sequence[Row], *, wide: bool) -> int:
    """Return the characters that the column needs, or 0 if it has nothing to show."""
    lines = [column.cell(row, CELL_WIDTH) for row in rows]
    if wide or any(map(_has_bar, lines)):
        return max(_BAR, len(column.title), min(column.width, _WRAPPED_CODE) * column.code)
    if all(line == figures.DASH or not text_of(line) for line in lines):
        return 0
    return min(max(len(column.title), *map(width_of, lines)), _LONGEST_TEXT)


def _needs(widths: Mapping[Column[Row], int]) -> dict[Column[Row], float]:
    """Return the width of table that each column needs: its own, and that of all that matter more."""
    needs, used = {}, 0.0
    spare = sum(max(column.ideal - width, 0) for column, width in widths.items())
    for column in sorted(widths, key=lambda each: each.priority):
        used += widths[column] + _PADDING
        needs[column] = used + spare * (column.priority >= EXTRA) if column.priority else 0
    return needs


def _classes(column: Column[Row], need: float, *, wide: bool) -> str:
    steps = math.ceil((min(need, _NEEDS[-1]) - _NEEDS.start) / _NEEDS.step)
    applies = {"number": column.right, "wide": wide, "code": column.code, "extra": column.priority >= EXTRA}
    names = [name for name, holds in applies.items() if holds]
    return " ".join([*names, f"w{_NEEDS[steps]}"] if steps > 0 else names)
