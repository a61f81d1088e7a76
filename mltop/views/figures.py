"""Figures in a line. An unknown one is a dim dash."""

from collections.abc import Callable

from mltop.views.lines import Line

DASH: Line = [("-", "dim")]


def show(value: float | None, form: Callable[[float], str] | str, role: str = "") -> Line:
    """`form` is a function, or a format string for the value."""
    if value is None:
        return DASH
    return [(form.format(value) if isinstance(form, str) else form(value), role)]


def pair(first: float | None, second: float | None, form: Callable[[float], str] | str) -> Line:
    """A figure against its limit."""
    if first is None and second is None:
        return DASH
    return [*show(first, form), ("/", "dim"), *show(second, form, "dim")]
