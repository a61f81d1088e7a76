"""Tensor activity against DRAM activity, which shows what bounds a GPU."""

from collections.abc import Sequence

from mltop.views.lines import Line

# Well-tuned training keeps the tensor cores at work for less of the time than decoding keeps the memory.
TENSOR_BOUND_PCT, DRAM_BOUND_PCT = 40, 50
_IDLE_PCT = 2
_AXIS_WIDTH = 5


def name_bound(tensor_pct: float, dram_pct: float, sm_pct: float | None) -> str:
    compute, memory = tensor_pct / TENSOR_BOUND_PCT, dram_pct / DRAM_BOUND_PCT
    if max(compute, memory) >= 1:
        return "compute-bound" if compute >= memory else "memory-bound"
    return "idle" if sm_pct is not None and sm_pct < _IDLE_PCT else "bound by neither"


def draw_plot(points: Sequence[tuple[float, float]], width: int, height: int) -> list[Line]:
    """Return the plot's lines. `points` are (tensor, DRAM) percentages, oldest first."""
    columns, rows = width - _AXIS_WIDTH, height - 1
    if columns < 12 or rows < 3:
        return []
    grid: list[Line] = [[(" ", "")] * columns for _ in range(rows)]

    def cell(tensor: float, dram: float) -> tuple[int, int]:
        up, across = (min(max(pct, 0), 100) / 100 for pct in (tensor, dram))
        return round((rows - 1) * (1 - up)), round((columns - 1) * across)

    def label(text: str, row: int, column: int) -> None:
        if column >= 0 and column + len(text) <= columns:
            grid[row][column : column + len(text)] = [(char, "dim") for char in text]

    middle_row, middle_column = cell(TENSOR_BOUND_PCT, DRAM_BOUND_PCT)
    label("┄" * middle_column, middle_row, 0)
    for row in range(middle_row, rows):
        label("┆", row, middle_column)
    label("compute", 0, 1)
    label("neither", rows - 1, 1)
    label("memory", rows - 1, columns - 6)
    for number, point in enumerate(points, start=1):
        row, column = cell(*point)
        grid[row][column] = ("●", "warning") if number == len(points) else ("•", "accent")

    ticks = {0: "100", middle_row: str(TENSOR_BOUND_PCT), rows - 1: "0"}
    lines = [[(f"{ticks.get(row, ''):>3} │", "dim"), *cells] for row, cells in enumerate(grid)]
    return [*lines, [(f"    └{' DRAM % ':─^{columns - 4}} 100", "dim")]]
