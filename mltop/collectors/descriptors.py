"""The file descriptors that a process has open."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mltop.collectors.sysfs import read_text

_SOCKET, _VERBS = "socket:[", "/dev/infiniband/uverbs"


class Descriptors(NamedTuple):
    socket_inodes: frozenset[int]
    rdma_devices: tuple[str, ...]


def held_by(pid: int) -> Iterator[tuple[int, str]]:
    """Yield each descriptor's number and target. Only the links are read, so no file is touched. Raises OSError."""
    folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                yield int(name), os.readlink(name, dir_fd=folder)
    finally:
        os.close(folder)


def read_descriptors(pid: int, sysfs: Path) -> Descriptors:
    """Return the sockets and RDMA devices that a process has open. Raises OSError."""
    targets = {target for _, target in held_by(pid)}
    verbs = (os.path.basename(target) for target in targets if target.startswith(_VERBS))
    devices = {read_text(sysfs / "class/infiniband_verbs" / name / "ibdev") for name in verbs}
    return Descriptors(
        frozenset(int(target[len(_SOCKET) : -1]) for target in targets if target.startswith(_SOCKET)),
        tuple(sorted(filter(None, devices))),
    )
