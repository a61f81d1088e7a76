"""A graph over time. Its scale includes zero, and what is unknown stays blank."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from mltop.model.finding import Finding
from mltop.outputs.html.axis import WIDTH, Axis, Point
from mltop.outputs.html.marks import marks, onsets
from mltop.outputs.html.markup import Content, Html, tag
from mltop.outputs.html.parts import Form, for_script, known, legend, swatch
from mltop.recording.account.buckets import Bucket
from mltop.views.figures import ABSURD, NOT_FINITE
from mltop.views.lines import text_of

_HEIGHT = 100
_Values = dict[Point, float]  # only the known ones


class Series(NamedTuple):
    name: str
    colour: str
    value: Callable[[Bucket], float | None]


class Graphs:
    """Draws graphs of one set of buckets, all with the same time axis and the same findings marked."""

    def __init__(self, axis: Axis, buckets: Sequence[Bucket], findings: Sequence[Finding]) -> None:
        self._stretches = axis.stretches(buckets)
        self._points = [point for stretch in self._stretches for point in stretch]
        self._times = [
            [round(each.left, 1), round(each.right, 1), axis.label(each.bucket.end)] for each in self._points
        ]
        ticks = [(f"{100 * x / WIDTH:.2f}%", label) for x, label in axis.ticks()]
        self._grid = [tag("line", x1=x, x2=x, y2="100%", class_="grid") for x, _ in ticks]
        self._grid.append(tag("line", x2="100%", y1="50%", y2="50%", class_="grid"))
        self._labels = tag("svg", (tag("text", label, x=x, y="13") for x, label in ticks), class_="ticks")
        self._onsets, self._marks = onsets(findings, axis), marks(findings, axis)

    def lines(self, title: str, series: Sequence[Series], form: Form, limit: float | None = None) -> Content:
        """Return a line graph, or None if no value is known. Without a `limit`, its scale ends at a round number."""
        if not (shown := {each: values for each in series if (values := self._values(each))}):
            return None
        top = known(limit) or _round_up(max(max(values.values()) for values in shown.values()))
        paths = [tag("path", d=self._line(shown[each], top), class_=f"line {each.colour}") for each in shown]
        return self._figure(title, shown, paths, form, top)

    def signed_line(self, title: str, series: Series, form: Form) -> Content:
        """Return the graph of a figure that can be negative, or NaN, which is a red band. None if it is never known."""
        values = {point: value for point in self._points if (value := series.value(point.bucket)) is not None}
        if not values:
            return None
        finite = {point: min(max(value, -ABSURD), ABSURD) for point, value in values.items() if math.isfinite(value)}
        low, high = min([0, *finite.values()]), max([0, *finite.values()])
        bottom = low and -_round_up(-low)
        top = _round_up(high) if high or not low else 0
        line = self._line({point: value - bottom for point, value in finite.items()}, top - bottom)
        band = self._area(dict.fromkeys(values.keys() - finite.keys(), 100), dict.fromkeys(self._points, 0))
        paths = tag("path", d=band, class_="area critical"), tag("path", d=line, class_=f"line {series.colour}")
        key = legend([swatch(text_of(NOT_FINITE), "critical")]) if band else None
        return self._figure(title, {series: values}, paths, form, top, bottom, key)

    def areas(self, title: str, series: Sequence[Series], form: Form) -> Content:
        """Return a graph of stacked percentages, or None if all are zero or unknown."""
        if not (shown := {each: values for each in series if any((values := self._values(each)).values())}):
            return None
        floors = dict.fromkeys(self._points, 0.0)
        paths = [tag("path", d=self._area(shown[each], floors), class_=f"area {each.colour}") for each in shown]
        return self._figure(title, shown, paths, form, 100)

    def _values(self, series: Series) -> _Values:
        return {point: value for point in self._points if (value := known(series.value(point.bucket))) is not None}

    def _pieces(self, values: _Values) -> Iterator[list[Point]]:
        """Yield each unbroken run of points that have a value."""
        for stretch in self._stretches:
            yield from (list(piece) for is_known, piece in groupby(stretch, values.__contains__) if is_known)

    def _line(self, values: _Values, top: float) -> Html:
        path = ""
        for piece in self._pieces(values):
            middles = " ".join(f"{(point.left + point.right) / 2:.0f} {_y(values[point], top)}" for point in piece)
            path += f"M{piece[0].left:.0f} {_y(values[piece[0]], top)} {middles}H{piece[-1].right:.0f}"
        return Html(path)

    def _area(self, values: _Values, floors: _Values) -> Html:
        """Return the path of the values' area on top of the `floors`, and move the floors up by them."""
        path = ""
        for piece in self._pieces(values):
            back = "".join(f"V{_y(floors[point], 100)}H{point.left:.1f}" for point in reversed(piece))
            floors.update((point, floors[point] + values[point]) for point in piece)
            forth = "".join(f"V{_y(floors[point], 100)}H{point.right:.1f}" for point in piece)
            path += f"M{piece[0].left:.1f} {_HEIGHT}{forth}{back}Z"
        return Html(path)

    def _figure(
        self,
        title: str,
        series: dict[Series, _Values],
        paths: Content,
        form: Form,
        top: float,
        bottom: float = 0,
        key: Content = None,
    ) -> Html:
        def readings(values: _Values) -> str:
            return "|".join(form(values[point]) if point in values else "–" for point in self._points)

        drawing = tag("svg", paths, viewBox=f"0 0 {WIDTH} {_HEIGHT}", preserveAspectRatio="none")
        plot = tag(
            "svg",
            self._grid,
            drawing,
            self._onsets,
            class_="plot",
            role="img",
            aria_label=f"{title} over time",
            data_times=for_script(self._times),
            data_series=for_script([[each.name, each.colour, readings(series[each])] for each in series]),
        )
        levels = top, (top + bottom) / 2, bottom
        scale = tag("div", (tag("span", form(each) if each else "0") for each in levels), class_="scale")
        names = legend(swatch(each.name, each.colour) for each in series) if any(each.name for each in series) else key
        return tag("figure", tag("figcaption", title), scale, plot, self._labels, self._marks, names)


def _y(value: float, top: float) -> str:
    return f"{round(_HEIGHT * (1 - min(value / top, 1)), 1):g}"


def _round_up(value: float) -> float:
    if value < 1e-9:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * each for each in (1.2, 2, 3, 4, 6, 8, 10, 12) if power * each >= 1.05 * value)
