"""Numbers as styled text. An unknown one is a dim dash."""

import math
from collections.abc import Callable
from typing import Annotated

import msgspec

from mltop.views.lines import Line

Form = Callable[[float], str] | str  # a function, or a format string for the value

DASH: Line = [("-", "dim")]
NOT_FINITE: Line = [("NaN/inf", "fault")]
ABSURD = 1e18  # a recording can hold any number, and sums of such numbers overflow
Bounded = Annotated[float, msgspec.Meta(ge=-1e200, le=1e200)]  # a figure from another host, checked as it is decoded


def show(value: float | None, form: Form, role: str = "") -> Line:
    if isinstance(value, float) and math.isnan(value):
        return NOT_FINITE
    if value is None or not abs(value) < ABSURD:
        return DASH
    return [(form.format(value) if isinstance(form, str) else form(value), role)]


def pair(value: float | None, limit: float | None, form: Form) -> Line:
    """Return `value/limit`."""
    if value is None and limit is None:
        return DASH
    return [*show(value, form), ("/", "dim"), *show(limit, form, "dim")]


def pct_of(value: float | None, total: float | None) -> float | None:
    return 100 * value / total if value is not None and total else None


def named(name: str, value: Line) -> Line:
    return [(f"{name} ", "dim"), *value]
