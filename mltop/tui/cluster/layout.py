"""How the cluster screen's height is shared."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mltop.tui.screens.overview_layout import SMALLEST_GRAPHS, TABLE_FRAME, TALLEST_GRAPHS, FindingLines

_ROOM_FOR_MAP, _ROOM_FOR_GROUPS, _ROOM_FOR_TRAFFIC = 8, 13, 38


class Heights(NamedTuple):
    """Top to bottom. A height of 1 or 2 is text without a box, and 0 is left out."""

    graphs: int
    heat_map: int
    hosts: int
    groups: int
    traffic: int
    findings: int


def share_height(height: int, map_lines: Callable[[int], int], rows: Sequence[int], wanted: FindingLines) -> Heights:
    """`map_lines` is told the most that the map may have. `rows` are those of hosts, groups and traffic."""
    findings = min(max(wanted.headline, 1), 1 + (height >= 20)) * (height > 4)
    traffic = int(height > _ROOM_FOR_GROUPS)
    room = height - findings - traffic
    tables = [count and count + TABLE_FRAME for count in rows]
    tables[1] *= room >= _ROOM_FOR_GROUPS
    most_lines = max((room - 10) * 3 // 5, room - 2 - sum(tables[:2]), 1)
    heat_map = lines + 2 if room >= _ROOM_FOR_MAP and (lines := map_lines(most_lines)) else 0
    room -= heat_map
    if traffic and tables[2] and (height >= _ROOM_FOR_TRAFFIC or sum(tables) <= room + traffic):
        hosts, groups, traffic = _fairly(tables, room := room + traffic)
        spare = room - hosts - groups - traffic
    else:
        hosts, groups = _fairly(tables[:2], room)
        spare = room - hosts - groups
    boxed = (wanted.full + 2, wanted.brief + 2) if wanted.brief else ()
    if more := next((each - findings for each in boxed if each - findings <= spare), 0):
        findings, spare = findings + more, spare - more
    graphs = min(spare, TALLEST_GRAPHS) if spare >= SMALLEST_GRAPHS and heat_map else 0
    return Heights(graphs, heat_map, hosts + spare - graphs, groups, traffic, findings)


def _fairly(wanted: Sequence[int], room: int) -> list[int]:
    """Equal shares, and what one does not need goes to the others."""
    given = [0] * len(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[at] = min(wanted[at], room // (len(wanted) - done))
        room -= given[at]
    return given
