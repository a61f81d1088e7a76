"""A port's folders of counters. On mlx5, each read of a file in `counters/` is a firmware command."""

import math
import time
from collections.abc import Iterable
from pathlib import Path

from mltop.collectors.rdma import nldev
from mltop.collectors.sysfs import list_names, parse_int, read_text

# On the ports that manage NVSwitches, each read fails and adds a line to the kernel log.
RETRY_INTERVAL_S = 600
_FIRST_RETRY_S = 5  # for a group that has worked, as before a reset of the card


class CounterGroup:
    """Counters that are read together, and retried together after a pause if they fail."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names = frozenset(list_names(folder))
        self._pause_s: float = RETRY_INTERVAL_S
        self._retry_at = -math.inf

    @property
    def failing(self) -> bool:
        return time.monotonic() < self._retry_at

    def read(self, names: Iterable[str], *, optional: bool = False) -> dict[str, int | None] | None:
        """Return the counters, or None while the group fails. If `optional`, one may fail without the others."""
        if self.failing:
            return None
        try:
            values = self._read([name for name in names if name in self.names], optional)
        except OSError:
            self._retry_at = time.monotonic() + self._pause_s
            self._pause_s = min(self._pause_s * 2, RETRY_INTERVAL_S)
            return None
        self._pause_s = _FIRST_RETRY_S
        return values

    def _read(self, names: list[str], optional: bool) -> dict[str, int | None]:
        values = {}
        broken: set[str] = set()
        for name in names:
            if (text := read_text(f"{self.folder}/{name}")) is not None:
                values[name] = parse_int(text)
            elif broken or not optional:
                raise OSError(name)
            else:
                broken.add(name)
        self.names -= broken
        return values


class _NetlinkGroup(CounterGroup):
    """`hw_counters/` through netlink, since a container cannot see that folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._port = folder.parents[2].name, parse_int(folder.parent.name) or 1
        try:
            self.names = frozenset(nldev.read_counters(*self._port))
        except OSError:
            self.names = frozenset()

    def _read(self, names: list[str], optional: bool) -> dict[str, int | None]:
        values = nldev.read_counters(*self._port) if names else {}
        return {name: values.get(name) for name in names}


def open_group(port: Path, name: str) -> CounterGroup:
    hidden = name == "hw_counters" and not any((port / folder).exists() for folder in ("counters", "hw_counters"))
    return _NetlinkGroup(port / name) if hidden else CounterGroup(port / name)
