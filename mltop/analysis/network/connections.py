"""Each process's TCP traffic, by peer."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from mltop.model.arithmetic import rounded
from mltop.model.process import Process, ProcessKey, TcpPeer
from mltop.model.readings import ConnectionReading, TcpSocket

_MAX_PEERS = 32


class Connections:
    def __init__(self) -> None:
        self._before: Mapping[ProcessKey, ConnectionReading] = {}
        self._latest: Mapping[ProcessKey, ConnectionReading] = {}

    def update(self, readings: Mapping[ProcessKey, ConnectionReading]) -> None:
        if readings != self._latest:  # a source that was not read again keeps its rates
            self._before, self._latest = self._latest, readings

    def attach(self, process: Process, source_detail: str | None) -> Process:
        """Return the process with its TCP figures. `source_detail` explains why one has no reading."""
        if (now := self._latest.get(process.key)) is None:
            return replace(process, tcp_detail=source_detail)
        if now.sockets is None:
            return replace(process, rdma_devices=now.rdma_devices, tcp_detail=now.detail)
        before = self._before.get(process.key)
        if before and before.sockets is None:
            before = None
        figures = _figures(now, before) if now.sockets else _WITHOUT_SOCKETS[before is not None]
        return replace(
            process,
            rdma_devices=now.rdma_devices,
            tcp_detail=now.detail,
            listening_ports=now.listening_ports,
            **figures,
        )


def _figures(now: ConnectionReading, before: ConnectionReading | None) -> dict[str, Any]:
    """Return the fields of `Process` that sum up its sockets."""
    peers, sockets = _peers(now, before), (now.sockets or {}).values()
    remote = [peer for peer in peers if not peer.local]
    return {
        "tcp_tx_bytes": sum(each.tx_bytes for each in sockets),
        "tcp_rx_bytes": sum(each.rx_bytes for each in sockets),
        "tcp_peers": tuple(peers[:_MAX_PEERS]),
        "tcp_tx_bytes_per_s": rounded(sum(peer.tx_bytes_per_s or 0.0 for peer in peers)) if before else None,
        "tcp_rx_bytes_per_s": rounded(sum(peer.rx_bytes_per_s or 0.0 for peer in peers)) if before else None,
        "remote_tcp_tx_bytes_per_s": rounded(sum(peer.tx_bytes_per_s or 0.0 for peer in remote)) if before else None,
        "remote_tcp_rx_bytes_per_s": rounded(sum(peer.rx_bytes_per_s or 0.0 for peer in remote)) if before else None,
    }


def _peers(now: ConnectionReading, before: ConnectionReading | None) -> list[TcpPeer]:
    """Return the addresses that the sockets connect to, busiest first."""
    by_address: defaultdict[str, dict[int, TcpSocket]] = defaultdict(dict)
    for inode, socket in (now.sockets or {}).items():
        by_address[socket.peer][inode] = socket

    def rate(sockets: dict[int, TcpSocket], counter: Callable[[TcpSocket], int | None]) -> float | None:
        if before is None or any(counter(socket) is None for socket in sockets.values()):
            return None
        moved = 0
        for inode, socket in sockets.items():
            # An old socket that has only now been matched to this process would show as a spike.
            earlier = 0 if inode in now.opened else counter((before.sockets or {}).get(inode, socket))
            moved += max((counter(socket) or 0) - (earlier or 0), 0)
        return rounded(moved / (now.read_at - before.read_at))

    peers = [
        TcpPeer(
            address=address,
            local=any(socket.local for socket in sockets.values()),
            connections=len(sockets),
            tx_bytes_per_s=rate(sockets, lambda socket: socket.tx_bytes),
            rx_bytes_per_s=rate(sockets, lambda socket: socket.rx_bytes),
            resent_bytes_per_s=rate(sockets, lambda socket: socket.resent_bytes),
            round_trip_s=max(socket.round_trip_s for socket in sockets.values()) or None,
        )
        for address, sockets in by_address.items()
    ]
    return sorted(peers, key=lambda peer: (-(peer.tx_bytes_per_s or 0) - (peer.rx_bytes_per_s or 0), peer.address))


# By whether there is an earlier reading, and so a rate.
_WITHOUT_SOCKETS = {
    False: _figures(ConnectionReading(), None),
    True: _figures(ConnectionReading(), ConnectionReading()),
}
