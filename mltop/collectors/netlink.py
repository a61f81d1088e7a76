"""A minimal netlink client. A library for it would take longer to import than mltop takes to start."""

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator

_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_REQUEST, _DUMP = 0x1, 0x300
_ERROR, _DONE = 2, 3
_TYPE_MASK = 0x3FFF
_TIMEOUT_S = 5
_DATAGRAM_BYTES = 65536  # the kernel fills at most 32 KiB


def connect(protocol: int) -> socket.socket:
    """Return a netlink socket, which belongs to the network namespace of the calling thread."""
    kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    kernel.settimeout(_TIMEOUT_S)
    return kernel


def ask(kernel: socket.socket, kind: int, request: bytes, *, dump: bool = True) -> Iterator[bytes]:
    """Send a request, and yield the body of each reply. Raises OSError."""
    flags = _REQUEST | _DUMP if dump else _REQUEST
    kernel.send(_HEADER.pack(_HEADER.size + len(request), kind, flags, 1, 0) + request)
    while True:
        for reply_kind, body in _replies(kernel.recv(_DATAGRAM_BYTES)):
            if reply_kind in (_ERROR, _DONE):
                if (code := -int.from_bytes(body[:4], sys.byteorder, signed=True)) > 0:
                    raise OSError(code, os.strerror(code))
                return
            yield body
        if not dump:
            return


def _replies(datagram: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(datagram) or not at:
        length, kind, *_ = _HEADER.unpack_from(datagram, at) if at + _HEADER.size <= len(datagram) else (0, 0)
        if not _HEADER.size <= length <= len(datagram) - at:
            raise OSError(errno.EBADMSG, "the kernel's reply is cut off")
        yield kind, datagram[at + _HEADER.size : at + length]
        at += _aligned(length)


def attributes(body: bytes, at: int = 0) -> Iterator[tuple[int, bytes]]:
    while at + _ATTRIBUTE.size <= len(body):
        length, kind = _ATTRIBUTE.unpack_from(body, at)
        yield kind & _TYPE_MASK, body[at + _ATTRIBUTE.size : at + length]
        at += _aligned(max(length, _ATTRIBUTE.size))


def number_attribute(kind: int, value: int) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + 4, kind) + struct.pack("=I", value)


def _aligned(length: int) -> int:
    return (length + 3) & ~3
