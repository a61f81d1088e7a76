"""The roofline as SVG. Positions are percentages, so that its text keeps its size at any width."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mltop.model.capture import Roofline, RooflinePoint
from mltop.model.units import byte_rate, flop_rate, plural
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import legend, swatch
from mltop.views.capture.figures import exact_time, per_byte
from mltop.views.capture.names import short_op
from mltop.views.capture.roofline import PlottedPoint, Scale, intensity_tick, lay_out_plot, rate_tick, ridge, roof

_COLOURS = {"matmul": "s0", "convolution": "s2", "attention": "s3"}
# In pixels, as page.css has them. Labels are kept apart at each of the widths that the plot can have.
_HEIGHT, _NARROW, _WIDE = 360, range(200, 601, 40), range(560, 1041, 40)
_LETTER_WIDTH, _LINE_HEIGHT = 7.3, 14
_KEPT_CLEAR = 24  # points that no label covers
_GAPS, _DIRECTIONS = (3, 14, 28, 44, 62, 82, 104), (0, 180, 45, 135, 90, -45, -135, -90, 20, 160, 68, 112)


class _Box(NamedTuple):
    """A rectangle on the plot. `x` and `y` go from 0 to 1, and the offsets and sizes are in pixels."""

    x: float
    y: float
    dx: float
    dy: float
    half_width: float
    half_height: float

    def covers(self, other: "_Box", widths: range) -> bool:
        if abs((self.y - other.y) * _HEIGHT + self.dy - other.dy) >= self.half_height + other.half_height:
            return False
        apart = (abs((self.x - other.x) * width + self.dx - other.dx) for width in widths)
        return min(apart) < self.half_width + other.half_width

    def is_inside(self, widths: range) -> bool:
        fits_x = self.half_width <= self.x * widths[0] + self.dx <= widths[0] - self.half_width
        return fits_x and self.half_height <= self.y * _HEIGHT + self.dy <= _HEIGHT - self.half_height


def kind_colour(kind: str) -> str:
    return _COLOURS.get(kind, "s7")


def roofline_plot(roofline: Roofline) -> Content:
    if not (layout := lay_out_plot(roofline)):
        return None
    x_axis, y_axis, drawn = layout
    longest_s = max(each.point.time_s for each in drawn)
    discs = []
    for plotted in drawn:
        radius = round(3 + 5 * math.sqrt(plotted.point.time_s / longest_s), 1)
        discs.append(_Box(plotted.x, 1 - plotted.y, 0, 0, radius, radius))
    lettered = [(plotted, disc) for plotted, disc in zip(drawn, discs, strict=True) if plotted.letter]
    taken = discs[:_KEPT_CLEAR]
    if peak := roofline.peak_flops_per_s:
        taken += [
            _Box(1, 1 - y_axis.position(peak), -70, -10, 70, 8),
            _Box(0.5, 1 - y_axis.position(peak), 0, 0, _WIDE[-1], 1),
        ]
    plot = tag(
        "svg",
        _grid(x_axis, y_axis),
        _roof(roofline, x_axis, y_axis),
        map(_disc, (each.point for each in drawn), discs),
        tag("g", _labels(lettered, taken, _WIDE, named=True), class_="minor"),
        tag("g", _labels(lettered, taken, _NARROW, named=False), class_="slim"),
        role="img",
        aria_label="FLOP/s against FLOP/byte, both logarithmic. The table below has the same points.",
    )
    bandwidth = f", and memory at {byte_rate(roofline.peak_bytes_per_s or 0)}" if ridge(roofline) else ""
    keys = (
        [swatch(kind, kind_colour(kind)) for kind in sorted({each.point.kind for each in drawn})],
        tag("span", f"roof: the peak{bandwidth}", class_="swatch rule warning") if peak else None,
        tag("span", "A larger point took more time."),
    )
    return tag("div", plot, legend(keys), class_="roofline")


def _percent(position: float) -> str:
    return f"{100 * position:.2f}%"


def _grid(x_axis: Scale, y_axis: Scale) -> Iterator[Html]:
    for scale, ends, far_end in ((x_axis, ("x1", "x2"), "y2"), (y_axis, ("y1", "y2"), "x2")):
        steps = range(1, 10) if scale.high - scale.low <= 4 else (1,)
        for value, step in ((tick * step, step) for tick in scale.ticks(13) for step in steps):
            if (at := scale.position(value)) < 1.001:
                where = dict.fromkeys(ends, _percent(at if scale is x_axis else 1 - at)) | {far_end: "100%"}
                yield tag("line", class_="grid" if step == 1 else "grid fine", **where)
    for tick in x_axis.ticks(6):
        yield tag("text", intensity_tick(tick), x=_percent(x_axis.position(tick)), y="100%", dy="14", class_="across")
    for tick in y_axis.ticks(13):
        yield tag("text", rate_tick(tick), x="-8", y=_percent(1 - y_axis.position(tick)), class_="up")
    yield tag("text", "FLOP per byte of inputs and outputs", x="50%", y="100%", dy="32", class_="across")


def _roof(roofline: Roofline, x_axis: Scale, y_axis: Scale) -> Content:
    if not (peak := roofline.peak_flops_per_s):
        return None
    height, corner = _percent(1 - y_axis.position(peak)), ridge(roofline)
    bend = _percent(x_axis.position(corner) if corner else 0)
    parts = [tag("line", x1=bend, y1=height, x2="100%", y2=height)]
    if corner:
        start = max(x_axis.value(0), corner * y_axis.value(0) / peak)  # at the left edge, or at the bottom
        foot = _percent(1 - y_axis.position(roof(roofline, start) or peak))
        parts.append(tag("line", x1=_percent(x_axis.position(start)), y1=foot, x2=bend, y2=height))
    return tag("g", parts, tag("text", f"peak {flop_rate(peak)}", x="100%", y=height, dx="-4", dy="-10"), class_="roof")


def _disc(point: RooflinePoint, disc: _Box) -> Html:
    rate, intensity = point.flops / point.time_s, point.flops / point.moved_bytes
    about = (
        f"{clip(point.op, 100)}, {clip(point.shapes, 200)}, {point.dtype}: {flop_rate(rate)} at "
        f"{per_byte(intensity)} FLOP/byte, {exact_time(point.time_s)} in {plural(point.calls, 'call')}"
    )
    geometry = {"cx": _percent(disc.x), "cy": _percent(disc.y), "r": f"{disc.half_width}"}
    return tag("circle", tag("title", about), class_=kind_colour(point.kind), **geometry)


def _labels(
    lettered: Sequence[tuple[PlottedPoint, _Box]], fixed: Sequence[_Box], widths: range, *, named: bool
) -> list[Html]:
    """Return each point's label, at the nearest free position, with a line to the point."""
    labels: list[_Box] = []
    lines, texts = [], []
    for plotted, disc in lettered:
        name = f" {clip(short_op(plotted.point.op), 26)}" if named else ""
        positions = list(_around(disc, _LETTER_WIDTH * (1 + len(name)) / 2 + 2))
        free = (
            (box, end)
            for box, end in positions
            if box.is_inside(widths)
            and not any(box.covers(other, widths) for other in (*fixed, *labels))
            and not _crosses(disc, end, labels, widths)
        )
        box, (x, y) = next(free, positions[0])
        labels.append(box)
        origin = {"x": _percent(disc.x), "y": _percent(disc.y)}
        rim = disc.half_width / math.hypot(x, y)
        ends = {name: f"{each:.1f}" for name, each in (("x1", x * rim), ("y1", y * rim), ("x2", x), ("y2", y))}
        lines.append(tag("svg", tag("line", class_="leader", **ends), **origin))
        offset = {"dx": f"{box.dx:.0f}", "dy": f"{box.dy:.0f}"}
        texts.append(tag("text", tag("tspan", plotted.letter), name, class_="label", **origin, **offset))
    return lines + texts


def _crosses(disc: _Box, end: tuple[float, float], labels: Sequence[_Box], widths: range) -> bool:
    along = (_Box(disc.x, disc.y, end[0] * step / 8, end[1] * step / 8, 0, 0) for step in range(1, 8))
    return any(each.covers(label, widths) for each in along for label in labels)


def _around(disc: _Box, half_width: float) -> Iterator[tuple[_Box, tuple[float, float]]]:
    """Yield the possible boxes of a label, nearest first, each with the end of its line."""
    for gap in _GAPS:
        for angle in map(math.radians, _DIRECTIONS):
            x, y = ((disc.half_width + gap) * turn(angle) for turn in (math.cos, math.sin))
            dx, dy = (x + math.copysign(half_width, x), y) if round(x) else (0, y + math.copysign(_LINE_HEIGHT / 2, y))
            yield _Box(disc.x, disc.y, dx, dy, half_width, _LINE_HEIGHT / 2), (x, y)
