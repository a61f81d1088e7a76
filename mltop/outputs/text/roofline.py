"""The roofline, plotted in a terminal."""

from mltop.model.capture import Roofline
from mltop.model.units import byte_rate, flop_rate
from mltop.views.capture.roofline import LETTERS, Plot, Scale, intensity_tick, lay_out_plot, rate_tick, roof
from mltop.views.lines import Line, Piece, dim, fit, join, width_of

_ROWS, _WIDEST, _LABEL_WIDTH = 12, 100, 11
_NARROWEST = len(LETTERS) + 2
Cells = dict[tuple[int, int], Piece]  # by row from the bottom, and column


def draw_plot(roofline: Roofline, width: int) -> list[Line]:
    columns = min(width, _WIDEST) - _LABEL_WIDTH - 2
    if columns < _NARROWEST or not (plot := lay_out_plot(roofline)):
        return []
    x_axis, y_axis, _ = plot
    powers = y_axis.high - y_axis.low
    top = _ROWS // powers * powers or _ROWS  # so that each power of ten has its row
    cells = _roof(roofline, x_axis, y_axis, top, columns)
    _add_points(cells, plot, top, columns)
    heights = y_axis.ticks(top + 1)
    heights += [3 * each for each in heights[:-1]] if powers <= 2 else []
    labels = {round(y_axis.position(height) * top): rate_tick(height) for height in heights}
    lines = [
        [
            *fit(dim(labels.get(row, "")), _LABEL_WIDTH, right=True),
            (" │", "dim"),
            *(cells.get((row, column), (" ", "")) for column in range(columns)),
        ]
        for row in range(top, -1, -1)
    ]
    axis = dim(f"{'':{_LABEL_WIDTH}} └{'─' * columns}")
    ticks = dim(f"{'FLOP/byte':>{_LABEL_WIDTH}}  {_ticks(x_axis, columns)}")
    return [*lines, axis, ticks, *_legend(roofline, plot, width)]


def _roof(roofline: Roofline, x_axis: Scale, y_axis: Scale, top: int, columns: int) -> Cells:
    cells: Cells = {}
    peak, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    for row in range(top + 1):  # a steep slope would skip rows
        if peak and bandwidth and (rate := y_axis.value(row / top)) < peak:
            cells[row, round(x_axis.position(rate / bandwidth) * (columns - 1))] = "·", "warning"
    for column in range(columns):
        if height := roof(roofline, x_axis.value(column / (columns - 1))):
            cells[round(y_axis.position(height) * top), column] = "─" if height == peak else "·", "warning"
    return cells


def _add_points(cells: Cells, plot: Plot, top: int, columns: int) -> None:
    positions = [(round(each.y * top), round(each.x * (columns - 1))) for each in plot.points]
    cells |= dict.fromkeys(positions, ("○", "dim"))
    for plotted, (row, column) in zip(plot.points, positions, strict=True):
        if plotted.letter:
            # Letters that would hide one another stand side by side.
            free = (each for each in range(columns) if cells.get((row, each), " ")[0] not in LETTERS)
            cells[row, min(free, key=lambda each: (abs(each - column), -each))] = plotted.letter, "title"


def _ticks(scale: Scale, columns: int) -> str:
    text = ""
    for tick in scale.ticks(columns):
        label = intensity_tick(tick)
        start = min(max(round(scale.position(tick) * (columns - 1)) - len(label) // 2, 0), columns - len(label))
        if start > len(text) or not text:
            text = text.ljust(start) + label
    return text


def _legend(roofline: Roofline, plot: Plot, width: int) -> list[Line]:
    peak, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    entries: list[Line] = [
        [("···", "warning"), (f" memory, {byte_rate(bandwidth)}", "dim")] if peak and bandwidth else [],
        [("───", "warning"), (f" peak, {flop_rate(peak)}", "dim")] if peak else [],
        dim("○ less time") if any(not each.letter for each in plot.points) else [],
    ]
    indent, together = dim(" " * (_LABEL_WIDTH + 2)), join(entries, "   ")
    lines = [together] if width_of(indent + together) <= width else entries
    return [indent + line for line in lines if line]
