"""Graphics, Vulkan and video processes, from /proc/PID/fdinfo. Other users' processes are hidden without root."""

import contextlib
import math
import os
import re
import time
from collections import Counter, defaultdict, deque
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mltop.collectors.sysfs import parse_int, read_fields, sum_if_known

# The search for descriptors is spread over as many reads as it takes, and then pauses. New processes go first.
LINKS_PER_READ = 5000
LINKS_PER_PROCESS = 2048
SEARCH_INTERVAL_S = 10

_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}
_SHADER_ENGINES = ("gfx", "compute")


class _Client(NamedTuple):
    """One open handle of a DRM device, which any number of descriptors and processes can share."""

    address: str
    id: str


class _Process(NamedTuple):
    parent: int | None
    rocm: bool
    descriptors: dict[_Client, str]


class Usage(NamedTuple):
    """One process's use of one GPU."""

    vram_bytes: int | None
    gtt_bytes: int | None
    busy_pct: float | None
    used_engine: bool  # has ever used an engine that these files count
    rocm: bool  # has /dev/kfd open


class _Sample(NamedTuple):
    at: float
    vram_bytes: int | None
    gtt_bytes: int | None
    used_engine: bool
    busy_ns: dict[str, float]


class DrmClients:
    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._pids: set[int] = set()
        self._unsearched: deque[int] = deque()
        self._searched_at = -math.inf
        self._processes: dict[int, _Process] = {}
        self._samples: dict[_Client, _Sample] = {}

    def read(self) -> dict[str, dict[int, Usage]]:
        """Return the usage by PCI address and PID."""
        self._search()
        pids_by_client = defaultdict(set)
        for pid, process in self._processes.items():
            for client in process.descriptors:
                pids_by_client[client].add(pid)
        before, self._samples = self._samples, {}
        owned = defaultdict(list)
        for client, pids in pids_by_client.items():
            # A forked child inherits its parent's client, and a compositor is handed its own by an older process.
            pid = max((pid for pid in pids if self._processes[pid].parent not in pids), default=min(pids))
            fields = self._read_fields(pid, self._processes[pid].descriptors[client])
            if _parse_client(fields) == client:
                self._samples[client] = _parse_sample(fields, before.get(client))
                owned[client.address, pid].append((before.get(client), self._samples[client]))
            else:
                self._unsearched.appendleft(pid)
        usages: dict[str, dict[int, Usage]] = defaultdict(dict)
        for (address, pid), pairs in owned.items():
            usages[address][pid] = _usage(pairs, self._processes[pid].rocm)
        return usages

    def _search(self) -> None:
        try:
            pids = {int(name) for name in os.listdir(self._proc) if name.isdecimal()}
        except OSError:
            pids = set()
        if not self._unsearched and time.monotonic() - self._searched_at > SEARCH_INTERVAL_S:
            self._unsearched.extend(sorted(pids))
            self._searched_at = math.inf
        else:
            self._unsearched.extendleft(sorted(pids - self._pids, reverse=True))
        self._pids = pids
        self._processes = {pid: process for pid, process in self._processes.items() if pid in pids}
        budget = LINKS_PER_READ
        while self._unsearched and budget > 0:
            budget -= 1 + self._search_process(self._unsearched.popleft())
        if not self._unsearched:
            self._searched_at = min(self._searched_at, time.monotonic())

    def _search_process(self, pid: int) -> int:
        """Find a process's DRM clients, and return the number of links read.

        A link is never followed: its file may be on a hung mount.
        """
        targets = {}
        with contextlib.suppress(OSError), os.scandir(f"{self._proc}/{pid}/fd") as entries:
            for entry in islice(entries, LINKS_PER_PROCESS):
                with contextlib.suppress(OSError):
                    targets[entry.name] = os.readlink(entry.path)
        descriptors = {
            client: name
            for name, target in targets.items()
            if target.startswith("/dev/dri/") and (client := _parse_client(self._read_fields(pid, name)))
        }
        self._processes.pop(pid, None)
        if descriptors:
            parent = parse_int(read_fields(f"{self._proc}/{pid}/status", ":").get("PPid"))
            self._processes[pid] = _Process(parent, "/dev/kfd" in targets.values(), descriptors)
        return len(targets)

    def _read_fields(self, pid: int, descriptor: str) -> dict[str, str]:
        return read_fields(f"{self._proc}/{pid}/fdinfo/{descriptor}", ":")


def _parse_client(fields: dict[str, str]) -> _Client | None:
    if fields.get("drm-driver") == "amdgpu" and "drm-pdev" in fields and "drm-client-id" in fields:
        return _Client(fields["drm-pdev"], fields["drm-client-id"])
    return None


def _parse_sample(fields: dict[str, str], before: _Sample | None) -> _Sample:
    totals = {key: parse_int(text.removesuffix(" ns")) for key, text in fields.items() if key.startswith("drm-engine-")}
    busy_ns = {}
    for engine in _SHADER_ENGINES:
        # An engine that was never used is left out, and a counter can briefly go backwards.
        if (total := totals.get(f"drm-engine-{engine}", 0)) is not None:
            ns_per_unit = total / (totals.get(f"drm-engine-capacity-{engine}") or 1)
            busy_ns[engine] = max(ns_per_unit, before.busy_ns.get(engine, 0) if before else 0)
    used_engine = any(total for key, total in totals.items() if "-capacity-" not in key)
    return _Sample(time.monotonic(), _size(fields, "vram"), _size(fields, "gtt"), used_engine, busy_ns)


def _size(fields: dict[str, str], pool: str) -> int | None:
    text = fields.get(f"drm-resident-{pool}") or fields.get(f"drm-memory-{pool}") or ""
    size = re.fullmatch(r"(\d{1,20}) ?(|KiB|MiB)", text)
    return int(size[1]) * _UNITS[size[2]] if size else None


def _usage(pairs: list[tuple[_Sample | None, _Sample]], rocm: bool) -> Usage:
    shares: Counter[str] = Counter()
    for before, now in pairs:
        if before and now.at > before.at and len(before.busy_ns) == len(now.busy_ns) == len(_SHADER_ENGINES):
            elapsed_ns = (now.at - before.at) * 1e9
            shares.update({engine: (ns - before.busy_ns[engine]) / elapsed_ns for engine, ns in now.busy_ns.items()})
    samples = [now for _, now in pairs]
    return Usage(
        vram_bytes=sum_if_known([sample.vram_bytes for sample in samples]),
        gtt_bytes=sum_if_known([sample.gtt_bytes for sample in samples]),
        busy_pct=round(min(100.0 * max(shares.values()), 100.0), 1) if shares else None,
        used_engine=any(sample.used_engine for sample in samples),
        rocm=rocm,
    )
