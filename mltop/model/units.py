"""Figures as text."""

from collections.abc import Iterable, Sized
from itertools import groupby

GIB = 2**30
_OF_EACH = {"It": "Each", "Its": "Each one's"}


def percent(value: float) -> str:
    return f"{value:.0f}%"


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def gib(count: float) -> str:
    return f"{count / GIB:.1f}" if count < 999.95 * GIB else f"{count / GIB:.0f}"


def byte_count(count: float) -> str:
    """Format an amount of traffic in powers of ten, as its rates are."""
    return _scaled(count, 1000, ("B", "kB", "MB", "GB", "TB", "PB"))


def byte_rate(count: float) -> str:
    return _scaled(count, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def flop_rate(count: float) -> str:
    return _scaled(count, 1000, tuple(f"{prefix}FLOP/s" for prefix in ("", "k", "M", "G", "T", "P")))


def bit_rate(count: float) -> str:
    return f"{count / 1e9:g} Gb/s" if count >= 1e9 else f"{count / 1e6:g} Mb/s"


def duration(seconds: float) -> str:
    if 0 < seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def brief_time(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def estimate(seconds: float) -> str:
    """Format a short time that is an estimate, as `~830 ms`."""
    return f"~{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"~{seconds:.{2 if seconds < 9.995 else 0}f} s"


def ranges(numbers: Iterable[int]) -> str:
    """Return `0-2,5` for 0, 1, 2 and 5."""
    if len(ordered := sorted(set(numbers))) == 1:
        return str(ordered[0])
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Return `rank 3` or `ranks 0-2,5`, or an empty string without a number."""
    distinct = set(numbers)
    return f"{noun}{'s' if len(distinct) > 1 else ''} {ranges(distinct)}" if distinct else ""


def said_of(things: Sized, sentence: str) -> str:
    """Return a sentence about one thing so that it fits all `things`: of several, "It is down" is "Each is down"."""
    first, space, rest = sentence.partition(" ")
    return f"{_OF_EACH.get(first, first)}{space}{rest}" if len(things) > 1 else sentence


def short_site(site: str) -> str:
    return site.rpartition("/")[2]


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.{1 if power and value < 99.95 else 0}f} {units[power]}"
