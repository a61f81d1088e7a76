"""How the overview's height is shared. More room adds panels and graphs, never empty boxes."""

from typing import NamedTuple

TABLE_FRAME = 3  # two borders and a heading
_SMALLEST_TABLE = TABLE_FRAME + 1
SMALLEST_GRAPHS, TALLEST_GRAPHS = 5, 14
_TALLEST_BRIEF = 10
_ROOM_FOR_TWO_LINES = 22


class Heights(NamedTuple):
    """Top to bottom. A height of 1 or 2 is text without a box, and 0 is left out."""

    graphs: int
    gpus: int
    processes: int
    network: int
    findings: int


class FindingLines(NamedTuple):
    """What the findings need in each of their forms. The last two have a box around them."""

    headline: int
    brief: int
    full: int


def share_height(height: int, gpu_rows: int, process_rows: int, link_rows: int, wanted: FindingLines) -> Heights:
    roomy = height >= 2 * _SMALLEST_TABLE + 2
    network, findings = int(roomy), int(height > 0 and (roomy or wanted.headline > 0))
    findings = max(findings, wanted.headline * (height >= _ROOM_FOR_TWO_LINES))
    room = height - network - findings
    processes = max(process_rows, 1) + TABLE_FRAME
    gpus = 1
    if gpu_rows:
        left_to_gpus = room - min(processes, max((room - 3) // 2, _SMALLEST_TABLE))
        gpus = min(gpu_rows + TABLE_FRAME, left_to_gpus) if left_to_gpus >= _SMALLEST_TABLE else 1

    spare = room - gpus - processes
    boxed = (wanted.full + 2, min(wanted.brief + 2, _TALLEST_BRIEF)) if wanted.brief else ()
    if more := next((each - findings for each in boxed if each - findings <= spare), 0):
        findings, spare = findings + more, spare - more
    if link_rows and network and spare >= (more := link_rows + TABLE_FRAME - 1):
        network, spare = network + more, spare - more
    graphs = min(spare, TALLEST_GRAPHS) if spare >= SMALLEST_GRAPHS else 0
    return Heights(graphs, gpus, height - graphs - gpus - network - findings, network, findings)
