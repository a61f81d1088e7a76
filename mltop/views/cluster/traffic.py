"""Each host's traffic, and the hosts at the other end of its jobs' TCP connections."""

from collections import defaultdict
from typing import NamedTuple

from mltop.model.arithmetic import total
from mltop.model.process import TcpPeer
from mltop.model.snapshot import Host, Round, Snapshot
from mltop.model.units import byte_rate
from mltop.views.columns import Column
from mltop.views.figures import show
from mltop.views.lines import Line, dim, join, join_fitting, plain

NO_RDMA_PEERS = "RDMA counters do not tell the peer."
_MOST_PEERS = 8


class Pair(NamedTuple):
    peer: str  # a host's name, or else an address
    tx_bytes_per_s: float | None
    rx_bytes_per_s: float | None


class TrafficRow(NamedTuple):
    name: str
    rdma_tx: float | None
    rdma_rx: float | None
    ip_tx: float | None
    ip_rx: float | None
    tcp_tx: float | None
    tcp_rx: float | None
    pairs: tuple[Pair, ...]


def traffic_rows(snapshots: Round) -> list[TrafficRow]:
    """Of the hosts that answer, in their order."""
    owners: dict[str, str] = {}
    for snapshot in snapshots:
        for address in snapshot.remote.addresses if snapshot.remote else ():
            # Container bridges have the same address on every host.
            owners[address] = address if address in owners else snapshot.host.name
    return [_traffic_row(each, owners) for each in snapshots if each.reached]


def _traffic_row(snapshot: Snapshot, owners: dict[str, str]) -> TrafficRow:
    host, peers = snapshot.host, defaultdict[str, list[TcpPeer]](list)
    for process in snapshot.processes:
        for peer in process.tcp_peers or ():
            if not peer.local:
                peers[owners.get(peer.address, peer.address)].append(peer)
    pairs = [
        Pair(name, total([each.tx_bytes_per_s for each in found]), total([each.rx_bytes_per_s for each in found]))
        for name, found in peers.items()
    ]
    pairs.sort(key=lambda pair: -(pair.tx_bytes_per_s or 0) - (pair.rx_bytes_per_s or 0))
    return TrafficRow(
        host.name,
        host.rdma_tx_bytes_per_s,
        host.rdma_rx_bytes_per_s,
        host.network_tx_bytes_per_s,
        host.network_rx_bytes_per_s,
        total([each.remote_tcp_tx_bytes_per_s for each in snapshot.processes]),
        total([each.remote_tcp_rx_bytes_per_s for each in snapshot.processes]),
        tuple(pairs[:_MOST_PEERS]),
    )


def describe_traffic(host: Host, width: int) -> Line:
    rdma = _both("RDMA", host.rdma_tx_bytes_per_s, host.rdma_rx_bytes_per_s)
    ip = _both("IP", host.network_tx_bytes_per_s, host.network_rx_bytes_per_s)
    return join_fitting([rdma if host.rdma_tx_bytes_per_s is not None else [], ip], width, "   ")


def _both(name: str, tx: float | None, rx: float | None) -> Line:
    return join([[(name, "accent")], dim("tx"), show(tx, byte_rate), dim("rx"), show(rx, byte_rate)], " ")


def _pairs(row: TrafficRow, width: int) -> Line:
    return join_fitting((_both(*pair) for pair in row.pairs), width, "   ")


def _rate(title: str, help: str, field: str, priority: int) -> Column[TrafficRow]:
    return Column(
        title,
        help,
        lambda row, _: show(getattr(row, field), byte_rate),
        9,
        priority,
        relevant=lambda row: not field.startswith("rdma") or getattr(row, field) is not None,
    )


TRAFFIC_COLUMNS: list[Column[TrafficRow]] = [
    Column("HOST", "", lambda row, _: plain(row.name), 4, 0, right=False, fit_to=24),
    _rate("RDMA TX", f"All of the host's RDMA ports. {NO_RDMA_PEERS}", "rdma_tx", 1),
    _rate("RDMA RX", "", "rdma_rx", 5),
    _rate("IP TX", "All of its IP interfaces", "ip_tx", 6),
    _rate("IP RX", "", "ip_rx", 7),
    _rate("TCP TX", "What its ML processes send to other hosts over TCP", "tcp_tx", 2),
    _rate("TCP RX", "", "tcp_rx", 4),
    Column(
        "TCP PEERS",
        "The hosts at the other end, the busiest first. An address is none of those that are watched",
        _pairs,
        32,
        3,
        right=False,
        ideal=36,
        grow_to=400,
        relevant=lambda row: row.pairs,
    ),
]
