"""The sockets and RDMA devices that a process has open."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from mltop.collectors.sysfs import read_text

_SOCKET, _VERBS = "socket:[", "/dev/infiniband/uverbs"


class Descriptors(NamedTuple):
    socket_inodes: frozenset[int]
    rdma_devices: tuple[str, ...]


def read_descriptors(pid: int, sysfs: Path) -> Descriptors:
    """Raises OSError. Only the links are read, so no file of the process is touched."""
    folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
    targets = set()
    try:
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                targets.add(os.readlink(name, dir_fd=folder))
    finally:
        os.close(folder)
    verbs = (os.path.basename(target) for target in targets if target.startswith(_VERBS))
    devices = {read_text(sysfs / "class/infiniband_verbs" / name / "ibdev") for name in verbs}
    return Descriptors(
        frozenset(int(target[len(_SOCKET) : -1]) for target in targets if target.startswith(_SOCKET)),
        tuple(sorted(filter(None, devices))),
    )
