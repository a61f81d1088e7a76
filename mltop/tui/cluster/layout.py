"""Divides the cluster screen's height."""

from collections.abc import Callable, Sequence

from mltop.tui.screens.overview_layout import SMALLEST_GRAPHS, TABLE_FRAME, TALLEST_GRAPHS, FindingLines

_ROOM_FOR_MAP, _ROOM_FOR_GROUPS, _ROOM_FOR_TRAFFIC = 8, 13, 38


def share_height(height: int, map_lines: Callable[[int], int], rows: Sequence[int], wanted: FindingLines) -> list[int]:
    """Return the heights of the graphs, map, hosts, groups, traffic and findings. 1 or 2 is text without a box.

    `map_lines` gives the map's height within a limit. `rows` counts the rows of hosts, groups and traffic.
    """
    findings = min(max(wanted.headline, 1), 2 if height >= 20 else 1) if height > 4 else 0
    traffic = int(height > _ROOM_FOR_GROUPS)
    room = height - findings - traffic
    tables = [count + TABLE_FRAME if count else 0 for count in rows]
    tables[1] = tables[1] if room >= _ROOM_FOR_GROUPS else 0
    most_lines = max((room - 10) * 3 // 5, room - 2 - sum(tables[:2]), 1)
    heat_map = lines + 2 if room >= _ROOM_FOR_MAP and (lines := map_lines(most_lines)) else 0
    room -= heat_map
    if traffic and tables[2] and (height >= _ROOM_FOR_TRAFFIC or sum(tables) <= room + traffic):
        room += traffic
        hosts, groups, traffic = _fairly(tables, room)
        spare = room - hosts - groups - traffic
    else:
        hosts, groups = _fairly(tables[:2], room)
        spare = room - hosts - groups
    more = wanted.extra_height(findings, spare)
    findings, spare = findings + more, spare - more
    graphs = min(spare, TALLEST_GRAPHS) if spare >= SMALLEST_GRAPHS and heat_map else 0
    return [graphs, heat_map, hosts + spare - graphs, groups, traffic, findings]


def _fairly(wanted: Sequence[int], room: int) -> list[int]:
    """Divide the room equally, and give what one panel does not need to the others."""
    given = [0] * len(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[at] = min(wanted[at], room // (len(wanted) - done))
        room -= given[at]
    return given
