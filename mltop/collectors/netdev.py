"""IP interfaces, from `class/net`."""

import math
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors.pci import paths_to_gpus, with_hardware
from mltop.collectors.sysfs import list_names, read_fields, read_int, read_text
from mltop.model.link import Link
from mltop.model.readings import LinkReading, SourceError
from mltop.model.text import valid

SURVEY_INTERVAL_S = 10
_MOST_VETHS_A_TICK, _LONGEST_ROTATION_TICKS = 64, 5
_LOOPBACK = 772
_KINDS = {1: "ethernet", 32: "ipoib"}  # by ARP hardware type
_ERRORS = (
    "carrier_down_count",
    *(f"statistics/{name}_errors" for name in ("rx", "tx", "rx_crc", "rx_missed", "tx_carrier")),
)
_REPRESENTOR = re.compile(r"(c\d+)?pf\d+[vs]f\d+")
# Kinds of interface with a real speed. The kernel makes one up for the others.
_WITH_SPEED = (None, "vf", "bond", "vlan", "partition")


class NetdevCollector:
    def __init__(self, sysfs: Path) -> None:
        self._root = sysfs / "class/net"
        self._sysfs = sysfs
        self._names: list[str] = []
        self._readings: dict[str, LinkReading] = {}
        self._reads = 0
        self._veths: dict[str, Link] = {}  # a host can have hundreds, and nothing that identifies one can change
        self._scanned_at = -math.inf

    def read(self, health_age_s: float = SURVEY_INTERVAL_S) -> tuple[LinkReading, ...]:
        """Return the interfaces' readings. Error counters are read again if they are older than `health_age_s`."""
        names, root = list_names(self._root), str(self._root)
        if not names:
            raise SourceError("unavailable", f"No interfaces in {self._root}. Point --sysfs at the host's /sys.")
        if names != self._names or time.monotonic() - self._scanned_at > health_age_s:
            self._names, self._readings, self._scanned_at = names, self._scan(names), time.monotonic()
            waiting: Collection[str] = ()
        else:
            waiting = self._not_in_turn()
        self._reads += 1
        self._readings = {
            name: last if name in waiting else _read_traffic(f"{root}/{name}", last)
            for name, last in self._readings.items()
        }
        return tuple(self._readings.values())

    def _not_in_turn(self) -> set[str]:
        """Return the veths that wait in this tick, if there are many. The second read gives all a rate."""
        minor = [name for name in self._veths if not self._readings[name].link.counted]
        period = min(math.ceil(len(minor) / _MOST_VETHS_A_TICK), _LONGEST_ROTATION_TICKS)
        return {name for turn, name in enumerate(minor, self._reads) if turn % period and self._reads > 1}

    def _scan(self, names: list[str]) -> dict[str, LinkReading]:
        links = {name: link for name in names if (link := self._veths.get(name) or _identify(self._root / name))}
        self._veths = {name: link for name, link in links.items() if link.virtual == "veth"}
        return {name: self._with_health(name, link) for name, link in _mark_counted(links).items()}

    def _with_health(self, name: str, link: Link) -> LinkReading:
        now = time.monotonic()
        if link.virtual and not link.counted:  # a host can have hundreds, and their faults are those of their parents
            return LinkReading(link=link, read_at=now)
        folder = self._root / name
        errors = {os.path.basename(file): total for file in _ERRORS if (total := read_int(folder / file)) is not None}
        return LinkReading(
            link=replace(link, errors=errors or None),
            read_at=now,
            health_read_at=now,
            gpu_paths=paths_to_gpus(self._sysfs, folder / "device"),
        )


def _identify(folder: Path) -> Link | None:
    """Return what kind of link it is, and what it runs on. None for loopback, and for what is no interface."""
    if folder.name == "lo" or not folder.is_dir() or read_int(folder / "type") == _LOOPBACK:
        return None
    entries, device = list_names(folder), folder / "device"
    parents = [entry.removeprefix("lower_") for entry in entries if entry.startswith("lower_")]
    kind, virtual = _KINDS.get(read_int(folder / "type") or 1, "other"), _virtual(folder, entries, bool(parents))
    if virtual == "partition":
        parents = [read_text(folder / "parent") or ""]
    elif virtual == "bond":
        parents = parents or (read_text(folder / "bonding/slaves") or "").split()
    elif virtual == "representor":
        parents = [name for name in list_names(device / "net") if not _is_representor(device / "net" / name)][:1]
    elif kind == "ipoib" and not virtual:
        number = (read_int(folder / "dev_port") or 0) + 1
        parents = [f"{name}:{number}" for name in list_names(device / "infiniband")]
    link = Link(
        name=valid(folder.name),
        kind=kind,
        virtual=virtual,
        parents=tuple(map(valid, parents)),
        within_parents=bool(parents) and virtual != "partition",  # an IPoIB child counts apart from its parent
        speed_bits_per_s=((read_int(folder / "speed") or 0) * 10**6 or None) if virtual in _WITH_SPEED else None,
    )
    link = with_hardware(link, device) if "device" in entries else link
    if link.virtual == "vf" and not parents:
        return replace(link, parents=_physical_function(device))
    return link


