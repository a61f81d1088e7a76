"""The flame graph: callers above callees, each as wide as its share and in the colour of its largest phase."""

from typing import NamedTuple

from textual.geometry import Region

from mltop.tui.screens.process.calls import Call, Node, Path
from mltop.tui.widgets.sheet import Border, Sheet, inside
from mltop.tui.widgets.table import Pager
from mltop.views.lines import Line, dim, fit, head, join, plain, width_of
from mltop.views.op_table import share

# A call that is mostly one phase takes its colour. Others, such as the training loop itself, stay grey.
_ONE_PHASE = 0.8
_SHORTEST_LABEL = 3


class _Block(NamedTuple):
    path: Path
    node: Node
    x: int
    width: int


class Flame(Pager):
    def __init__(self) -> None:
        super().__init__()
        self._zoom: Path = ()
        self._selected: Path = ()
        self._levels: list[list[_Block]] = []

    def move(self, count: int) -> bool:
        """Select the caller, or going down, the widest callee."""
        for _ in range(min(abs(count), len(self._levels))):
            if count < 0:
                self._selected = self._selected[:-1] or self._selected
            elif below := [each for level in self._levels for each in level if each.path[:-1] == self._selected]:
                self._selected = max(below, key=lambda block: block.width).path
        if len(self._selected) < len(self._zoom):
            self._zoom = self._selected
        return True

    def move_sideways(self, count: int) -> bool:
        level = next((level for level in self._levels if len(level[0].path) == len(self._selected)), [])
        if self._selected in (paths := [block.path for block in level]):
            self._selected = paths[min(max(paths.index(self._selected) + count, 0), len(paths) - 1)]
        return True

    def click(self, x: int, y: int) -> bool:
        room = inside(self.region)
        row = self._top + y - room.y
        blocks = self._levels[row] if room.contains(x, y) and row < len(self._levels) else []
        block = next((block for block in blocks if 0 <= x - room.x - block.x < block.width), None)
        before, self._selected = self._selected, block.path if block else self._selected
        return block is not None and before == block.path

    def zoom_in(self) -> None:
        self._zoom = self._selected

    def zoom_out(self) -> bool:
        """Show the whole graph. Return False if it was shown already."""
        zoomed, self._zoom = bool(self._zoom), ()
        return zoomed

    def show_calls(self, sheet: Sheet, region: Region, border: Border, root: Node) -> None:
        room = inside(region)
        self._zoom, top = root.descend(self._zoom)
        self._levels = _lay_out(_Block(self._zoom, top, 0, room.width))
        visible = {block.path: block.node for level in self._levels for block in level}
        while self._selected and self._selected not in visible:
            self._selected = self._selected[:-1]
        self._selected = self._selected or next(iter(visible), ())
        row = len(self._selected) - max(len(self._zoom), 1)
        if border.focused:
            self._top = min(max(self._top, row - room.height + 1), row)
        else:
            self._top = len(self._levels)  # the leaves, since the outer calls of most programs are one column
        if self._selected and border.focused:
            call = self._selected[-1]
            pct = share(min(visible[self._selected].total_pct, 100))
            border = border._replace(bottom=join([[(pct, "bold")], plain(call.name), dim(call.site)]))
        keys = dim("esc shows all" if self._zoom else "enter zooms") if border.focused else []
        lines = [self._line(level, marked=border.focused) for level in self._levels]
        self.show(sheet, region, border._replace(top_right=join([border.top_right, keys])), lines)

    def _line(self, level: list[_Block], *, marked: bool) -> Line:
        line: Line = []
        reached = 0
        for block in level:
            (phase, most), *_ = block.node.phases.most_common(1)
            phase = phase if most >= _ONE_PHASE * block.node.phases.total() else "other"
            selected = marked and block.path == self._selected
            body = max(block.width - 1, 1)  # the last cell parts it from its neighbour
            name = [(block.path[-1].name, "selected" if selected else f"label.{phase}")]
            label = head(fit(name, max(width_of(name), 1)), body) if body >= _SHORTEST_LABEL else []
            filler = ("=" * (body - width_of(label)), "selected.fill" if selected else f"bar.{phase}")
            line += [(" " * (block.x - reached), ""), *label, filler]
            reached = block.x + body
        return line


def _lay_out(top: _Block) -> list[list[_Block]]:
    levels, level = [], [top]
    while level:
        levels.append(level)
        level = [child for block in level for child in _children(block)]
    return levels if top.path else levels[1:]


def _children(parent: _Block) -> list[_Block]:
    """Return the callees' blocks, ordered by calling line so that they stay in place as shares change."""
    blocks, reached, x = [], 0.0, parent.x
    for call, node in sorted(parent.node.children.items(), key=lambda entry: _position(entry[0])):
        reached += node.total_pct
        end = parent.x + round(parent.width * reached / (parent.node.total_pct or 1))
        if end > x and node.phases.total():
            blocks.append(_Block((*parent.path, call), node, x, end - x))
            x = end
    return blocks


def _position(call: Call) -> tuple[str, int, str]:
    file, _, line = call.site.rpartition(":")
    return file, int(line) if line.isdecimal() else 0, call.name
