"""Matches the kernel's sockets to the processes that hold them."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors.cpu_clock import CpuClock
from mltop.collectors.descriptors import Descriptors, read_descriptors
from mltop.collectors.tcp.diag import read_sockets
from mltop.model.process import ProcessKey
from mltop.model.readings import ConnectionReading, TcpSocket

_RESCAN_S, _MOST_LOOKED_AT = 10, 16
_REST_PER_WORK = 100  # where sockets come and go all the time, matching them still costs at most 1% of a core
NOT_LISTED = "The kernel does not list TCP sockets. An admin can run: modprobe tcp_diag"
_OTHER_USER = "Only its owner and root may see its connections. Run mltop with sudo."
_OTHER_NAMESPACE = "It has a network namespace of its own. Run mltop with sudo on the host, or inside its container."


class _Holder:
    """One process's network namespace and descriptors. Neither can change while it sleeps."""

    def __init__(self, key: ProcessKey) -> None:
        self.key, self._clock = key, CpuClock(key[0])
        self.namespace: int | None = None
        self.descriptors: Descriptors | None = None
        self.denied = False
        self.outdated = True  # it has run since its descriptors were read

    @property
    def has_sockets(self) -> bool:
        return bool(self.descriptors and self.descriptors.socket_inodes)

    def locate(self) -> None:
        if self._clock.has_run() or self.namespace is None:
            self.outdated = True
            try:
                self.namespace = os.stat(f"/proc/{self.key[0]}/ns/net").st_ino
            except OSError as error:  # if not denied, it has just ended
                self.namespace, self.denied = None, isinstance(error, PermissionError)

    def read_descriptors(self, sysfs: Path) -> None:
        try:
            self.descriptors, self.outdated = read_descriptors(self.key[0], sysfs), False
        except OSError as error:
            self.descriptors, self.denied = None, isinstance(error, PermissionError)


class TcpCollector:
    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._holders: dict[ProcessKey, _Holder] = {}
        self._namespaces: dict[int, _Namespace] = {}

    def read(self, processes: Collection[ProcessKey]) -> dict[ProcessKey, ConnectionReading]:
        if self._holders.keys() != set(processes):
            # Forked workers inherit their parent's sockets, so a socket goes to its oldest holder.
            by_start = sorted(processes, key=lambda key: (key[1], key[0]))
            self._holders = {key: self._holders.get(key) or _Holder(key) for key in by_start}
        members: defaultdict[int, list[_Holder]] = defaultdict(list)
        for holder in self._holders.values():
            holder.locate()
            if holder.namespace is not None:
                members[holder.namespace].append(holder)
        own = os.stat("/proc/self/ns/net").st_ino
        self._namespaces = {
            inode: self._namespaces.get(inode) or _Namespace(self._sysfs, inode == own) for inode in members
        }
        readings: dict[ProcessKey, ConnectionReading] = {}
        for number, namespace in self._namespaces.items():
            readings |= namespace.read(members[number])
        denied = (key for key, holder in self._holders.items() if holder.denied and key not in readings)
        return readings | dict.fromkeys(denied, ConnectionReading(detail=_OTHER_USER))


class _Namespace:
    def __init__(self, sysfs: Path, own: bool) -> None:
        self._sysfs, self._own = sysfs, own
        self._previous: Collection[int] | None = None
        self._matched: Collection[int] = ()
        self._matched_at = self._not_before = -math.inf

    def read(self, members: list[_Holder]) -> dict[ProcessKey, ConnectionReading]:
        sockets, opened, detail = dict[int, TcpSocket](), frozenset[int](), None
        # The kernel walks its whole table for the list, which takes milliseconds even if that is empty.
        if self._previous is None or self._may_hold_sockets(members):
            try:
                sockets = read_sockets(None if self._own else members[0].key[0])
            except OSError as error:
                detail = _OTHER_NAMESPACE if isinstance(error, PermissionError) and not self._own else NOT_LISTED
            opened = opened if self._previous is None else frozenset(sockets).difference(self._previous)
            self._previous = None if detail else frozenset(sockets)
        empty = ConnectionReading(
            read_at=time.monotonic(), sockets=None if detail else {}, rdma_devices=(), detail=detail
        )
        self._match(members, frozenset(sockets))
        readings = {}
        for each in members:
            if not (held := each.descriptors):
                continue
            readings[each.key] = empty
            if held.socket_inodes or held.rdma_devices:
                own = {inode: sockets.pop(inode) for inode in held.socket_inodes if inode in sockets}
                listeners = [own.pop(inode) for inode in list(own) if own[inode].listens]
                readings[each.key] = replace(
                    empty,
                    sockets=None if detail else own,
                    opened=opened.intersection(own),
                    listening_ports=tuple(sorted({each.own_port for each in listeners})),
                    rdma_devices=held.rdma_devices,
                )
        return readings

    def _may_hold_sockets(self, members: list[_Holder]) -> bool:
        """Return False if none has a socket of any kind. Where only a few have run, it is cheaper to look at those."""
        outdated = [each for each in members if each.outdated]
        if len(outdated) > _MOST_LOOKED_AT or any(each.has_sockets for each in members):
            return True
        for each in outdated:
            each.read_descriptors(self._sysfs)
        return any(each.has_sockets for each in outdated)

    def _match(self, members: list[_Holder], inodes: frozenset[int]) -> None:
        """Find each process's sockets. That is costly, so it is redone only for new sockets or after `_RESCAN_S`."""
        now, work_s = time.monotonic(), time.thread_time()
        rescan = now >= self._not_before and (now - self._matched_at > _RESCAN_S or not inodes.issubset(self._matched))
        for each in members:
            if each.outdated and (rescan or not each.descriptors):
                each.read_descriptors(self._sysfs)
        if rescan:
            self._matched, self._matched_at = inodes, now
            self._not_before = now + (time.thread_time() - work_s) * _REST_PER_WORK
