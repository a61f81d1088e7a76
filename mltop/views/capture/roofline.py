"""The roofline: what it says, and its scales."""

import math
from typing import NamedTuple

from mltop.model.capture import Capture, Roofline, RooflinePoint
from mltop.model.units import byte_rate, flop_rate
from mltop.views.capture.figures import exact_share

MARKS = "ABCDEFGH"
NOTHING_COUNTED = "FLOPs and MFU are unknown: they need the shapes of PyTorch's matmuls, convolutions or attention."
_MOST_PCT = 50  # in eager training, norms and activations take up to half of the time with next to no FLOPs
_SMALLEST_SHARE = 0.001  # of the counted time, for a point to be drawn


class Scale(NamedTuple):
    """Logarithmic, between two powers of ten."""

    low: int
    high: int

    def place(self, value: float) -> float:
        """From 0 to 1."""
        return (math.log10(value) - self.low) / (self.high - self.low)

    def value(self, place: float) -> float:
        return float(10 ** (self.low + place * (self.high - self.low)))

    def ticks(self, most: int) -> list[float]:
        step = math.ceil((self.high - self.low) / max(most - 1, 1))
        return [10.0**power for power in range(self.low, self.high + 1, step)]


class Spot(NamedTuple):
    """A point that is drawn."""

    point: RooflinePoint
    mark: str
    intensity: float
    rate: float


def intensity(point: RooflinePoint) -> float | None:
    return point.flops / point.moved_bytes if point.moved_bytes else None


def rate(point: RooflinePoint) -> float | None:
    return point.flops / point.time_s if point.time_s else None


def marks(roofline: Roofline) -> dict[RooflinePoint, str]:
    return dict(zip(roofline.points, MARKS, strict=False))


def spots(roofline: Roofline) -> list[Spot]:
    """Longest first. The tiny ones would stretch the scales, which have no place for zero."""
    least_s, marked = _SMALLEST_SHARE * sum(point.time_s for point in roofline.points), marks(roofline)
    return [
        Spot(point, marked.get(point, ""), across, up)
        for point in roofline.points
        if (point in marked or point.time_s >= least_s) and (across := intensity(point)) and (up := rate(point))
    ]


def ridge(roofline: Roofline) -> float | None:
    """The intensity below which memory sets the limit."""
    peak, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    return peak / bandwidth if peak and bandwidth else None


def scales(roofline: Roofline, drawn: list[Spot]) -> tuple[Scale, Scale]:
    """Of intensity and of rate. They take in the roof's corner, and some of each side of it."""
    across, up = [each.intensity for each in drawn], [each.rate for each in drawn]
    if peak := roofline.peak_flops_per_s:
        up.append(peak)
        if corner := ridge(roofline):
            across += [corner / 3, 2 * corner]
            up.append(peak / 3)
    return _scale(across), _scale(up)


def roof(roofline: Roofline, at_intensity: float) -> float | None:
    peak, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    return peak and min(peak, at_intensity * (bandwidth or math.inf))


def share_of_roof(roofline: Roofline, point: RooflinePoint) -> float | None:
    """The roof is that of one type, and says nothing of the others."""
    across, up = intensity(point), rate(point)
    height = roof(roofline, across) if across and point.dtype == roofline.dtype else None
    return 100 * up / height if up and height else None


def rate_tick(value: float) -> str:
    return flop_rate(value).replace(".0 ", " ") if 1 <= value < 1e18 else f"{value:.0e}"


def intensity_tick(value: float) -> str:
    return f"{value:,g}" if 0.001 <= value < 1e6 else f"{value:.0e}"


def rate_basis(capture: Capture) -> str:
    """What the achieved rate is the mean of, where there are several."""
    if sum(len(each.devices) for each in capture.processes) > 1:
        return " per device"
    return " per process" if sum(each.state == "ok" for each in capture.processes) > 1 else ""


def is_lower_bound(roofline: Roofline) -> bool:
    """Whether most of the busy time was in ops whose FLOPs are unknown, so that the true rate may be far higher."""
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
