"""IP interfaces, from `class/net`."""

import math
import time
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors.sysfs import list_names, read_int, read_text
from mltop.model.link import Link
from mltop.model.readings import LinkReading, SourceError
from mltop.model.text import valid

SURVEY_INTERVAL_S = 10
_LOOPBACK = 772
_KINDS = {1: "ethernet", 32: "ipoib"}  # by ARP hardware type
_ERRORS = ("rx_errors", "tx_errors", "rx_crc_errors", "tx_carrier_errors")


class NetdevCollector:
    def __init__(self, sysfs: Path) -> None:
        self._root = sysfs / "class/net"
        self._names: list[str] = []
        self._links: dict[str, Link] = {}
        self._surveyed_at = -math.inf

    def read(self) -> tuple[LinkReading, ...]:
        names = list_names(self._root)
        if not names:
            raise SourceError("unavailable", f"No interfaces in {self._root}. Point --sysfs at the host's /sys.")
        if names != self._names or time.monotonic() - self._surveyed_at > SURVEY_INTERVAL_S:
            self._names, self._links, self._surveyed_at = names, self._survey(names), time.monotonic()
        return tuple(_read_traffic(f"{self._root}/{name}", link) for name, link in self._links.items())

    def _survey(self, names: list[str]) -> dict[str, Link]:
        folders = {name: self._root / name for name in names if name != "lo" and (self._root / name).is_dir()}
        types = {name: read_int(folder / "type") for name, folder in folders.items()}
        entries = {name: list_names(folder) for name, folder in folders.items() if types[name] != _LOOPBACK}
        # Each byte passes the lowest layer once. That is the hardware, or in a container whatever is lowest there.
        lowest = {name for name, found in entries.items() if not any(_is_stacked(entry) for entry in found)}
        counted = {name for name in lowest if "device" in entries[name]} or lowest
        return {
            name: Link(
                name=valid(name),
                kind=_KINDS.get(types[name] or 1, "other"),
                counted=name in counted,
                speed_bits_per_s=(read_int(folders[name] / "speed") or 0) * 10**6 or None,
                errors=_read_errors(folders[name]),
            )
            for name in entries
        }


def _is_stacked(entry: str) -> bool:
    return entry.startswith("lower_") or entry in ("parent", "bridge")


def _read_errors(folder: Path) -> dict[str, int] | None:
    return {name: total for name in _ERRORS if (total := read_int(folder / "statistics" / name)) is not None} or None


def _read_traffic(folder: str, link: Link) -> LinkReading:
    state = read_text(f"{folder}/operstate")
    if state == "unknown":  # drivers that do not track it, such as tun
        state = "up" if read_int(f"{folder}/carrier") else None
    tx, rx = read_int(f"{folder}/statistics/tx_bytes"), read_int(f"{folder}/statistics/rx_bytes")
    detail = "Its byte counters cannot be read." if tx is None or rx is None else None
    state = "down" if state == "lowerlayerdown" else state
    return LinkReading(
        link=replace(link, state=state, tx_bytes=tx, rx_bytes=rx, detail=detail), read_at=time.monotonic()
    )
