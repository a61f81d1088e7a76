"""What every section is made of. An unknown figure is a dim dash."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

from mltop.model.profile import PHASES
from mltop.model.run import BUDGET
from mltop.model.units import plural
from mltop.outputs.html.markup import Content, Html, clip, markup, tag
from mltop.views.op_table import share

T = TypeVar("T")
Form = Callable[[float], str]

DASH = tag("span", "–", class_="dim", title="Unknown")
_ABSURD = 1e18


def known(value: float | None) -> float | None:
    """A recording can hold any number, and sums of them overflow."""
    return value if value is not None and 0 <= value < _ABSURD else None


def figure(value: float | None, form: Form) -> Html:
    return DASH if (value := known(value)) is None else markup(form(value))


def pair(value: float | None, limit: float | None, form: Form, unit: str) -> Content:
    if known(value) is None and known(limit) is None:
        return DASH
    return figure(value, form), dim(" / ", figure(limit, form), f" {unit}")


def moment(time: datetime) -> str:
    """Return a time in this machine's zone, with the zone's name: the reader may be in another."""
    return f"{time.astimezone():%F %T %Z}"


def dim(*content: Content) -> Html:
    return tag("span", content, class_="dim")


def note(*content: Content) -> Html:
    return tag("p", content, class_="note")


def left_out(items: Sequence[object], most: int, noun: str) -> Content:
    return note(f"And {plural(len(items) - most, f'more {noun}')}.") if items[most:] else None


def section(key: str, title: str, *content: Content) -> Html:
    return tag("section", tag("h2", title), content, id=key)


def for_script(value: object) -> Html:
    """For a `data-` attribute. Its texts are to be clipped already."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return Html(text.replace("&", "&amp;").replace("<", "&lt;").replace('"', "&quot;"))


def colour_of(phase: str) -> str:
    """The class that sets `--colour`."""
    return f"p-{phase if phase in PHASES or phase in BUDGET else 'other'}"


def swatch(name: str, colour: str | None = None) -> Html:
    return tag("span", clip(name, 40), class_=f"swatch {colour or colour_of(name)}")


def legend(entries: Iterable[Content]) -> Html:
    return tag("div", entries, class_="legend")


def stacked_bar(
    shares: Mapping[str, float | None], class_: str = "bar", names: Mapping[str, str] | None = None
) -> Html:
    """Of percentages. SVG, because the page's policy forbids style attributes."""
    pieces, words, reached = [], [], 0.0
    for name, value in shares.items():
        if pct := min(known(value) or 0, 100):
            words.append(f"{clip(names[name] if names else name, 40)} {share(pct)}")
            place = {"x": f"{reached:.2f}%", "width": f"{pct:.2f}%", "height": "100%"}
            pieces.append(tag("rect", tag("title", words[-1]), class_=colour_of(name), **place))
            reached += pct
    return tag("svg", pieces, class_=class_, role="img", aria_label=", ".join(words))


def phase_bar(phases: Mapping[str, float] | None) -> Html:
    if not phases:
        return DASH
    ordered = {phase: phases.get(phase, 0) for phase in PHASES}
    ordered["other"] += sum(pct for phase, pct in phases.items() if phase not in PHASES)
    top = max(ordered, key=ordered.__getitem__)
    return tag("div", stacked_bar(ordered), tag("span", dim(top), " ", figure(ordered[top], share)), class_="phases")


def phase_legend(shares: Iterable[Mapping[str, float] | None]) -> Html:
    shown = {phase for phases in shares for phase, pct in (phases or {}).items() if pct >= 0.5}
    return legend(swatch(phase) for phase in PHASES if phase in shown)


class Column(NamedTuple):
    title: str
    # `number`, `text`, `wide` or `code`. On a narrow window, a `minor` column goes, and a `spare` one goes unless it
    # can take the place of a column that has no figures.
    look: str = "number"
    help: str | None = None


class Table(Generic[T]):
    def __init__(self, *columns: tuple[Column, Callable[[T], Content]]) -> None:
        self._columns = columns

    def of(self, rows: Iterable[T]) -> Html:
        """Return the table, without the columns whose figures are unknown in every row."""
        rows = list(rows)
        kept, room = [], 0
        for column, cell in self._columns:
            if "wide" in column.look or any(cell(row) is not DASH for row in rows):
                kept.append((column, cell))
            elif "minor" not in column.look and "spare" not in column.look:
                room += 1
        for at in [at for at, (column, _) in enumerate(kept) if "spare" in column.look][:room]:
            column, cell = kept[at]
            kept[at] = column._replace(look=column.look.removesuffix(" spare")), cell
        table = Table(*kept)
        return table.of_groups([map(table.row, rows)], None)

    def of_groups(self, groups: Iterable[Content], class_: str | None = "grouped") -> Html:
        """In a group, the rows after the first stand under it."""
        head = (tag("th", column.title, class_=column.look, title=column.help) for column, _ in self._columns)
        bodies = (tag("tbody", group, class_=class_) for group in groups)
        return tag("div", tag("table", tag("thead", tag("tr", head)), bodies), class_="scrolls")

    def row(self, row: T) -> Html:
        return tag("tr", (tag("td", cell(row), class_=column.look) for column, cell in self._columns))

    def fold(self, summary: str) -> Html:
        """A row that hides the rest of its group until it is opened."""
        *blank, last = (column.look for column, _ in self._columns)
        switch = tag("td", tag("details", tag("summary", summary)), class_=last)
        return tag("tr", (tag("td", class_=look) for look in blank), switch, class_="fold")
