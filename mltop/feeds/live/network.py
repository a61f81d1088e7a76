"""Reads the sources of the network, each behind its own poller."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors.netdev import SURVEY_INTERVAL_S, NetdevCollector
from mltop.collectors.rdma.collector import HEALTH_INTERVAL_S, RdmaCollector
from mltop.collectors.rdma.users import RdmaUserCollector
from mltop.collectors.tcp.collector import NOT_LISTED, TcpCollector
from mltop.feeds.live.poller import Poller
from mltop.model.process import ProcessKey
from mltop.model.readings import ConnectionReading, Holders, LinkReading
from mltop.model.snapshot import Source

_LAST_HEALTH_AGE_S = 0.9


class Network:
    def __init__(self, sysfs: Path) -> None:
        self._rdma, self._netdev = RdmaCollector(sysfs), NetdevCollector(sysfs)
        self._users, self._tcp = RdmaUserCollector(sysfs), TcpCollector(sysfs)
        self._rdma_poller: Poller[tuple[LinkReading, ...]] = Poller("rdma")
        self._user_poller: Poller[dict[str, Holders]] = Poller("rdma_users")
        self._netdev_poller: Poller[tuple[LinkReading, ...]] = Poller("netdev")
        self._tcp_poller: Poller[dict[ProcessKey, ConnectionReading]] = Poller("tcp")

    @property
    def sources(self) -> tuple[Source, ...]:
        tcp = self._tcp_poller.status()
        if tcp.state == "ok" and any(each.detail == NOT_LISTED for each in self.connections.values()):
            tcp = replace(tcp, state="unavailable", detail=NOT_LISTED)
        return self._rdma_poller.status(), self._user_poller.status(), self._netdev_poller.status(), tcp

    @property
    def links(self) -> tuple[LinkReading, ...]:
        return (self._rdma_poller.latest or ()) + (self._netdev_poller.latest or ())

    @property
    def holders(self) -> dict[str, Holders]:
        return self._user_poller.latest or {}

    @property
    def connections(self) -> dict[ProcessKey, ConnectionReading]:
        return self._tcp_poller.latest or {}

    async def poll_links(self, timeout_s: float, *, last: bool) -> None:
        """The `last` read of a measurement takes the health counters too, so that their growth covers all of it."""
        await asyncio.gather(
            self._rdma_poller.poll(
                lambda: self._rdma.read(_LAST_HEALTH_AGE_S if last else HEALTH_INTERVAL_S), timeout_s
            ),
            self._netdev_poller.poll(
                lambda: self._netdev.read(_LAST_HEALTH_AGE_S if last else SURVEY_INTERVAL_S), timeout_s
            ),
            self._user_poller.poll(self._users.read, timeout_s),
        )

    async def poll_connections(self, processes: Collection[ProcessKey], timeout_s: float) -> None:
        await self._tcp_poller.poll(lambda: self._tcp.read(processes), timeout_s)

    def close(self) -> None:
        for poller in (self._rdma_poller, self._user_poller, self._netdev_poller, self._tcp_poller):
            poller.close()
