"""The whole run in brief, for the seek bar."""

import re
from datetime import datetime
from typing import NamedTuple

_BEGINNING = re.compile(r"[IWC]|(?<![iwcIWC])[iwc]")


class Outline(NamedTuple):
    """A recording's time span. `levels` and `alarms` have a character for each position, as in its Summary."""

    start: datetime
    end: datetime
    levels: str
    alarms: str

    @property
    def last(self) -> int:
        return len(self.levels) - 1

    @property
    def span_s(self) -> float:
        return max((self.end - self.start).total_seconds(), 0)

    def finding_from(self, position: int, count: int) -> int | None:
        """Return the position where the `count`th later or earlier finding begins, or the furthest one that exists."""
        beginnings = [found.start() for found in _BEGINNING.finditer(self.alarms)]
        if count > 0:
            return max([each for each in beginnings if each > position][:count], default=None)
        return min([each for each in beginnings if each < position][count:], default=None)
