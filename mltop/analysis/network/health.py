"""Follows each link's counters and state over time. Only growth says that something is wrong now."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from mltop.analysis.network.link_checks import check_link, group_siblings
from mltop.model.link import Link

WINDOW_S = 300


class HealthHistory:
    def __init__(self) -> None:
        self._histories: dict[str, _LinkHistory] = {}

    def update(self, links: Sequence[Link], read_at: Mapping[str, float | None], now: float) -> tuple[Link, ...]:
        """Return the links with the growth of their error counters, and their problems."""
        self._histories = {link.name: self._histories.get(link.name) or _LinkHistory() for link in links}
        siblings = group_siblings(links)
        bonded = {name for link in links if link.virtual == "bond" and not link.rdma for name in link.parents}
        checked = []
        for link in links:
            seen = self._histories[link.name]
            seen.add(link, read_at[link.name], now)
            link = replace(link, error_growth=seen.growth, error_window_s=seen.window_s)
            should_be_up = seen.was_up or link.name in bonded
            troubles = check_link(link, siblings.get(link.name, ()), len(seen.outages), should_be_up=should_be_up)
            checked.append(replace(link, troubles=troubles))
        return tuple(checked)


class _LinkHistory:
    def __init__(self) -> None:
        self.growth: dict[str, int] | None = None
        self.window_s: float | None = None
        self.was_up = False
        self.outages: deque[float] = deque()
        self._state: str | None = None
        self._totals: dict[str, int] = {}
        self._read_at: float | None = None
        self._intervals: deque[tuple[float, Counter[str]]] = deque()  # when each interval began, and what grew in it

    def add(self, link: Link, read_at: float | None, now: float) -> None:
        if self._state == "up" and link.state not in ("up", None):
            self.outages.append(now)
        self._state, self.was_up = link.state or self._state, self.was_up or link.state == "up"
        while self.outages and now - self.outages[0] > WINDOW_S:
            self.outages.popleft()
        if link.errors is None or read_at is None:
            self.growth = self.window_s = None
        elif read_at != self._read_at:
            self._add_counters(link.errors, read_at)

    def _add_counters(self, totals: dict[str, int], read_at: float) -> None:
        if self._read_at is not None:
            # A counter that fell was reset, and its interval is dropped.
            grown = +Counter({name: total - self._totals.get(name, total) for name, total in totals.items()})
            self._intervals.append((self._read_at, grown))
            while len(self._intervals) > 1 and read_at - self._intervals[0][0] > WINDOW_S:
                self._intervals.popleft()
            self.growth = dict(sum((grown for _, grown in self._intervals if grown), Counter()))
            self.window_s = round(read_at - self._intervals[0][0], 1)
        self._totals, self._read_at = totals, read_at
