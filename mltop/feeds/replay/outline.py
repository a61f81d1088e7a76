"""The whole run at a glance."""

import re
from datetime import datetime
from typing import NamedTuple

_BEGINNING = re.compile(r"[IWC]|(?<![iwcIWC])[iwc]")


class Outline(NamedTuple):
    """`levels` and `alarms` are as in a recording's Summary, with a character for each position."""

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
        """Where a finding begins, `count` of them later or earlier, or as many as there are."""
        beginnings = [found.start() for found in _BEGINNING.finditer(self.alarms)]
        if count > 0:
            return max([each for each in beginnings if each > position][:count], default=None)
        return min([each for each in beginnings if each < position][count:], default=None)
