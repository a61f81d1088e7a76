"""A figure's history on a fixed scale."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from textual.geometry import Region

from mltop.model.history import History
from mltop.model.snapshot import Snapshot
from mltop.model.units import duration
from mltop.tui.widgets.sheet import Border, Sheet, inside, side_by_side
from mltop.views.bars import blocks, heights
from mltop.views.figures import ABSURD, show

_NARROWEST = 26


class Graph(NamedTuple):
    title: str
    figure: Callable[[Snapshot], float | None]
    form: Callable[[float], str]
    role: str
    limit: float | None = None  # without one, the scale is `floor` doubled until the peak fits
    floor: float = 100
    name: Hashable = None  # a unique key, under which the history caches the values
    slow: bool = False  # it changes little from one snapshot to the next, so it is drawn over the whole history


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
    values = (history.overall if graph.slow else history.series)(graph.figure, max(room.width, 1), graph.name)
    plotted = [value for value in values if value and abs(value) < ABSURD]  # without NaN
    peak, lowest = max(plotted, default=0), min(plotted, default=0)
    limit = graph.limit or doubled(graph.floor, peak)
    depth = doubled(graph.floor, -lowest) if lowest < 0 else 0  # of the scale below zero, as for some losses
    eighths = heights([None if value is None else value + depth for value in values], limit + depth, 8 * room.height)
    lines = [blocks(eighths, below, graph.role) for below in reversed(range(0, 8 * room.height, 8))]
    scale = f"{graph.form(-depth)} to {graph.form(limit if peak > 0 else 0)}" if depth else f"of {graph.form(limit)}"
    latest = graph.figure(history.snapshots[-1])
    shown = len(history.snapshots) if graph.slow else min(room.width, len(history.snapshots))
    span_s = (history.snapshots[-1].time - history.snapshots[-shown].time).total_seconds()
    border = Border(
        title=[(f"{graph.title} ", "bold"), *show(latest, graph.form)],
        top_right=[(scale.replace("~", ""), "dim")] if scale != "of 100%" and (plotted or not graph.slow) else [],
        bottom_right=[(f"last {duration(round(span_s))}", "dim")],
    )
    sheet.box(region, border, lines)
