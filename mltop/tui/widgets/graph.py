"""A figure's history on a fixed scale."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from textual.geometry import Region

from mltop.model.history import History
from mltop.model.snapshot import Snapshot
from mltop.model.units import duration
from mltop.tui.widgets.sheet import Border, Sheet, inside, side_by_side
from mltop.views.bars import BLOCKS
from mltop.views.figures import show
from mltop.views.lines import Line

_NARROWEST = 26


class Graph(NamedTuple):
    title: str
    figure: Callable[[Snapshot], float | None]
    form: Callable[[float], str]
    role: str
    limit: float | None = None  # without one, the scale is `floor` doubled until the peak fits
    floor: float = 100
    name: str | None = None  # a unique key, under which the history caches the values


def doubled(floor: float, peak: float) -> float:
    """Return `floor`, doubled until it reaches `peak`."""
    return floor * 2.0 ** math.ceil(math.log2(max(peak, floor) / floor))


def draw_graphs(sheet: Sheet, region: Region, graphs: Sequence[Graph], history: History) -> None:
    """Draw as many of the graphs as fit side by side."""
    graphs = graphs[: max(region.width // _NARROWEST, 1)]
    if graphs and region.height > 2:
        for graph, box in zip(graphs, side_by_side(region, len(graphs)), strict=True):
            _draw_graph(sheet, box, graph, history)


def _draw_graph(sheet: Sheet, region: Region, graph: Graph, history: History) -> None:
    room = inside(region)
    values = history.series(graph.figure, max(room.width, 1), graph.name)
    peak = max(filter(None, values), default=0)
    limit = graph.limit or doubled(graph.floor, peak)
    # Zero draws the thinnest line, so that it differs from a gap.
    eighths = [0 if value is None else max(round(8 * room.height * value / limit), 1) for value in values]
    lines: list[Line] = []
    for below in reversed(range(0, 8 * room.height, 8)):
        blocks = [BLOCKS[8 if count > 8 + below else count - below if count > below else 0] for count in eighths]
        lines.append([("".join(blocks), graph.role)])
    shown = min(room.width, len(history.snapshots))
    span_s = (history.snapshots[-1].time - history.snapshots[-shown].time).total_seconds()
    border = Border(
        title=[(f"{graph.title} ", "bold"), *show(values[-1], graph.form)],
        top_right=[(f"of {graph.form(limit).lstrip('~')}", "dim")] if graph.form(limit) != "100%" else [],
        bottom_right=[(f"last {duration(round(span_s))}", "dim")],
    )
    sheet.box(region, border, lines)
