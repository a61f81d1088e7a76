"""RDMA ports, from `class/infiniband`."""

import math
import time
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors.pci import paths_to_gpus
from mltop.collectors.rdma.counters import open_group
from mltop.collectors.rdma.identity import identify
from mltop.collectors.rdma.traffic import choose_meter
from mltop.collectors.sysfs import list_names, read_text
from mltop.model.link_counters import HEALTH_COUNTERS
from mltop.model.readings import LinkReading, SourceError

HEALTH_INTERVAL_S = 5
_STATES = {"1": "down", "2": "init", "3": "armed", "4": "up", "5": "up"}


class RdmaCollector:
    def __init__(self, sysfs: Path) -> None:
        self._root = sysfs / "class/infiniband"
        self._sysfs = sysfs
        self._ports: dict[str, _Port] = {}

    def read(self, health_age_s: float = HEALTH_INTERVAL_S) -> tuple[LinkReading, ...]:
        """Return the ports' readings. Health counters are read again if they are older than `health_age_s`."""
        folders = [
            f"{self._root}/{device}/ports/{number}"
            for device in list_names(self._root)
            for number in list_names(f"{self._root}/{device}/ports")
        ]
        self._ports = {folder: self._ports.get(folder) or _Port(Path(folder), self._sysfs) for folder in folders}
        if not folders:
            raise SourceError(
                "unavailable",
                f"No InfiniBand or other RDMA device in {self._root}. "
                "In a container, mount the host's /sys and name it with --sysfs.",
            )
        return tuple(port.read(health_age_s) for port in self._ports.values())


class _Port:
    def __init__(self, folder: Path, sysfs: Path) -> None:
        self._folder = folder
        self._gpu_paths = paths_to_gpus(sysfs, folder.parents[1] / "device")
        self._link = identify(folder)
        self._state: str | None = None
        self._errors: dict[str, int] | None = None
        self._health_at = -math.inf
        self._open_counters()

    def read(self, health_age_s: float) -> LinkReading:
        state = _STATES.get((read_text(f"{self._folder}/state") or "").partition(":")[0])
        due = state != self._state or time.monotonic() - self._health_at > health_age_s
        self._state = state
        if due and self._health_at > -math.inf:
            self._link = identify(self._folder)
            if self._meter.group is None:  # a driver adds its counters a moment after the port
                self._open_counters()
        link, read_at = self._meter.measure(self._link), time.monotonic()
        if due:
            self._errors, self._health_at = self._read_health(), time.monotonic()
        return LinkReading(
            link=replace(link, state=state, errors=self._errors),
            read_at=read_at,
            health_read_at=self._health_at,
            gpu_paths=self._gpu_paths,
            parent_bytes=self._meter.parent_bytes,
        )

    def _open_counters(self) -> None:
        interfaces = (self._folder.parents[3] / "net" / name for name in self._link.parents)
        self._meter = choose_meter(self._folder, next(interfaces, None))
        # A virtual function repeats the physical port's error counters, which then show there alone.
        repeats = bool(list_names(self._folder.parents[1] / "device/physfn/infiniband"))
        names = ("hw_counters",) if repeats else ("counters", "hw_counters")
        self._health = [open_group(self._folder, name) for name in names]

    def _read_health(self) -> dict[str, int] | None:
        failing = self._meter.group.folder if self._meter.group and self._meter.group.failing else None
        groups = (group.read(HEALTH_COUNTERS, optional=True) for group in self._health if group.folder != failing)
        totals = {name: total for values in groups for name, total in (values or {}).items() if total is not None}
        return totals or None
