"""Each host's traffic, and the hosts at the other end of its jobs' TCP connections."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mltop.model.arithmetic import total
from mltop.model.process import TcpPeer
from mltop.model.record import Record
from mltop.model.snapshot import Host, Snapshot
from mltop.model.units import byte_rate
from mltop.views.columns import Column, number_column, text_column
from mltop.views.figures import show
from mltop.views.job_facts import merge_peers
from mltop.views.lines import Line, dim, join, join_fitting

NO_RDMA_PEERS = "RDMA counters do not tell the peer."
_MOST_PEERS, _MOST_ADDRESSES = 8, 16


class TcpTraffic(Record, frozen=True):
    """What a host's ML processes exchange with other hosts."""

    tx_bytes_per_s: float | None
    rx_bytes_per_s: float | None
    peers: tuple[TcpPeer, ...]  # the busiest addresses


class TrafficRow(NamedTuple):
    host: Host
    tcp: TcpTraffic
    owners: Mapping[str, str]  # the names of the watched hosts, by address

    @property
    def name(self) -> str:
        return self.host.name


def tcp_traffic(snapshot: Snapshot) -> TcpTraffic:
    remote = (peer for process in snapshot.processes for peer in process.tcp_peers or () if not peer.local)
    return TcpTraffic(
        total([each.remote_tcp_tx_bytes_per_s for each in snapshot.processes]),
        total([each.remote_tcp_rx_bytes_per_s for each in snapshot.processes]),
        tuple(merge_peers(remote, {})[:_MOST_ADDRESSES]),
    )


def traffic_rows(hosts: Sequence[tuple[Snapshot, TcpTraffic]]) -> list[TrafficRow]:
    """Return a row for each host that answers, in their order."""
    owners: dict[str, str] = {}
    for snapshot, _ in hosts:
        for address in snapshot.remote.addresses if snapshot.remote else ():
            # Container bridges have the same address on every host.
            owners[address] = address if address in owners else snapshot.host.name
    return [TrafficRow(snapshot.host, tcp, owners) for snapshot, tcp in hosts if snapshot.reached]


def describe_traffic(host: Host, width: int) -> Line:
    rdma = _both("RDMA", host.rdma_tx_bytes_per_s, host.rdma_rx_bytes_per_s)
    ip = _both("IP", host.network_tx_bytes_per_s, host.network_rx_bytes_per_s)
    return join_fitting([rdma if host.rdma_tx_bytes_per_s is not None else [], ip], width, "   ")


def _both(name: str, tx: float | None, rx: float | None) -> Line:
    return join([[(name, "accent")], dim("tx"), show(tx, byte_rate), dim("rx"), show(rx, byte_rate)], " ")


def _peers(row: TrafficRow, width: int) -> Line:
    by_host = merge_peers(row.tcp.peers, row.owners)[:_MOST_PEERS]
    peers = (_both(each.address, each.tx_bytes_per_s, each.rx_bytes_per_s) for each in by_host)
    return join_fitting(peers, width, "   ")


_PEERS_HELP = "The hosts at the other end, the busiest first. One that is not watched shows as an address"


def _rate(title: str, help: str, value: Callable[[TrafficRow], float | None], priority: int) -> Column[TrafficRow]:
    return number_column(title, help, value, byte_rate, 9, priority, always=not title.startswith("RDMA"))


TRAFFIC_COLUMNS: list[Column[TrafficRow]] = [
    text_column("HOST", "", lambda row: row.name, 4, 0, fit_to=24),
    _rate("RDMA TX", f"All of the host's RDMA ports. {NO_RDMA_PEERS}", lambda row: row.host.rdma_tx_bytes_per_s, 1),
    _rate("RDMA RX", "", lambda row: row.host.rdma_rx_bytes_per_s, 5),
    _rate("IP TX", "All of its IP interfaces", lambda row: row.host.network_tx_bytes_per_s, 6),
    _rate("IP RX", "", lambda row: row.host.network_rx_bytes_per_s, 7),
    _rate("TCP TX", "What its ML processes send to other hosts over TCP", lambda row: row.tcp.tx_bytes_per_s, 2),
    _rate("TCP RX", "", lambda row: row.tcp.rx_bytes_per_s, 4),
    Column(
        "TCP PEERS", _PEERS_HELP, _peers, 32, 3, right=False, ideal=36, grow_to=400, relevant=lambda row: row.tcp.peers
    ),
]
