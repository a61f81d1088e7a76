"""One GPU: its history, its figures, its health, what bounds it, and the processes that use it."""

import functools
import math
from collections.abc import Callable

from msgspec.structs import replace
from textual.geometry import Region

from mltop.model.gpu import Gpu
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.model.units import byte_rate, percent, size
from mltop.tui.context import Context
from mltop.tui.screens.gpu_facts import device_lines, health_lines
from mltop.tui.screens.process.screen import ProcessScreen
from mltop.tui.screens.process_actions import ProcessActions
from mltop.tui.widgets.graph import Graph, draw_graphs
from mltop.tui.widgets.plot import draw_plot, name_bound
from mltop.tui.widgets.sheet import Border, Sheet, inside, stacked, title
from mltop.tui.widgets.table import Pager, Table
from mltop.views.columns import draw_table
from mltop.views.gpu_health import worst_trouble
from mltop.views.gpu_table import gpu_columns, gpu_figure, gpu_rows, short_name
from mltop.views.lines import Line, dim, join, plain, text_of, wrap
from mltop.views.process_rows import ProcessRow
from mltop.views.process_table import process_columns

_TRAIL = 60
_DETAIL_HEIGHT = 21


class GpuScreen(ProcessActions):
    BINDINGS = [
        ("left_square_bracket", "neighbour(-1)"),
        ("right_square_bracket", "neighbour(1)"),
    ]
    KEYS = {
        "esc": "back",
        "[ ]": "GPU",
        "enter": "attach",
        "tab": "panel",
        "1-4": "zoom",
        "space": "pause",
        "k": "signal",
    }

    def __init__(self, context: Context, key: str) -> None:
        super().__init__(context)
        self._key = key
        self._device, self._health, self._plot = Pager(), Pager(), Pager()
        self._processes: Table[ProcessRow] = Table(key=lambda row: row.key)
        self.panels, self.active = (self._device, self._health, self._plot, self._processes), self._processes

    def heading(self, snapshot: Snapshot, width: int) -> Line:
        gpu = self._find(snapshot)
        if gpu is None:
            return []
        return join([[("› ", "dim"), (f"GPU {gpu.index}", "bold")], worst_trouble(gpu), plain(short_name(gpu))])

    def draw(self, sheet: Sheet, region: Region, snapshot: Snapshot) -> None:
        if (gpu := self._find(snapshot)) is None:
            sheet.box(
                region, Border(title("GPU")), wrap("This GPU is not listed now. Esc goes back.", inside(region).width)
            )
            return
        rows = [
            ProcessRow("process", process, (replace(process, gpus=uses),))
            for process in snapshot.processes
            if (uses := tuple(use for use in process.gpus if use.index == gpu.index))
        ]
        graph_rows, (device, health, plot, processes) = self._arrange(region, gpu, len(rows))
        graphs, history = self._graphs(gpu), self.context.playback.history
        per_row = math.ceil(len(graphs) / len(graph_rows)) if graph_rows else 0
        for number, row in enumerate(graph_rows):
            draw_graphs(sheet, row, graphs[number * per_row : (number + 1) * per_row], history)

        facts = [dim(text_of(line)) if gpu.state == "stalled" else line for line in device_lines(gpu)]
        self._device.show(sheet, device, self.border_of(self._device, "Device"), facts)
        troubles = health_lines(gpu, inside(health).width)
        self._health.show(sheet, health, self.border_of(self._health, "Health"), troubles)
        self._draw_plot(sheet, plot, gpu)
        self._processes.update(rows, processes, process_columns(snapshot.time))
        reason = "No visible process uses it." if gpu.pids is not None else "The driver does not list them."
        self._processes.draw(sheet, self.border_of(self._processes, "Processes"), empty=[dim(reason)])

    def chosen_process(self) -> Process | None:
        return self._processes.selected.process if self._processes.selected else None

    def action_open(self) -> None:
        if process := self.chosen_process():
            self.open(ProcessScreen(self.context, process))

    def action_neighbour(self, count: int) -> None:
        snapshot = self.context.playback.snapshot
        if keys := [gpu.key for gpu in snapshot.gpus] if snapshot else []:
            self._key = keys[((keys.index(self._key) if self._key in keys else 0) + count) % len(keys)]

    def _find(self, snapshot: Snapshot) -> Gpu | None:
        return next((gpu for gpu in snapshot.gpus if gpu.key == self._key), None)

    def _arrange(self, region: Region, gpu: Gpu, process_count: int) -> tuple[list[Region], list[Region]]:
        """Return the regions of the rows of graphs, and of the panels."""
        if self.zoomed:
            return [], self.zoomed_regions(region)
        processes = min(max(process_count, 1) + 3, max(region.height // 4, 4))
        graphs = min(max(region.height - processes - _DETAIL_HEIGHT, 5 if region.height >= 20 else 0), 24)
        graph_area, middle, bottom = stacked(region, [graphs, region.height - graphs - processes, processes])
        graph_rows = stacked(graph_area, [graphs // 2, graphs - graphs // 2] if graphs >= 12 else [graphs])
        left, plot = middle.split_vertical(max(region.width // 2, 52)) if region.width >= 76 else (middle, Region())
        health_height = min(len(health_lines(gpu, inside(left).width)) + 2, left.height // 2) if left.height > 5 else 0
        device, health = stacked(left, [left.height - health_height, health_height])
        regions = [device, health, plot, bottom]
        if not regions[self.panels.index(self.active or self._processes)]:
            self.active = self._processes
        return graph_rows, regions

    def _graphs(self, gpu: Gpu) -> list[Graph]:
        history, of = self.context.playback.history, functools.partial(_figure, gpu)
        graphs = [
            Graph("UTIL", of("util_pct"), percent, "good", 100),
            Graph("SM", of("sm_active_pct"), percent, "accent", 100),
            Graph("Memory", of("memory_used_bytes"), size, "memory", gpu.memory_total_bytes, 2**30),
            Graph("Power", of("power_w"), "{:.0f} W".format, "power", gpu.power_limit_w),
            Graph("Temperature", of("temperature_c"), "{:.0f}°C".format, "power", 100),
            Graph("SM clock", of("sm_clock_mhz"), "{:.0f} MHz".format, "accent", gpu.sm_clock_max_mhz),
            Graph("PCIe RX", of("pcie_rx_bytes_per_s"), byte_rate, "traffic", floor=1e9),
            Graph("NVLink TX", of("nvlink_tx_bytes_per_s"), byte_rate, "traffic", floor=25e9),
        ]
        return [graph for graph in graphs if any(value is not None for value in history.series(graph.figure, _TRAIL))]

    def _draw_plot(self, sheet: Sheet, region: Region, gpu: Gpu) -> None:
        room, history = inside(region), self.context.playback.history
        border = self.border_of(self._plot, "Tensor against DRAM")
        if gpu.instances:
            columns = [
                each for each in gpu_columns([gpu]) if each.title in ("#", "NAME", "SM", "TENSOR", "DRAM", "MEM GiB")
            ]
            lines = draw_table(columns, gpu_rows([gpu])[1:], room.width)
            self._plot.show(sheet, region, self.border_of(self._plot, "MIG instances"), lines)
        elif gpu.state != "ok" or gpu.tensor_active_pct is None or gpu.dram_active_pct is None:
            reason = gpu.activity_detail or "There are no activity figures now."
            self._plot.show(sheet, region, border, wrap(reason, room.width, "dim"))
        else:
            tensor, dram = (history.series(_figure(gpu, f"{unit}_active_pct"), _TRAIL) for unit in ("tensor", "dram"))
            points = [(y, x) for y, x in zip(tensor, dram, strict=True) if y is not None and x is not None]
            verdict = name_bound(gpu.tensor_active_pct, gpu.dram_active_pct, gpu.sm_active_pct)
            border = border._replace(bottom=[("● ", "warning"), (verdict, "bold")])
            self._plot.show(sheet, region, border, draw_plot(points, room.width, room.height))


def _figure(gpu: Gpu, field: str) -> Callable[[Snapshot], float | None]:
    return lambda moment: gpu_figure(moment, (gpu.key, None), field)
