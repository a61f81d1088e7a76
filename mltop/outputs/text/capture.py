"""A capture as lines for a terminal."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from mltop.model.capture import Capture, Kernel, Roofline, TimedOp
from mltop.model.units import plural
from mltop.outputs.text.roofline import draw_plot
from mltop.views.bars import phase_bar
from mltop.views.capture import tables
from mltop.views.capture.figures import ABOUT_NCCL, DEVICE_PARTS, by_host_time, device_shares
from mltop.views.capture.names import spans_hosts
from mltop.views.capture.notes import captured, describe_capture, notes
from mltop.views.capture.roofline import (
    NOTHING_COUNTED,
    describe_counted,
    describe_rate,
    letters,
    rate_basis,
    summarize_rate,
)
from mltop.views.columns import Column, Row, draw_table, lay_out
from mltop.views.lines import Line, fit, hanging, join_fitting, paragraphs, text_of, titled, width_of, wrap

_OPS, _DEVICE_OPS, _HOST_OPS, _KERNELS, _PROCESSES = 20, 12, 6, 8, 16
_ANY_WIDTH, _ROOMY = 400, 76


def draw_capture(capture: Capture, width: int, *, remote: bool = False) -> list[Line]:
    head = wrap(describe_capture(capture), width, "bold") if captured(capture) else []
    roofline, basis = capture.roofline, rate_basis(capture)
    head += wrap(summarize_rate(roofline, basis), width, "bold") if roofline else []
    head += [line for text, role in notes(capture, remote=remote) for line in hanging(text, width, role)]
    sections = [
        head,
        _processes(capture, width),
        _devices(capture, width),
        _ops(capture, [op for op in capture.ops if op.kernels], _DEVICE_OPS, width, by_device=True),
        _kernels(capture, width),
        _ops(capture, by_host_time(capture.ops), _HOST_OPS if capture.kernels else _OPS, width, by_device=False),
        _roofline(roofline, basis, width) if roofline else [],
        wrap(NOTHING_COUNTED, width, "dim") if capture.ops and not roofline else [],
    ]
    return [_trimmed(fit(line, width)) for line in paragraphs(sections)]


def _processes(capture: Capture, width: int) -> list[Line]:
    if len(processes := captured(capture)) < 2:
        return []
    shown = _outliers(processes, lambda each: [sum(op.device_s or op.self_s or 0 for op in each.ops[:1])])
    table = _table(tables.process_columns(shown, width, with_host=spans_hosts(capture)), shown, width)
    return _section("Processes", table, len(processes) - len(shown), "more typical process", width)


def _devices(capture: Capture, width: int) -> list[Line]:
    processes = captured(capture)
    if not (rows := tables.device_rows(processes)):
        return []
    shown = _outliers(rows, lambda row: [device_shares(row.device).get(phase, 0) for phase in DEVICE_PARTS])
    columns = tables.device_columns(shown, width, several=len(processes) > 1, with_host=spans_hosts(capture))
    table = _table(columns, shown, width)
    if any(role.startswith("label.") for _, role in table[1]):
        keys = ([*phase_bar({phase: 1}, 1), (f" {title}", "dim")] for phase, (title, _) in DEVICE_PARTS.items())
        table.append(join_fitting(keys, width))
    table += wrap(ABOUT_NCCL, width, "dim") if any(row.device.overlap_pct is not None for row in shown) else []
    return _section("Device time", table, len(rows) - len(shown), "more typical device", width)


def _outliers(rows: Sequence[Row], figures: Callable[[Row], list[float]]) -> list[Row]:
    """Return the rows whose figures are furthest from the medians, in their original order."""
    values = list(map(figures, rows))
    medians = list(map(statistics.median, zip(*values, strict=True)))
    furthest = sorted(range(len(rows)), key=lambda position: -math.dist(values[position], medians))
    return [rows[position] for position in sorted(furthest[:_PROCESSES])]


def _ops(capture: Capture, ops: Sequence[TimedOp], most: int, width: int, *, by_device: bool) -> list[Line]:
    rows = [row for op in ops[:most] for row in (tables.OpRow(op), *(_kernel_rows(op) if by_device else ()))]
    table = _table(tables.op_columns(capture, by_device=by_device), rows, width)
    return _section(f"Ops by {'device' if by_device else 'host'} time", table, len(ops) - most, "more op", width)


def _kernel_rows(op: TimedOp) -> list[tables.OpRow]:
    """Return the op's largest kernels, and one row with the sum of the rest."""
    kernels = list(op.kernels)
    if len(rest := kernels[tables.KERNELS_PER_OP :]) > 1:
        calls, device_s = sum(each.calls for each in rest), sum(each.device_s for each in rest)
        summed = Kernel(name=plural(len(rest), "more kernel"), kind="", calls=calls, device_s=device_s)
        kernels[tables.KERNELS_PER_OP :] = [summed]
    return [tables.OpRow(op, each, "└" if each is kernels[-1] else "├") for each in kernels]


def _kernels(capture: Capture, width: int) -> list[Line]:
    shown = capture.kernels[:_KERNELS]
    table = _table(tables.kernel_columns(capture, shown), shown, width)
    return _section("Kernels", table, len(capture.kernels) - _KERNELS, "more kernel", width)


def _roofline(roofline: Roofline, basis: str, width: int) -> list[Line]:
    plot = draw_plot(roofline, width)
    return [
        [("Roofline", "title")],
        *wrap(describe_rate(roofline, basis), width),
        *([[], *plot] if plot else []),
        [],
        *_table(tables.point_columns(roofline), list(letters(roofline)), width),
        *wrap(describe_counted(roofline), width, "dim"),
    ]


def _table(columns: Sequence[Column[Row]], rows: Sequence[Row], width: int) -> list[Line]:
    """Draw a table in which a number is shown whole or not at all, and no name takes more room than it needs."""

    def sized(column: Column[Row]) -> Column[Row]:
        needed = max(len(column.title), *(width_of(column.cell(row, _ANY_WIDTH)) for row in rows))
        return replace(column, width=needed) if column.right else replace(column, ideal=min(column.ideal, needed))

    def padded(column: Column[Row]) -> Column[Row]:
        has_unit = column.right and " " in text_of(column.cell(rows[0], 0))
        return replace(column, width=column.width + has_unit)

    if not rows:
        return []
    columns = [sized(each) for each in columns if each.applies_to(rows)]
    if width >= _ROOMY and lay_out(columns, rows, width).gap == 1:  # or a unit would run into the next number
        columns = list(map(padded, columns))
    return draw_table(columns, rows, width)


def _section(title: str, table: list[Line], left_out: int, noun: str, width: int) -> list[Line]:
    rest = wrap(f"and {plural(left_out, noun)}, which --json and --html list", width, "dim") if left_out > 0 else []
    return titled(title, table and table + rest, "title")


def _trimmed(line: Line) -> Line:
    while line and not line[-1][0].strip():
        line = line[:-1]
    return [*line[:-1], *((text.rstrip(), role) for text, role in line[-1:])]
