"""Places the process screen's panels. One that gets no room can still be zoomed."""

from textual.geometry import Region

from mltop.tui.widgets.sheet import side_by_side, stacked

_WIDE = 110
_SMALLEST_PHASES = 5
_SMALLEST_TABLE = 5
_TIMELINE = 5
_FLAME = 10


def arrange(region: Region, phase_count: int, rank_count: int) -> list[Region]:
    """Return the regions of the graphs and the timeline, and then the panels' in the order of their zoom keys."""
    wide, has_ranks = region.width >= _WIDE, rank_count > 1
    graphs = min(region.height // 6, 10) if region.height >= 30 else 0
    timeline = _TIMELINE if region.height >= 26 else 3 if region.height >= 18 else 0
    room = region.height - graphs - timeline
    wanted = max(phase_count + 2, 6, rank_count + 3 if wide and has_ranks else 0)
    top = min(wanted, room * 2 // 5 if wide else room // 3)
    top = top if top >= _SMALLEST_PHASES else 1
    graph_area, upper, timeline_area, lower = stacked(region, [graphs, top, timeline, room - top])

    phases, beside = side_by_side(upper, 2) if wide and top > 1 else (upper, Region())
    ranks, threads = (beside, Region()) if has_ranks else (Region(), beside)
    ops, tree, flame = lower, Region(), Region()
    if wide:
        ops, tree = side_by_side(lower, 2)
        if tree.height >= _FLAME + _SMALLEST_TABLE + 2:
            flame, tree = stacked(tree, [_FLAME, tree.height - _FLAME])
    elif lower.height >= 2 * _SMALLEST_TABLE:
        ops, tree = stacked(lower, [lower.height - lower.height // 2, lower.height // 2])
    return [graph_area, timeline_area, phases, ranks, ops, tree, flame, threads]
