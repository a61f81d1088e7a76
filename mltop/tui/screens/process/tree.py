"""The stack tree."""

from typing import NamedTuple

from textual.geometry import Region

from mltop.tui.screens.process.calls import Node, Path
from mltop.tui.widgets.sheet import Border, Sheet
from mltop.tui.widgets.table import Table
from mltop.views.columns import Column
from mltop.views.lines import Line, plain
from mltop.views.op_table import share

_OPEN_FROM_PCT = 4
_SHOWN_FROM_PCT = 0.3


class _Row(NamedTuple):
    path: Path
    total_pct: float
    is_open: bool | None  # None for a leaf


class StackTree(Table[_Row]):
    def __init__(self) -> None:
        super().__init__(key=lambda row: row.path)
        self._opened: dict[Path, bool] = {}  # the branches that the user has opened or closed

    def toggle(self) -> None:
        if (row := self.selected) and row.is_open is not None:
            self._opened[row.path] = not row.is_open

    def show_calls(self, sheet: Sheet, region: Region, border: Border, root: Node) -> None:
        rows = []
        ahead: list[tuple[Path, Node]] = [((), root)]
        while ahead:  # without recursion, since the sampled program's may be deeper than ours can be
            path, node = ahead.pop()
            children = [entry for entry in node.children.items() if entry[1].total_pct >= _SHOWN_FROM_PCT]
            is_open = self._opened.get(path, not path or node.total_pct >= _OPEN_FROM_PCT)
            if path:
                rows.append(_Row(path, node.total_pct, is_open if children else None))
            if is_open:
                children.sort(key=lambda entry: entry[1].total_pct)
                ahead += [((*path, call), child) for call, child in children]
        self.update(rows, region, _COLUMNS)
        self.draw(sheet, border)


def _call(row: _Row, width: int) -> Line:
    call, depth = row.path[-1], len(row.path) - 1
    # Deep stacks start over at the left, with their depth written out.
    levels = max(width // 2, 1)
    indent = " " * (depth % levels) if depth < levels else f"{depth}".ljust(depth % levels)
    arrow = {None: "  ", True: "▾ ", False: "▸ "}[row.is_open]
    return [(indent + arrow, "dim"), (call.name, call.role), (f"  {call.site}", "dim")]


_COLUMNS: list[Column[_Row]] = [
    Column("TOTAL", "", lambda row, _: plain(share(min(row.total_pct, 100))), 5, 0),
    Column("CALL, AND THE LINE THAT MAKES IT", "", _call, 20, 1, right=False, grow_to=10_000),
]
