"""Divides the height of the overview and of the cluster screen. More room adds panels and graphs, never empty boxes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

TABLE_FRAME = 3  # two borders and a heading
_SMALLEST_TABLE = TABLE_FRAME + 1
_SMALLEST_GRAPHS, _TALLEST_GRAPHS = 5, 14
_MOST_SUMMARY_LINES = 8
_ROOM_FOR_TWO_LINES = 22
_ROOM_FOR_MAP, _ROOM_FOR_GROUPS, _ROOM_FOR_TRAFFIC = 8, 13, 38


class FindingLines(NamedTuple):
    """The lines that the findings need in each of their forms. The last two get a box around them."""

    headline: int
    summaries: int
    advice: int

    def extra_height(self, given: int, spare: int) -> int:
        """Return the lines to add to those `given` for the fullest boxed form that fits, or 0."""
        boxed = (self.advice + 2, min(self.summaries, _MOST_SUMMARY_LINES) + 2) if self.summaries else ()
        return next((each - given for each in boxed if each - given <= spare), 0)


def overview_heights(height: int, gpu_rows: int, process_rows: int, link_rows: int, wanted: FindingLines) -> list[int]:
    """Return the heights of the findings, processes, GPUs, network and graphs. 1 or 2 is text without a box."""
    roomy = height >= 2 * _SMALLEST_TABLE + 2
    network, findings = int(roomy), wanted.headline if height >= _ROOM_FOR_TWO_LINES else int(height > 0)
    room = height - network - findings
    processes = max(process_rows, 1) + TABLE_FRAME
    gpus = 1
    if gpu_rows:
        left_to_gpus = room - min(processes, max((room - 3) // 2, _SMALLEST_TABLE))
        gpus = min(gpu_rows + TABLE_FRAME, left_to_gpus) if left_to_gpus >= _SMALLEST_TABLE else 1

    spare = room - gpus - processes
    more = wanted.extra_height(findings, spare)
    findings, spare = findings + more, spare - more
    if link_rows and network and spare >= (more := link_rows + TABLE_FRAME - 1):
        network, spare = network + more, spare - more
    graphs = min(spare, _TALLEST_GRAPHS) if spare >= _SMALLEST_GRAPHS else 0
    return [findings, processes if graphs else processes + spare, gpus, network, graphs]


def cluster_heights(
    height: int, map_lines: Callable[[int], int], rows: Sequence[int], wanted: FindingLines
) -> list[int]:
    """Return the heights of the findings, groups, map, hosts, traffic and graphs. 1 or 2 is text without a box.

    `map_lines` gives the map's height within a limit. `rows` counts the rows of hosts, groups and traffic.
    """
    findings = min(wanted.headline, 2 if height >= 20 else 1) if height > 4 else 0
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
    graphs = min(spare, _TALLEST_GRAPHS) if spare >= _SMALLEST_GRAPHS and heat_map else 0
    return [findings, groups, heat_map, hosts + spare - graphs, traffic, graphs]


def _fairly(wanted: Sequence[int], room: int) -> list[int]:
    """Divide the room equally, and give what one panel does not need to the others."""
    given = [0] * len(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[at] = min(wanted[at], room // (len(wanted) - done))
        room -= given[at]
    return given
