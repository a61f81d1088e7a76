"""The roofline: its points, scales and sentences."""

import math
from typing import NamedTuple

from mltop.model.capture import Capture, Roofline, RooflinePoint
from mltop.model.units import byte_rate, flop_rate
from mltop.views.capture.figures import exact_share
from mltop.views.figures import pct_of

LETTERS = "ABCDEFGH"
NOTHING_COUNTED = "FLOPs and MFU are unknown: they need the shapes of PyTorch's matmuls, convolutions or attention."
_MOST_PCT = 50  # in eager training, norms and activations take up to half of the time with next to no FLOPs
_SMALLEST_SHARE = 0.001  # of the counted time, for a point to be drawn


class Scale(NamedTuple):
    """A logarithmic axis between two powers of ten."""

    low: int
    high: int

    def position(self, value: float) -> float:
        """Return where the value lies on the axis, from 0 to 1."""
        return (math.log10(value) - self.low) / (self.high - self.low)

    def value(self, position: float) -> float:
        return float(10 ** (self.low + position * (self.high - self.low)))

    def ticks(self, most: int) -> list[float]:
        step = math.ceil((self.high - self.low) / max(most - 1, 1))
        return [10.0**power for power in range(self.low, self.high + 1, step)]


class PlottedPoint(NamedTuple):
    point: RooflinePoint
    letter: str | None  # only the longest few have one
    x: float  # its position on each axis, from 0 to 1
    y: float


class Plot(NamedTuple):
    x_axis: Scale  # intensity
    y_axis: Scale  # rate
    points: list[PlottedPoint]  # longest first


def intensity(point: RooflinePoint) -> float | None:
    return point.flops / point.moved_bytes if point.moved_bytes else None


def rate(point: RooflinePoint) -> float | None:
    return point.flops / point.time_s if point.time_s else None


def letters(roofline: Roofline) -> dict[RooflinePoint, str]:
    return dict(zip(roofline.points, LETTERS, strict=False))


def lay_out_plot(roofline: Roofline) -> Plot | None:
    """Return the axes and the points on them, or None if there is no point to plot."""
    least_s, lettered = _SMALLEST_SHARE * sum(point.time_s for point in roofline.points), letters(roofline)
    # Tiny points would stretch the scales, and zero has no logarithm.
    notable = (point for point in roofline.points if point in lettered or point.time_s >= least_s)
    if not (values := [(point, x, y) for point in notable if (x := intensity(point)) and (y := rate(point))]):
        return None
    xs, ys = [x for _, x, _ in values], [y for _, _, y in values]
    if peak := roofline.peak_flops_per_s:  # the axes include the roof's corner, with some room on each side
        ys.append(peak)
        if corner := ridge(roofline):
            xs += [corner / 3, 2 * corner]
            ys.append(peak / 3)
    x_axis, y_axis = _scale(xs), _scale(ys)
    points = [PlottedPoint(each, lettered.get(each), x_axis.position(x), y_axis.position(y)) for each, x, y in values]
    return Plot(x_axis, y_axis, points)


def ridge(roofline: Roofline) -> float | None:
    """Return the intensity below which memory sets the limit."""
    peak, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    return peak / bandwidth if peak and bandwidth else None


def roof(roofline: Roofline, at_intensity: float) -> float | None:
    peak, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    return peak and min(peak, at_intensity * (bandwidth or math.inf))


def share_of_roof(roofline: Roofline, point: RooflinePoint) -> float | None:
    """Return the point's rate as a percentage of the roof. The roof holds for one dtype, so other dtypes get None."""
    flops_per_byte = intensity(point)
    height = roof(roofline, flops_per_byte) if flops_per_byte and point.dtype == roofline.dtype else None
    return pct_of(rate(point) or None, height)


def rate_tick(value: float) -> str:
    return flop_rate(value).replace(".0 ", " ") if 1 <= value < 1e18 else f"{value:.0e}"


def intensity_tick(value: float) -> str:
    return f"{value:,g}" if 0.001 <= value < 1e6 else f"{value:.0e}"


def rate_basis(capture: Capture) -> str:
    """Return ` per device` or ` per process` if the achieved rate is a mean over several."""
    if sum(len(each.devices) for each in capture.processes) > 1:
        return " per device"
    return " per process" if sum(each.state == "ok" for each in capture.processes) > 1 else ""


def is_lower_bound(roofline: Roofline) -> bool:
    """Return whether most of the busy time was in ops with unknown FLOPs, so that the true rate may be far higher."""
    return roofline.counted_pct < _MOST_PCT


def rate_text(roofline: Roofline) -> str:
    return ">" * is_lower_bound(roofline) + flop_rate(roofline.flops_per_s)


def mfu_text(roofline: Roofline) -> str | None:
    if roofline.mfu_pct is None:
        return None
    share = exact_share(roofline.mfu_pct)
    return ">" + share.replace("<0.1", "0") if is_lower_bound(roofline) else share


def summarize_rate(roofline: Roofline, basis: str) -> str:
    achieved, mfu = rate_text(roofline) + basis, mfu_text(roofline)
    summary = f"MFU {mfu}, at {achieved}." if mfu else f"Achieved {achieved}."
    counted = f" It may be far more: FLOPs are known for only {exact_share(roofline.counted_pct)} of the busy time."
    return summary + counted * is_lower_bound(roofline)


def describe_rate(roofline: Roofline, basis: str) -> str:
    achieved = f"{rate_text(roofline)} achieved{basis}, idle time included"
    if roofline.mfu_pct is None or not roofline.peak_flops_per_s:
        return f"{achieved}. The peak is unknown: for MFU, give --peak-tflops."
    source = "given" if roofline.peak_source == "option" else f"published {roofline.dtype}"
    memory = f" Memory: {byte_rate(roofline.peak_bytes_per_s)}." if roofline.peak_bytes_per_s else ""
    peak = flop_rate(roofline.peak_flops_per_s)
    return f"MFU {mfu_text(roofline)}: {achieved}, of the {source} peak of {peak}.{memory}"


def describe_counted(roofline: Roofline) -> str:
    return (
        f"Counted: {', '.join(roofline.counted_ops)}. "
        f"They took {exact_share(roofline.counted_pct)} of the busy time. The FLOPs of other ops are left out."
    )


def _scale(values: list[float]) -> Scale:
    low = math.floor(math.log10(min(values)))
    return Scale(low, max(math.ceil(math.log10(max(values))), low + 1))
