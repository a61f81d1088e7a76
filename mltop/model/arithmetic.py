"""Sums, means and rounding of figures that may be unknown (None)."""

from collections.abc import Iterable, Sequence


def rounded(value: float | None, scale: float = 1) -> float | None:
    return value and round(value * scale, 1)


def to_digits(value: float | None, digits: int = 4) -> float | None:
    """Round to that many significant digits."""
    return None if value is None else float(f"{value:.{digits}g}")


def total(values: Iterable[float | None]) -> float | None:
    """Return the sum of the known values, or None if none is known."""
    known = [value for value in values if value is not None]
    return round(sum(known), 1) if known else None


def whole(values: Iterable[float | None]) -> float | None:
    """Return the sum, or None if any value is unknown."""
    parts = list(values)
    return None if None in parts else total(parts)


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the known values, or None if none is known."""
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 1) if known else None


def weighted_mean(values: Sequence[tuple[float, int]]) -> float:
    """Return the mean of some values, each of which comes with its weight."""
    return sum([value * weight for value, weight in values]) / sum([weight for _, weight in values])


def greater(first: float | None, second: float | None) -> float | None:
    """Return the greater of the known values, or None if neither is known."""
    return second if first is None else first if second is None else max(first, second)
