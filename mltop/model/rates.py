"""Turns counters that only grow into rates."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Row = tuple[float | None, ...]


class Rates(Generic[Key]):
    """Remembers the previous tick's counters. Each key has a row of counters that are read together."""

    def __init__(self) -> None:
        self._before: dict[Key, tuple[float, Row, Row]] = {}  # read time, totals and rates
        self._now: dict[Key, tuple[float, Row, Row]] = {}

    def begin_tick(self) -> None:
        """Forget the keys that were not updated in the last tick."""
        self._before, self._now = self._now, {}

    def update(self, key: Key, read_at: float, totals: Row) -> Row:
        """Return each counter's growth per second. A row that was not read again keeps its rates.

        A counter that went backwards has no rate: it was reset or it wrapped, and nothing tells which.
        """
        then, earlier, rates = self._before.get(key) or (math.inf, totals, ())
        if read_at > then and totals == earlier and None not in totals:
            rates = (0.0,) * len(totals)
        elif read_at != then:
            spent_s = read_at - then
            rates = tuple(
                [
                    None if old is None or new is None or new < old or spent_s < 0 else (new - old) / spent_s
                    for old, new in zip(earlier, totals, strict=True)
                ]
            )
        self._now[key] = read_at, totals, rates
        return rates
