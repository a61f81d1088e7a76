"""The small parts of a page: figures, notes, legends and bars."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime

from mltop.model.profile import PHASES
from mltop.model.run import BUDGET
from mltop.model.units import plural
from mltop.outputs.html.markup import Content, Html, clip, markup, tag
from mltop.views.figures import ABSURD
from mltop.views.op_table import share

Form = Callable[[float], str]

DASH = tag("span", "–", class_="dim", title="Unknown")


def known(value: float | None) -> float | None:
    """Return the value, or None if it is negative or absurdly large."""
    return value if value is not None and 0 <= value < ABSURD else None


def figure(value: float | None, form: Form) -> Html:
    return DASH if (value := known(value)) is None else markup(form(value))


def moment(time: datetime) -> str:
    """Return a time in this machine's zone, with the zone's name: the reader may be in another."""
    return f"{time.astimezone():%F %T %Z}"


def dim(*content: Content) -> Html:
    return tag("span", content, class_="dim")


def note(*content: Content) -> Html:
    return tag("p", content, class_="note")


def left_out(items: Sequence[object], most: int, noun: str) -> Content:
    return note(f"And {plural(len(items) - most, f'more {noun}')}.") if len(items) > most else None


def section(key: str, title: str, *content: Content) -> Html:
    return tag("section", tag("h2", title), content, id=key)


def for_script(value: object) -> Html:
    """Return JSON for a `data-` attribute. The caller has clipped its texts."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return Html(text.replace("&", "&amp;").replace("<", "&lt;").replace('"', "&quot;"))


def colour_of(phase: str) -> str:
    """Return the CSS class that sets `--colour`."""
    return f"p-{phase if phase in PHASES or phase in BUDGET or phase == 'memory' else 'other'}"


def swatch(name: str, colour: str | None = None) -> Html:
    return tag("span", clip(name, 40), class_=f"swatch {colour or colour_of(name)}")


def legend(entries: Iterable[Content]) -> Html:
    return tag("div", entries, class_="legend")


def stacked_bar(
    shares: Mapping[str, float | None], class_: str = "bar", names: Mapping[str, str] | None = None
) -> Html:
    """Return a bar of percentages. It is SVG, because the page's policy forbids style attributes."""
    pieces, words, reached = [], [], 0.0
    for name, value in shares.items():
        if pct := min(known(value) or 0, 100):
            words.append(f"{clip(names[name] if names else name, 40)} {share(pct)}")
            geometry = {"x": f"{reached:.2f}%", "width": f"{pct:.2f}%", "height": "100%"}
            pieces.append(tag("rect", tag("title", words[-1]), class_=colour_of(name), **geometry))
            reached += pct
    return tag("svg", pieces, class_=class_, role="img", aria_label=", ".join(words))


def phase_legend(shares: Iterable[Mapping[str, float] | None]) -> Html:
    shown = {phase for phases in shares for phase, pct in (phases or {}).items() if pct >= 0.5}
    return legend(swatch(phase) for phase in PHASES if phase in shown)
