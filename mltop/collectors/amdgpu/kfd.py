"""ROCm's processes, from KFD (the kernel's compute driver) in `class/kfd`. It lists them by their PID on the host."""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from mltop.collectors.sysfs import list_names, parse_int, read_fields, read_int, sum_if_known

# Repartitioning an MI300 changes its nodes.
TOPOLOGY_INTERVAL_S = 10
# `cu_occupancy` is the state at one instant, which between two kernels is 0.
OCCUPANCY_WINDOW_S = 5


class Node(NamedTuple):
    """A GPU, or one partition of it."""

    gpu_id: int
    compute_units: int | None
    gfx_version: int | None  # 90010 is gfx90a


class Usage(NamedTuple):
    """One process's use of one physical GPU."""

    memory_bytes: int | None
    occupancy_files: tuple[str, ...]


class KfdGpu(NamedTuple):
    """One physical GPU as KFD sees it."""

    nodes: tuple[Node, ...]
    usages: dict[int, Usage]

    @property
    def architecture(self) -> str | None:
        version = self.nodes[0].gfx_version
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


class Kfd:
    def __init__(self, sysfs: Path) -> None:
        self._root = f"{sysfs}/class/kfd/kfd"
        self._nodes: dict[str, tuple[Node, ...]] = {}
        self._topology_of: tuple[set[str], list[str]] | None = None
        self._topology_at = -math.inf

    def read(self, addresses: Collection[str]) -> dict[str, KfdGpu]:
        """Return the GPUs by PCI address, without the cards whose processes KFD does not list."""
        layout = set(addresses), list_names(f"{self._root}/topology/nodes")
        if layout != self._topology_of or time.monotonic() - self._topology_at > TOPOLOGY_INTERVAL_S:
            self._topology_of, self._topology_at = layout, time.monotonic()
            self._nodes = self._read_topology(*layout)
        try:
            names = os.listdir(f"{self._root}/proc")
        except OSError:
            return {}
        cards = {address: KfdGpu(nodes, {}) for address, nodes in self._nodes.items()}
        for pid in filter(None, map(parse_int, names)):
            for address, usage in self._read_usages(f"{self._root}/proc/{pid}"):
                cards[address].usages[pid] = usage
        return cards

    def _read_topology(self, addresses: Collection[str], names: list[str]) -> dict[str, tuple[Node, ...]]:
        nodes: dict[str, tuple[Node, ...]] = {}
        for folder in (f"{self._root}/topology/nodes/{name}" for name in names):
            # These reads fail for a GPU outside the device cgroup.
            fields = read_fields(f"{folder}/properties", " ")
            properties = {key: number for key, text in fields.items() if (number := parse_int(text)) is not None}
            gpu_id = read_int(f"{folder}/gpu_id")
            if not gpu_id or not properties.get("simd_count") or "location_id" not in properties:
                continue
            bus, slot = divmod(properties["location_id"], 256)
            device = f"{properties.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}"
            # A partition has its number where the PCI function would be.
            if address := next(
                (candidate for candidate in (f"{device}.{slot & 7}", f"{device}.0") if candidate in addresses), None
            ):
                units = properties["simd_count"] // properties["simd_per_cu"] if properties.get("simd_per_cu") else None
                nodes[address] = (*nodes.get(address, ()), Node(gpu_id, units, properties.get("gfx_target_version")))
        return nodes

    def _read_usages(self, folder: str) -> Iterator[tuple[str, Usage]]:
        """Yield the GPUs on which a process has memory or a queue. It has files for every GPU that it may use."""
        queued = {read_int(f"{folder}/queues/{name}/gpuid") for name in list_names(f"{folder}/queues")}
        for address, nodes in self._nodes.items():
            sizes = {node.gpu_id: read_int(f"{folder}/vram_{node.gpu_id}") for node in nodes}
            if used := {gpu_id: size for gpu_id, size in sizes.items() if size or gpu_id in queued}:
                memory = sum_if_known(used.values())
                yield address, Usage(memory, tuple(f"{folder}/stats_{gpu_id}/cu_occupancy" for gpu_id in used))


class Occupancy:
    """Waves in flight, as a share of what one physical GPU holds. Only gfx9 (Vega and Instinct) counts them."""

    def __init__(self) -> None:
        self._samples: defaultdict[int, deque[tuple[float, float]]] = defaultdict(deque)

    def read(self, kfd_gpu: KfdGpu) -> tuple[float | None, dict[int, float]]:
        """Return the GPU's occupancy in percent, and each process's by PID."""
        now, sizes = time.monotonic(), [node.compute_units for node in kfd_gpu.nodes]
        units = sum(filter(None, sizes)) if all(sizes) else 0
        shares = {}
        for pid, usage in kfd_gpu.usages.items():
            busy_units = sum_if_known([read_int(file) for file in usage.occupancy_files])
            if units and busy_units is not None:
                samples = self._samples[pid]
                samples.append((now, min(100 * busy_units / units, 100)))
                while now - samples[0][0] >= OCCUPANCY_WINDOW_S:
                    samples.popleft()
                shares[pid] = fmean(share for _, share in samples)
        for pid in self._samples.keys() - kfd_gpu.usages.keys():
            del self._samples[pid]
        # An idle GPU has no file to read, so the architecture decides between 0 and unknown.
        known = shares.keys() == kfd_gpu.usages.keys() if kfd_gpu.usages else _counts_waves(kfd_gpu)
        total = round(min(sum(shares.values()), 100.0), 1) if known else None
        return total, {pid: round(share, 1) for pid, share in shares.items()}


def _counts_waves(kfd_gpu: KfdGpu) -> bool:
    return all((node.gfx_version or 0) // 10000 == 9 for node in kfd_gpu.nodes)
