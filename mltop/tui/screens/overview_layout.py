"""How the overview's height is shared. More room adds panels and graphs, never empty boxes."""

from typing import NamedTuple

_TABLE_FRAME = 3  # two borders and a heading
_SMALLEST_TABLE = _TABLE_FRAME + 1
_SMALLEST_GRAPHS, _TALLEST_GRAPHS = 5, 14
_TALLEST_NOTICES = 8


class Heights(NamedTuple):
    """Top to bottom. A height of 1 is a line without a box, and 0 is left out."""

    graphs: int
    gpus: int
    processes: int
    network: int
    notices: int


def share_height(height: int, gpu_rows: int, process_rows: int, link_rows: int, notice_lines: int) -> Heights:
    roomy = height >= 2 * _SMALLEST_TABLE + 2
    network, notices = int(roomy), int(roomy and notice_lines > 0)
    room = height - network - notices
    processes = max(process_rows, 1) + _TABLE_FRAME
    gpus = 1
    if gpu_rows:
        left_to_gpus = room - min(processes, max(room // 2 - 1, _SMALLEST_TABLE))
        gpus = min(gpu_rows + _TABLE_FRAME, max(left_to_gpus, 0))

    spare = room - gpus - processes
    if notices and spare >= (more := min(notice_lines + 2, _TALLEST_NOTICES) - 1):
        notices, spare = notices + more, spare - more
    if link_rows and network and spare >= (more := link_rows + _TABLE_FRAME - 1):
        network, spare = network + more, spare - more
    graphs = min(spare, _TALLEST_GRAPHS) if spare >= _SMALLEST_GRAPHS else 0
    return Heights(graphs, gpus, height - graphs - gpus - network - notices, network, notices)
