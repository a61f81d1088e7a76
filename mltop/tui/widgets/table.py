"""Panels that scroll: a table with a selection, and plain text."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic

from textual.geometry import Region

from mltop.tui.widgets.sheet import Border, Sheet, inside
from mltop.views.bars import legend
from mltop.views.columns import Column, Layout, Row, lay_out
from mltop.views.lines import Line, dim, fit, join, width_of

_LONG = 100


class Pager:
    def __init__(self) -> None:
        self.region = Region()  # empty while it is not on the screen
        self._top = 0

    def move(self, count: int) -> bool:
        """Move by so many lines, and return False if it was already at that end."""
        self._top += count
        return True

    def move_sideways(self, count: int) -> bool:
        """Return False if this panel has no use for the left and right arrows."""
        return False

    def click(self, x: int, y: int) -> bool:
        """Select the clicked line, and return True if it was selected already."""
        return False

    def show(self, sheet: Sheet, region: Region, border: Border, lines: Sequence[Line], *pinned: Line) -> None:
        """Draw the lines that are scrolled to, below the `pinned` ones."""
        room = inside(region).height - len(pinned)
        border = self._scroll(region, border, len(lines), room)
        sheet.box(region, border, [*pinned, *lines[self._top : self._top + room]])

    def _scroll(self, region: Region, border: Border, count: int, room: int) -> Border:
        self.region = region
        self._top = max(min(self._top, count - room), 0)
        if count <= room or room < 1:
            return border
        return border._replace(bottom_right=dim(f"{self._top + 1}-{self._top + room} of {count}"))


class Table(Pager, Generic[Row]):
    """A table whose selection follows a row's key, wherever sorting moves the row."""

    def __init__(self, key: Callable[[Row], Hashable]) -> None:
        super().__init__()
        self.rows: Sequence[Row] = ()
        self.layout: Layout[Row] = Layout([], 1)
        self.start_at: Hashable = None  # the key of the row to select once there are rows
        self.sorted_by: str | None = None
        self.index = 0
        self._key = key
        self._moved = False  # by the user
        self._width = 0

    @property
    def selected(self) -> Row | None:
        return self.rows[self.index] if self.rows else None

    def update(
        self, rows: Sequence[Row], region: Region, columns: Sequence[Column[Row]], *, kept: bool = False
    ) -> None:
        """Take new rows and lay them out. A layout that is `kept` while the table scrolls is fitted to every row."""
        self.region = region
        if kept and rows is self.rows and region.width == self._width:
            return  # laying out reads every row, which a key need not wait for
        followed = self._key(self.rows[self.index]) if self.rows else self.start_at
        self.rows, self._width = rows, region.width
        self.select(followed)
        # Measuring every cell of a long table would cost more than drawing it.
        near = rows[max(self.index - region.height, 0) : self.index + region.height]
        self.layout = lay_out(columns, near if len(rows) > _LONG and not kept else rows, inside(region).width)

    def select(self, key: Hashable) -> None:
        found = (index for index, row in enumerate(self.rows) if self._key(row) == key)
        self.index = next(found, max(min(self.index, len(self.rows) - 1), 0))

    def move(self, count: int) -> bool:
        self._moved = True
        before, self.index = self.index, max(min(self.index + count, len(self.rows) - 1), 0)
        return self.index != before

    def click(self, x: int, y: int) -> bool:
        self._moved = True
        index = self._top + y - self.region.y - 2
        if not (self.region.y + 2 <= y < self.region.bottom - 1 and index < len(self.rows)):
            return False
        before, self.index = self.index, index
        return index == before

    def heading_at(self, x: int, y: int) -> Column[Row] | None:
        return self.layout.column_at(x - self.region.x - 2) if y == self.region.y + 1 else None

    def draw(self, sheet: Sheet, border: Border, *, empty: Sequence[Line] = (), always_marked: bool = False) -> None:
        """Draw the rows, or the `empty` lines in place of a table that has none."""
        if empty and not self.rows:
            sheet.box(self.region, border, empty)
            return
        room, width = max(inside(self.region).height - 1, 0), inside(self.region).width
        if room:
            self._top = min(max(self._top, self.index - room + 1), self.index)
        border = self._scroll(self.region, border, len(self.rows), room)
        lines = [self.layout.line(row) for row in self.rows[self._top : self._top + room]]
        marked = self.index - self._top
        if border.focused and 0 <= marked < len(lines):
            lines[marked] = [(text, role if _is_bar(role) else "selected") for text, role in fit(lines[marked], width)]
        pointer = marked + 1 if lines and (border.focused or always_marked) else None
        sheet.box(self.region, border, [self.layout.heading(self.sorted_by), *lines], pointer)


class SortedTable(Table[Row]):
    """A table whose order and filter the user chooses. A subclass applies them."""

    def __init__(self, key: Callable[[Row], Hashable]) -> None:
        super().__init__(key)
        self.filter = ""
        self.reverse = False

    def sort_by_next(self, count: int) -> None:
        titles = [None, *(column.title for column, _ in self.layout.columns if column.order)]
        position = titles.index(self.sorted_by) if self.sorted_by in titles else 0
        self.sorted_by = titles[(position + count) % len(titles)]

    def show_all(self) -> bool:
        """Clear the filter, and return False if there was none."""
        before, self.filter = self.filter, ""
        return bool(before)

    def matches(self, *texts: str | None) -> bool:
        text = " ".join(filter(None, texts)).casefold()
        return all(word in text for word in self.filter.casefold().split())

    def annotate(
        self, border: Border, shares: Iterable[Mapping[str, float]], narrowed: str | None = None, arranged: str = ""
    ) -> Border:
        """Return the border with the filter and the order after its title, and a legend of these phases."""
        order = self.sorted_by and f"by {self.sorted_by.strip()}"
        modes = self.filter and f"/{self.filter}", narrowed, order, self.reverse and "reversed", arranged
        heading = join([border.title, *([(mode, "warning")] for mode in modes if mode)])
        key = legend(shares, inside(self.region).width - width_of(heading) - 5)
        return border._replace(title=heading, top_right=key)


def _is_bar(role: str) -> bool:
    return role.startswith(("bar.", "label."))