def _virtual(folder: Path, entries: list[str], stacked: bool) -> str | None:
    if "parent" in entries:
        return "partition"
    if "device" in entries:
        return "representor" if _is_representor(folder) else None
    if device_type := re.match(r"\w+", read_fields(folder / "uevent", "=").get("DEVTYPE", "")):
        return device_type[0]
    if marks := [word for entry, word in (("bonding", "bond"), ("bridge", "bridge")) if entry in entries]:
        return marks[0]
    # The two ends of a pair can have the same index in their namespaces, but a veth always claims 10 Gb/s.
    paired = (
        read_int(folder / "iflink") not in (read_int(folder / "ifindex"), 0, None)
        or read_int(folder / "speed") == 10_000
    )
    return "veth" if paired and not stacked and "tun_flags" not in entries else "software"


def _is_representor(folder: Path) -> bool:
    return bool(_REPRESENTOR.fullmatch(read_text(folder / "phys_port_name") or ""))


def _physical_function(device: Path) -> tuple[str, ...]:
    siblings = device / "physfn/net"
    return tuple(valid(name) for name in list_names(siblings) if not _is_representor(siblings / name))[:1]


def _mark_counted(links: dict[str, Link]) -> dict[str, Link]:
    """Mark the links that count toward the host's total: the hardware, or a container's lowest layer."""
    by_name = {link.name: link for link in links.values()}
    # Once the card works as a switch, its uplink counts the whole physical port.
    uplinks = {parent for link in links.values() if link.virtual == "representor" for parent in link.parents}
    for link in list(by_name.values()):
        if link.virtual == "vf" and uplinks.intersection(link.parents):
            by_name[link.name] = replace(link, within_parents=True)
        elif link.driver == "hv_netvsc":  # on Azure it counts its accelerated function's traffic with its own
            _swap_parents(by_name, link, [name for name in link.parents if name in by_name])
        elif link.virtual == "bridge":
            guests = [
                name for name in link.parents if name in by_name and by_name[name].virtual in ("veth", "software")
            ]
            _swap_parents(by_name, link, guests)
    lowest = {
        name
        for name, link in by_name.items()
        if not (link.within_parents and by_name.keys() & link.parents) and link.virtual != "representor"
    }
    hardware = {name for name in lowest if by_name[name].virtual in (None, "vf", "partition")}
    counted = hardware or {name for name in lowest if by_name[name].virtual != "bridge"} or lowest
    return {key: replace(by_name[link.name], counted=link.name in counted) for key, link in links.items()}


def _swap_parents(links: dict[str, Link], upper: Link, lowers: list[str]) -> None:
    """Make `upper` the parent of `lowers`, which the kernel lists the other way round."""
    parents = tuple(name for name in upper.parents if name not in lowers)
    links[upper.name] = replace(upper, parents=parents, within_parents=bool(parents))
    for name in lowers:
        links[name] = replace(links[name], parents=(upper.name,), within_parents=upper.virtual != "bridge")


def _read_traffic(folder: str, last: LinkReading) -> LinkReading:
    state = read_text(f"{folder}/operstate")
    if state == "unknown":  # drivers that do not track it, such as tun
        state = "up" if read_int(f"{folder}/carrier") else None
    tx, rx = read_int(f"{folder}/statistics/tx_bytes"), read_int(f"{folder}/statistics/rx_bytes")
    detail = "Its byte counters cannot be read." if tx is None or rx is None else None
    state = "down" if state == "lowerlayerdown" else state
    link = replace(last.link, state=state, tx_bytes=tx, rx_bytes=rx, detail=detail)
    return replace(last, link=link, read_at=time.monotonic())
