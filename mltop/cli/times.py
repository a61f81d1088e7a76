"""A time in a recording, as `--since` and `--until` take it."""

import contextlib
import re
from datetime import datetime, time, timedelta
from typing import NamedTuple

import msgspec

_NUMBER = r"([0-9]{1,9}(?:\.[0-9]+)?)"
_OFFSET = re.compile(rf"([-+]?)(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s?)?")
_UNITS_S = (86400, 3600, 60, 1)
_CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?")
_DATE = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})(?:[t ]([0-9]{2}:[0-9]{2})(:[0-9.]+)?(.*))?")
_LONGEST_S = 10**9


class TimeOption(NamedTuple):
    """A date, a time of day, or an offset from the recording's start or end."""

    at: datetime | time | timedelta
    from_end: bool = False

    def within(self, start: datetime, end: datetime) -> datetime:
        """Return the time that this means in a recording from `start` to `end`."""
        if isinstance(self.at, timedelta):
            return end - self.at if self.from_end else start + self.at
        if isinstance(self.at, datetime):
            return self.at
        # A time of day means the day on which it is nearest to the recording, and the first such day.
        day = start.astimezone().date()
        choices = (datetime.combine(day + timedelta(days=days), self.at).astimezone() for days in (0, 1))
        return min(choices, key=lambda each: max(start - each, each - end, timedelta()))


def parse_time(value: str) -> TimeOption:
    """Return the time that the text stands for. Raises ValueError."""
    text = value.strip().lower()
    with contextlib.suppress(ValueError, OverflowError, msgspec.ValidationError):
        if (offset := _OFFSET.fullmatch(text.replace(" ", ""))) and any(offset.groups()[1:]):
            seconds = sum(float(count or 0) * unit for count, unit in zip(offset.groups()[1:], _UNITS_S, strict=True))
            return TimeOption(timedelta(seconds=min(seconds, _LONGEST_S)), from_end=offset[1] == "-")
        if _CLOCK.fullmatch(text):
            return TimeOption(time(*map(int, text.split(":"))))  # type: ignore[arg-type]
        if date := _DATE.fullmatch(text):
            whole = f"{date[1]}T{date[2] or '00:00'}{date[3] or ':00'}{(date[4] or '').strip()}"
            if 1970 <= (found := msgspec.convert(whole, datetime)).year < 3000:
                return TimeOption(found.astimezone())
    raise ValueError(
        f"{value!r} is no time. Use 90s or 1h30m from the start, -5m from the end, 14:30, or 2026-01-15T14:30."
    )
