"""The bytes that a port has carried, from whichever counters its driver has."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mltop.collectors.rdma.counters import CounterGroup, open_group
from mltop.collectors.sysfs import read_int, sum_if_known
from mltop.model.link import Link


class _ByteCounters(NamedTuple):
    folder: str
    tx: tuple[str, ...]
    rx: tuple[str, ...]
    scale: int


# A driver's own counters come first: old iWARP drivers also have a `counters/` folder, without values.
_BYTE_COUNTERS = (
    _ByteCounters("hw_counters", ("tx_bytes",), ("rx_bytes",), 1),  # efa, with its RDMA reads and writes; bnxt_re
    _ByteCounters("hw_counters", ("ip4OutOctets", "ip6OutOctets"), ("ip4InOctets", "ip6InOctets"), 1),  # irdma
    _ByteCounters("hw_counters", ("tx_bytes_cnt",), ("rx_bytes_cnt",), 1),  # erdma
    # InfiniBand counts words of four bytes, whatever the number of lanes.
    _ByteCounters("counters_ext", ("port_xmit_data_64",), ("port_rcv_data_64",), 4),
    _ByteCounters("counters", ("port_xmit_data",), ("port_rcv_data",), 4),
)
_SATURATED_32_BITS = 2**32 - 1
_SOFT_PACKETS = {"tx": "sent_pkts", "rx": "rcvd_pkts"}
_LARGEST_PACKET_BYTES = 4096 + 100  # RoCE's largest payload, and its headers
_FAILS = "Reading its counters fails. The card may be resetting, or may only manage NVSwitches."
_HIDDEN = "It shows no byte counters. In a container, use host networking or --sysfs."
_STUCK = "Its 32-bit byte counters are stuck at their maximum. An admin can run: perfquery -R"
_NO_VALUE = "Its driver gives no value for a byte counter."


class Meter:
    """Adds a port's traffic to its link. This base class is for a port without byte counters."""

    group: CounterGroup | None = None
    parent_bytes: tuple[int, int] | None = None  # what the latest estimate rests on

    def measure(self, link: Link) -> Link:
        return replace(link, detail=_HIDDEN)


class _ByteMeter(Meter):
    group: CounterGroup

    def __init__(self, group: CounterGroup, counters: _ByteCounters) -> None:
        self.group = group
        self._counters = counters

    def measure(self, link: Link) -> Link:
        counters = self._counters
        if (values := self.group.read(counters.tx + counters.rx)) is None:
            return replace(link, detail=_FAILS)
        narrow = counters.folder == "counters"
        stuck = {name for name, value in values.items() if narrow and value == _SATURATED_32_BITS}

        def total(names: tuple[str, ...]) -> int | None:
            count = sum_if_known([values[name] for name in names if name in values and name not in stuck])
            return None if count is None else count * counters.scale

        tx, rx = total(counters.tx), total(counters.rx)
        detail = _STUCK if stuck else _NO_VALUE if None in (tx, rx) else None
        return replace(link, tx_bytes=tx, rx_bytes=rx, detail=detail)


class _SoftRoceMeter(Meter):
    """Estimates Soft-RoCE's bytes. It counts only packets, so it is given that share of its interface's bytes."""

    group: CounterGroup

    def __init__(self, group: CounterGroup, interface: Path) -> None:
        self.group = group
        self._statistics = interface / "statistics"
        self._before = dict.fromkeys(_SOFT_PACKETS, (0, 0, 0))
        self._totals = dict.fromkeys(_SOFT_PACKETS, 0)

    def measure(self, link: Link) -> Link:
        link, self.parent_bytes = replace(link, estimated=True), None
        if (own := self.group.read(_SOFT_PACKETS.values())) is None:
            return replace(link, detail=_FAILS)
        tx, rx = (self._total(direction, own.get(name)) for direction, name in _SOFT_PACKETS.items())
        if tx is None or rx is None:
            return replace(link, detail=_HIDDEN)
        self.parent_bytes = self._before["tx"][2], self._before["rx"][2]
        return replace(link, tx_bytes=tx, rx_bytes=rx)

    def _total(self, direction: str, own_packets: int | None) -> int | None:
        packets, size = (read_int(self._statistics / f"{direction}_{unit}") for unit in ("packets", "bytes"))
        if own_packets is None or packets is None or size is None:
            return None
        now = own_packets, packets, size
        own_packets, packets, size = (
            after - before for before, after in zip(self._before[direction], now, strict=True)
        )
        self._before[direction] = now
        if min(own_packets, packets, size) < 0:
            self._totals[direction] = 0
        elif packets:
            self._totals[direction] += min(own_packets * size // packets, own_packets * _LARGEST_PACKET_BYTES)
        return self._totals[direction]


def choose_meter(port: Path, interface: Path | None) -> Meter:
    groups = {name: open_group(port, name) for name in ("hw_counters", "counters_ext", "counters")}
    for counters in _BYTE_COUNTERS:
        if counters.tx[0] in groups[counters.folder].names:
            return _ByteMeter(groups[counters.folder], counters)
    if interface and _SOFT_PACKETS["tx"] in groups["hw_counters"].names:
        return _SoftRoceMeter(groups["hw_counters"], interface)
    return Meter()
