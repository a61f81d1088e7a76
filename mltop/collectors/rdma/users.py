"""Finds the processes and kernel modules that have each RDMA device open."""

import contextlib
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from mltop.collectors.descriptors import read_descriptors
from mltop.collectors.rdma import nldev
from mltop.collectors.sysfs import list_names, parse_int, read_fields, read_text
from mltop.model.link import LinkUser
from mltop.model.readings import Holders, SourceError

_INTERVAL_S = 2
_REST_PER_WORK = 200  # so that a host with very many descriptors costs half a percent of a core
# Drivers, and modules that claim every device when they load. IPoIB's traffic has counters of its own.
_IDLE_MODULES = re.compile(r"ib_(core|ipoib|srpt?)|\w+_ib|bnxt_re|[ei]rdma|efa|hfi1|qedr|rdma_rxe|siw|rds_rdma|smc")
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


class RdmaUserCollector:
    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._holders: dict[str, Holders] = {}
        self._due_at = -math.inf

    def read(self) -> dict[str, Holders]:
        """Return the users of each device, by device name."""
        if not (devices := list_names(self._sysfs / "class/infiniband")):
            raise SourceError("unavailable", "There is no RDMA device.")
        if (began := time.monotonic()) >= self._due_at:
            work_s = time.thread_time()
            holders = _ask_kernel()
            self._holders = holders if holders.keys() >= set(devices) else self._search(devices) | holders
            self._due_at = began + max(_INTERVAL_S, (time.thread_time() - work_s) * _REST_PER_WORK)
        return self._holders

    def _search(self, devices: list[str]) -> dict[str, Holders]:
        """Return the users found in /proc/PID/fd. Kernels before 4.17 and sandboxes do not answer over netlink."""
        users: defaultdict[str, list[LinkUser]] = defaultdict(list)
        complete = False
        with contextlib.suppress(OSError):
            complete = os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE and os.geteuid() == 0
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            try:
                for device in read_descriptors(pid, self._sysfs).rdma_devices:
                    users[device].append(_process(pid))
            except PermissionError:
                complete = False
            except OSError:
                continue  # it has just ended
        return {device: Holders(_sorted(users[device]), complete) for device in devices}


def _ask_kernel() -> dict[str, Holders]:
    try:
        owners = nldev.read_owners()
    except OSError:
        return {}
    return {
        device: Holders(
            _sorted(
                LinkUser(name=owner.module, kernel=True) if owner.module else _process(owner.thread_id)
                for owner in device_owners
                if not _IDLE_MODULES.fullmatch(owner.module or "")
            ),
            complete=True,
        )
        for device, device_owners in owners.items()
    }


def _process(thread_id: int | None) -> LinkUser:
    """Return the process of a thread. The kernel names the calling thread, which in NCCL is not the main one."""
    if thread_id is None:
        return LinkUser()
    pid = parse_int(read_fields(f"/proc/{thread_id}/status", ":").get("Tgid")) or thread_id
    return LinkUser(pid=pid, name=read_text(f"/proc/{pid}/comm"))


def _sorted(users: Iterable[LinkUser]) -> tuple[LinkUser, ...]:
    return tuple(sorted(set(users), key=lambda user: (user.pid or math.inf, user.name or "")))
