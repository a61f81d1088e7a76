"""The keys, and what each figure means."""

from collections.abc import Iterable, Sequence
from typing import Any

from textual.geometry import Region

from mltop.model.profile import PHASES
from mltop.model.snapshot import Snapshot
from mltop.tui.screens.base import TextScreen
from mltop.tui.widgets.sheet import Border, Sheet, inside, title
from mltop.views.bars import phase_bar, phase_name
from mltop.views.cluster.groups import GROUP_COLUMNS
from mltop.views.cluster.heat_cells import FAULT, GPU_METRICS, RANK_METRICS, SILENT
from mltop.views.cluster.hosts import HOST_COLUMNS
from mltop.views.cluster.traffic import TRAFFIC_COLUMNS
from mltop.views.collective_table import COLLECTIVE_COLUMNS
from mltop.views.columns import Column
from mltop.views.gpu_table import gpu_columns
from mltop.views.job_table import JOB_COLUMNS
from mltop.views.lines import Line, beside, join, wrap
from mltop.views.link_table import link_columns
from mltop.views.palette import HEAT_LEVELS
from mltop.views.process_table import process_columns

_KEYS = {
    "q F10 Ctrl-C": "Quit mltop, never the job",
    "? h F1": "This help",
    "↑ ↓ wheel click": "Select. Also PgUp, PgDn, Home and End",
    "Enter Esc": "Open the selected process, GPU or link, or a finding's evidence, and go back",
    "F": "Findings: what is slow, stuck or dead, what to do, the evidence, and which checks were skipped",
    "Tab": "Next panel",
    "1 to 7": "Zoom a panel",
    "/ F4": "Filter processes by any text in their row",
    "u": "Only my processes",
    ", . F6": "Sort column. Clicking a heading sorts too",
    "I": "Reverse the order",
    "t F5": "Tree of launcher, ranks and workers",
    "e": "Environment, with secrets masked",
    "k F9": "Send a signal, always confirmed",
    "Space": "Pause",
    "← →": "While paused, step through history",
    "[ ]": "Previous and next rank, or GPU",
    "f": "Unfold framework frames in the stack tree and the flame graph",
    "5": "Flame graph. Arrows select, Enter zooms in, Esc zooms out",
    "T": "Threads",
    "S": "A process's progress in full, and its settings with the lines that make them",
    "w": "Window of the shares: 10 s, 30 s or 2 min",
    "n": "Native stacks, to see inside backward. It stops the job briefly, and asks first",
    "s": "Read an inference server's metrics. It talks to the server, and asks first",
    "c": "Capture exact op and kernel times, in a job that `mltop run` started. It slows the job, and asks first",
    "C": "The latest such capture",
    "N": "The network: links, their health, each job's traffic and collectives, and NCCL",
    "x": "Export the history as a trace for Perfetto",
}
_REPLAY_KEYS = {
    "Space": "Pause and play",
    "Left Right": "Step by one snapshot",
    "- +": "Slower and faster",
    "< >": "Jump by 10 s",
    "( )": "Jump by 5 min",
    "{ }": "Jump by a twentieth of the run",
    "0 $": "The start, and the end, where it follows a recording that is still being written",
    "g": "Go to a time that you type. A click on the strip goes there too",
    "j J": "Jump to where the next or the previous finding begins",
}
_CLUSTER_KEYS = {
    "Enter Esc": "Open the selected host, GPU or rank in its usual screens, and come back",
    "m M": "The map's next and previous figure",
    "r": "A map of the ranks, or of the GPUs",
    "Arrows": "In the map, select a cell",
    "/ , . I": "Filter and sort the hosts",
    "1 to 5": "Zoom a panel. The map then shows more",
}
_MAP: list[tuple[Line, str]] = [
    ([(str(level), f"heat.{level}") for level in range(HEAT_LEVELS)], "Tenths of the scale"),
    (
        [("-", "dim"), (" ", ""), (SILENT, "warning"), (" ", ""), (FAULT, "fault")],
        "Unknown; no answer; lost or stopped",
    ),
    ([("oddest of each", "dim")], "A cell stands for several, and shows the one furthest from the median of its role"),
    *(([(each.title, "bold")], f"GPU: {each.help}") for each in GPU_METRICS),
    *(([(each.title, "bold")], f"Rank: {each.help}") for each in RANK_METRICS),
]
_LIVE_KEYS = ("e", "k F9", "w", "n", "s", "c", "C", "Space", "← →")
_SEEK_BAR: list[tuple[Line, str]] = [
    ([("▂▅█", "accent")], "How busy the GPUs were, or without any, the CPUs"),
    ([("!■■", "warning")], "A finding begins, and lasts"),
    ([("●", "selected")], "The moment shown"),
]
_SEVERITIES: list[tuple[Line, str]] = [
    ([("! CRITICAL", "fault")], "The job is stuck, or hardware has failed"),
    ([("! WARNING", "warning")], "It costs the job real time"),
    ([("· INFO", "dim")], "Worth knowing. A finding that has ended is dim too, and stays while the history holds it"),
    ([("+2", "bold")], "The number of other findings and notices, in the colour of the worst"),
]
_HOST_TIME = (
    "Samples show where the host thread is. A GPU runs its kernels later, so their time lands wherever the host next "
    "waits: in sync, transfer or backward. Data loading and other host work cost time only while the GPU is underused."
)
_TERM_WIDTH = 17


class HelpScreen(TextScreen):
    BINDINGS = [("question_mark,h,f1", "back")]

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        width = inside(region).width

        def section(name: str, entries: Iterable[tuple[Line, str]]) -> list[Line]:
            lines: list[Line] = [[(name, "title")]]
            for term, meaning in entries:
                lines += beside(term, wrap(meaning, width - _TERM_WIDTH), _TERM_WIDTH)
            return [*lines, []]

        def keys(meanings: dict[str, str]) -> list[tuple[Line, str]]:
            return [([(key, "key")], does) for key, does in meanings.items()]

        def explained(columns: Sequence[Column[Any]]) -> list[tuple[Line, str]]:
            return [([(column.title.strip(), "bold")], column.help) for column in columns if column.help]

        phases = ((join([phase_bar({phase: 1}, 2), phase_name(phase)], " "), text) for phase, text in PHASES.items())
        replay = self.context.replay
        losses = replay.showing.losses if replay else ()
        cluster = {
            "Cluster": keys(_CLUSTER_KEYS),
            "Map": _MAP,
            "Hosts, ranks and traffic": explained([*HOST_COLUMNS, *GROUP_COLUMNS, *TRAFFIC_COLUMNS]),
        }
        lines = [
            *(section("Losses", (([("! LOST", "warning")], loss) for loss in losses)) if losses else ()),
            *(section("Replay", [*keys(_REPLAY_KEYS), *_SEEK_BAR]) if replay else ()),
            *(line for each in cluster.items() if self.context.playback.summary for line in section(*each)),
            *section("Keys", keys({key: does for key, does in _KEYS.items() if not (replay and key in _LIVE_KEYS)})),
            *section("Findings", _SEVERITIES),
            *section("GPUs", explained(gpu_columns(snapshot.gpus))),
            *section("Processes", explained(process_columns(snapshot.time))),
            *section("Phases", phases),
            *wrap(_HOST_TIME, width),
            [],
            *section("Network", explained([*link_columns(), *JOB_COLUMNS])),
            *section("Collectives", explained(COLLECTIVE_COLUMNS)),
            *wrap("A dash is a figure that is unknown. It never means zero.", width),
        ]
        self.pager.show(sheet, region, Border(title("Help"), focused=True), lines)
