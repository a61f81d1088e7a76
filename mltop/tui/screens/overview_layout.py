"""Divides the overview's height. More room adds panels and graphs, never empty boxes."""

from typing import NamedTuple

TABLE_FRAME = 3  # two borders and a heading
_SMALLEST_TABLE = TABLE_FRAME + 1
SMALLEST_GRAPHS, TALLEST_GRAPHS = 5, 14
_MOST_BRIEF_LINES = 8
_ROOM_FOR_TWO_LINES = 22


class FindingLines(NamedTuple):
    """The lines that the findings need in each of their forms. The last two get a box around them."""

    headline: int
    brief: int
    full: int

    def extra_height(self, given: int, spare: int) -> int:
        """Return the lines to add to those `given` for the fullest boxed form that fits, or 0."""
        boxed = (self.full + 2, self.brief + 2) if self.brief else ()
        return next((each - given for each in boxed if each - given <= spare), 0)


def share_height(height: int, gpu_rows: int, process_rows: int, link_rows: int, wanted: FindingLines) -> list[int]:
    """Return the heights of the graphs, GPUs, processes, network and findings. 1 or 2 is text without a box."""
    roomy = height >= 2 * _SMALLEST_TABLE + 2
    network, findings = int(roomy), int(height > 0 and (roomy or wanted.headline > 0))
    findings = max(findings, wanted.headline if height >= _ROOM_FOR_TWO_LINES else 0)
    room = height - network - findings
    processes = max(process_rows, 1) + TABLE_FRAME
    gpus = 1
    if gpu_rows:
        left_to_gpus = room - min(processes, max((room - 3) // 2, _SMALLEST_TABLE))
        gpus = min(gpu_rows + TABLE_FRAME, left_to_gpus) if left_to_gpus >= _SMALLEST_TABLE else 1

    spare = room - gpus - processes
    more = wanted._replace(brief=min(wanted.brief, _MOST_BRIEF_LINES)).extra_height(findings, spare)
    findings, spare = findings + more, spare - more
    if link_rows and network and spare >= (more := link_rows + TABLE_FRAME - 1):
        network, spare = network + more, spare - more
    graphs = min(spare, TALLEST_GRAPHS) if spare >= SMALLEST_GRAPHS else 0
    return [graphs, gpus, height - graphs - gpus - network - findings, network, findings]
