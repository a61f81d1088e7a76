"""Meters, phase bars and sparklines. Their scales are fixed, so that a small change looks small."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from mltop.model.profile import PHASES
from mltop.model.units import percent
from mltop.views.lines import Line, join_fitting
from mltop.views.palette import PHASE_LOOKS

BLOCKS = " ▁▂▃▄▅▆▇█"
LABEL_WIDTH = 14
_SHORT_PHASES = {
    "communication": "comms",
    "checkpoint": "checkpt",
    "evaluation": "eval",
    "optimizer": "optim",
}


def meter(value: float | None, limit: float | None, width: int, role: str) -> Line:
    if value is None or not limit:
        return []
    filled = round(min(max(width * value / limit, 0), width))
    return [("■" * filled, role), ("·" * (width - filled), "dim")]


def sparkline(values: Sequence[float | None], limit: float, role: str) -> Line:
    """Return a block for each value, and a blank for a gap. The top block stays unused so that rows do not touch."""
    return blocks(heights(values, limit, 7), 0, role)


def heights(values: Sequence[float | None], limit: float, most: int) -> list[int | None]:
    """Return each value's height in eighths of a line. A gap has 0, a number at least 1, and NaN has None."""
    scaled = [None if value is None else most * value / limit for value in values]
    return [
        0 if each is None else 1 if each <= 1 else most if each >= most else None if math.isnan(each) else round(each)
        for each in scaled
    ]


def blocks(eighths: Sequence[int | None], below: int, role: str) -> Line:
    """Return one line of a graph of these `heights`, with so many eighths `below` it. NaN is a red `!`."""
    glyphs = {count: "!" if count is None else BLOCKS[min(max(count - below, 0), 8)] for count in set(eighths)}
    text = "".join(map(glyphs.__getitem__, eighths))
    if "!" not in text:
        return [(text, role)]
    return [("".join(run), "fault" if is_nan else role) for is_nan, run in groupby(text, "!".__eq__)]


def phase_bar(phases: Mapping[str, float], width: int) -> Line:
    bar: Line = []
    total, reached, drawn = sum(phases.values()) or 1, 0.0, 0
    for phase in _in_order(phases):
        reached += phases[phase]
        if cells := round(width * reached / total) - drawn:
            bar += [(_letter(phase), f"label.{phase}"), (_letter(phase) * (cells - 1), f"bar.{phase}")]
            drawn += cells
    return bar


def labelled_phase_bar(phases: Mapping[str, float], width: int) -> Line:
    """Return the bar, followed by the name and share of its largest phase."""
    if not phases:
        return []
    top = max(phases, key=phases.__getitem__)
    label = [(_SHORT_PHASES.get(top, top), f"phase.{top}"), (f" {percent(phases[top])}", "")]
    return [*phase_bar(phases, width - LABEL_WIDTH), (" ", ""), *label]


def phase_name(phase: str) -> Line:
    return [(phase, f"phase.{phase}")]


def legend(shares: Iterable[Mapping[str, float]], width: int) -> Line:
    """Return the legend of the phases that are large enough to show in any of the bars."""
    shown = {phase for phases in shares for phase, pct in phases.items() if pct >= 2}
    entries = ([(_letter(phase), f"label.{phase}"), (f" {phase}", "dim")] for phase in _in_order(shown))
    return join_fitting(entries, width, gap=" ")


def _letter(phase: str) -> str:
    return PHASE_LOOKS.get(phase, PHASE_LOOKS["other"]).letter


def _in_order(phases: Iterable[str]) -> list[str]:
    order = {phase: position for position, phase in enumerate(PHASES)}
    return sorted(phases, key=lambda phase: order.get(phase, len(order)))
