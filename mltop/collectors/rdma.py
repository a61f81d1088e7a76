"""RDMA ports, from `class/infiniband`."""

import math
import re
import time
from pathlib import Path
from typing import NamedTuple

from mltop.collectors.sysfs import list_names, parse_int, read_int, read_text
from mltop.model.link import Link
from mltop.model.readings import LinkReading, SourceError
from mltop.model.text import valid

# On mlx5 each read of a file in `counters/` is a firmware command.
HEALTH_INTERVAL_S = 10
# On the ports that manage NVSwitches, each read fails and adds a line to the kernel log.
RETRY_INTERVAL_S = 600


class _ByteCounters(NamedTuple):
    tx: str
    rx: str
    scale: int


# InfiniBand counts words of four bytes, whatever the number of lanes.
_BYTE_COUNTERS = (
    _ByteCounters("counters_ext/port_xmit_data_64", "counters_ext/port_rcv_data_64", 4),
    _ByteCounters("counters/port_xmit_data", "counters/port_rcv_data", 4),
    _ByteCounters("hw_counters/tx_bytes", "hw_counters/rx_bytes", 1),
)
_SATURATED_32_BITS = 2**32 - 1
_STATES = {"1": "down", "2": "init", "3": "armed", "4": "up", "5": "up"}
_ERRORS = (
    "link_downed",
    "link_error_recovery",
    "symbol_error",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_xmit_discards",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
)


class RdmaCollector:
    def __init__(self, sysfs: Path) -> None:
        self._root = sysfs / "class/infiniband"
        self._ports: dict[Path, _Port] = {}

    def read(self) -> tuple[LinkReading, ...]:
        folders = [
            self._root / device / "ports" / number
            for device in list_names(self._root)
            for number in list_names(self._root / device / "ports")
        ]
        self._ports = {folder: self._ports.get(folder) or _Port(folder) for folder in folders}
        if not folders:
            raise SourceError(
                "unavailable",
                f"No InfiniBand or other RDMA device in {self._root}. "
                "In a container, mount the host's /sys and name it with --sysfs.",
            )
        return tuple(port.read() for port in self._ports.values())


class _Port:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name = valid(f"{folder.parents[1].name}:{folder.name}")
        self._kind = _kind(folder)
        self._counters: _ByteCounters | None = None
        self._speed: int | None = None
        self._errors: dict[str, int] | None = None
        self._state: str | None = None
        self._health_at = self._failed_at = -math.inf

    def read(self) -> LinkReading:
        state = _STATES.get((read_text(self._folder / "state") or "").partition(":")[0])
        if state != self._state or time.monotonic() - self._health_at > HEALTH_INTERVAL_S:
            self._state, self._health_at = state, time.monotonic()
            self._read_health()
        tx, rx, detail = self._read_bytes()
        link = Link(
            name=self._name,
            kind=self._kind,
            rdma=True,
            state=state,
            speed_bits_per_s=self._speed,
            tx_bytes=tx,
            rx_bytes=rx,
            errors=self._errors,
            detail=detail,
        )
        return LinkReading(link=link, read_at=time.monotonic())

    def _read_health(self) -> None:
        rate = re.match(r"(\d{1,6}(?:\.\d+)?) Gb/sec", read_text(self._folder / "rate") or "")
        self._speed = (round(float(rate[1]) * 1e9) or None) if rate else None
        self._counters = next((pair for pair in _BYTE_COUNTERS if (self._folder / pair.tx).exists()), None)
        if not self._failing:
            totals = {name: read_int(self._folder / "counters" / name) for name in _ERRORS}
            self._errors = {name: total for name, total in totals.items() if total is not None} or None

    def _read_bytes(self) -> tuple[int | None, int | None, str | None]:
        if self._counters is None:
            return None, None, "It shows no byte counters. In a container, use host networking or --sysfs."
        if not self._failing and (sent := read_text(self._folder / self._counters.tx)) is None:
            self._failed_at = time.monotonic()
        if self._failing:
            return None, None, "Reading its counters fails, as on ports that only manage NVSwitches."
        texts, scale = (sent, read_text(self._folder / self._counters.rx)), self._counters.scale
        words = [parse_int(text) for text in texts]
        tx, rx = (None if count is None or count == _SATURATED_32_BITS else count * scale for count in words)
        if _SATURATED_32_BITS in words:
            return tx, rx, "Its 32-bit byte counters are stuck at their maximum. An admin can reset them: perfquery -R"
        return tx, rx, "Its driver gives no value for a byte counter." if None in words else None

    @property
    def _failing(self) -> bool:
        return time.monotonic() - self._failed_at < RETRY_INTERVAL_S


def _kind(port: Path) -> str:
    device = port.parents[1]
    if (device / "device/driver").resolve().name == "efa":
        return "efa"
    if "RNIC" in (read_text(device / "node_type") or ""):
        return "iwarp"
    return {"InfiniBand": "infiniband", "Ethernet": "roce"}.get(read_text(port / "link_layer") or "InfiniBand", "other")
