"""The RDMA subsystem's netlink interface, which needs no privileges. Every function raises OSError."""

import errno
import socket
import sys
from collections.abc import Iterator
from typing import NamedTuple

from mltop.collectors import netlink

_PROTOCOL, _CLIENT = 20, 5 << 10
_GET_DEVICES, _GET_DOMAINS, _GET_STATISTICS = _CLIENT + 1, _CLIENT + 14, _CLIENT + 17
_DEVICE_INDEX, _DEVICE_NAME, _PORT = 1, 2, 3
_THREAD, _MODULE, _DOMAINS = 28, 29, 46
_COUNTERS, _COUNTER_NAME, _COUNTER_VALUE = 80, 82, 83


class DomainOwner(NamedTuple):
    """The owner of a protection domain. Both fields are None for a thread that has ended or is in another namespace."""

    thread_id: int | None
    module: str | None


def read_owners() -> dict[str, set[DomainOwner]]:
    """Return the owners of each device's protection domains. Whoever moves data over a device needs one.

    Queue pairs would tell the port too, but listing them costs a firmware command for each of thousands.
    """
    with netlink.connect(_PROTOCOL) as kernel:
        return {name: set(_owners(kernel, index)) for name, index in _devices(kernel).items()}


def read_counters(device: str, port: int) -> dict[str, int]:
    """Return the counters of `hw_counters/`. A network namespace hides that folder, but not this interface."""
    with netlink.connect(_PROTOCOL) as kernel:
        if (index := _devices(kernel).get(device)) is None:
            raise OSError(errno.ENODEV, "no such device")
        request = netlink.number_attribute(_DEVICE_INDEX, index) + netlink.number_attribute(_PORT, port)
        replies = netlink.ask(kernel, _GET_STATISTICS, request, dump=False)
        entries = (entry for reply in replies for entry in _table(reply, _COUNTERS))
        return {_text(entry[_COUNTER_NAME]): _number(entry[_COUNTER_VALUE]) for entry in entries}


def _devices(kernel: socket.socket) -> dict[str, int]:
    found = (dict(netlink.attributes(reply)) for reply in netlink.ask(kernel, _GET_DEVICES, b""))
    return {_text(device[_DEVICE_NAME]): _number(device[_DEVICE_INDEX]) for device in found}


def _owners(kernel: socket.socket, index: int) -> Iterator[DomainOwner]:
    for reply in netlink.ask(kernel, _GET_DOMAINS, netlink.number_attribute(_DEVICE_INDEX, index)):
        for entry in _table(reply, _DOMAINS):
            yield DomainOwner(_number(entry.get(_THREAD, b"")) or None, _text(entry.get(_MODULE, b"")) or None)


def _table(reply: bytes, kind: int) -> Iterator[dict[int, bytes]]:
    for _, entry in netlink.attributes(dict(netlink.attributes(reply)).get(kind, b"")):
        yield dict(netlink.attributes(entry))


def _text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="replace")


def _number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)
