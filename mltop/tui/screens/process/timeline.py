"""Phases over time. Over a short window it shows the rhythm of the steps, and over a long one their drift."""

from collections import Counter

from textual.geometry import Region

from mltop.model.history import History
from mltop.model.process import ProcessKey
from mltop.model.units import duration
from mltop.tui.screens.process.followed import find_process
from mltop.tui.widgets.sheet import Border, Sheet, inside, title
from mltop.views.bars import phase_bar
from mltop.views.lines import Line, dim


def draw_timeline(sheet: Sheet, region: Region, history: History, key: ProcessKey, window_s: float) -> None:
    room = inside(region)
    if not room:
        return
    columns = [_column(phases, room.height) for phases in _bins(history, key, window_s, room.width)]
    lines = [[column[row] for column in columns] for row in reversed(range(room.height))]
    sheet.box(region, Border(title("Phases over time"), dim(f"last {duration(window_s)}")), lines)


def _bins(history: History, key: ProcessKey, window_s: float, count: int) -> list[Counter[str]]:
    """Return the microseconds by phase in each of `count` equal bins, up to the newest sample."""
    spans: list[tuple[float, float, str]] = []
    latest = history.snapshots[-1].time
    for snapshot in reversed(history.snapshots):
        offset_s = (snapshot.time - latest).total_seconds()
        if spans and offset_s < spans[0][1] - window_s:
            break
        process = find_process(snapshot, key)
        timeline = process.profile.working_timeline if process and process.profile else []
        spans += [
            (offset_s + each.start_s, offset_s + each.start_s + each.duration_s, each.phase)
            for each in reversed(timeline)
        ]
    bins: list[Counter[str]] = [Counter() for _ in range(count)]
    for start, end, phase in spans:
        first, last = ((moment - spans[0][1] + window_s) * count / window_s for moment in (start, end))
        for index in range(max(int(first), 0), min(int(last) + 1, count)):
            bins[index][phase] += max(round(1e6 * (min(last, index + 1) - max(first, index))), 0)
    return bins


def _column(phases: Counter[str], height: int) -> Line:
    """Return one bin's cells from the bottom up, or blanks if nothing was sampled."""
    if not phases.total():
        return [(" ", "")] * height
    shares = dict(phases.most_common(1)) if height == 1 else phases
    return [(char, role.replace("label.", "bar.")) for text, role in phase_bar(shares, height) for char in text]
