"""Reads each card on a thread of its own, since a read waits for firmware that can hang."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mltop.collectors.amdgpu import fdinfo, kfd
from mltop.collectors.amdgpu.devices import Device, Fields, find_cards
from mltop.collectors.sysfs import read_text
from mltop.model.gpu import Gpu
from mltop.model.readings import GpuClient, GpuReading, SourceError

ANSWER_TIMEOUT_S = 0.8
# ROCm opens every GPU, which costs a few page tables on each.
_ROCM_IDLE_BYTES = 16 * 2**20

_NO_ACTIVITY = "AMD's kernel files have no SM, tensor or DRAM activity."
_NOT_IN_KFD = (
    "KFD does not list its ROCm processes here. In a container, pass in /dev/kfd and the GPU's /dev/dri device."
)
_LOAD_IT = "If there is an AMD GPU, run `sudo modprobe amdgpu`, or name the host's /sys with --sysfs."
_GONE = "The amdgpu driver no longer lists it. See: dmesg | grep amdgpu"
_STALLED = "Its driver does not answer. It is read again as soon as it does."


class AmdgpuCollector:
    def __init__(self, sysfs: Path, proc: Path = Path("/proc")) -> None:
        self._sysfs, self._proc = sysfs, proc
        self._cards: dict[str, _Card] = {}
        self._kfd = kfd.Kfd(sysfs)
        self._drm = fdinfo.DrmClients(proc)

    def read(self) -> tuple[GpuReading, ...]:
        folders = find_cards(self._sysfs)
        if not folders and not self._cards:
            raise SourceError("unavailable", f"No card of the amdgpu driver in {self._sysfs}/class/drm. {_LOAD_IT}")
        for address, folder in folders.items():
            if address not in self._cards or self._cards[address].device.folder != folder:
                self._cards[address] = _Card(Device(folder))
        kfd_gpus = self._kfd.read(folders)
        deadline = time.monotonic() + ANSWER_TIMEOUT_S
        threads = [self._cards[address].start_read(kfd_gpus.get(address)) for address in folders]
        for thread in filter(None, threads):
            thread.join(max(deadline - time.monotonic(), 0))
        graphics = self._drm.read()

        kfd_pids = {pid for card in kfd_gpus.values() for pid in card.usages}
        # Virtual functions of one card can share its id, which then identifies none of them.
        uuids = Counter(card.device.uuid for card in self._cards.values())
        # Only the out-of-tree module has a version of its own.
        version = read_text(self._sysfs / "module/amdgpu/version") or read_text(self._proc / "sys/kernel/osrelease")
        readings = []
        for index, address in enumerate(sorted(self._cards, key=lambda address: (len(address), address))):
            card, kfd_gpu = self._cards[address], kfd_gpus.get(address)
            latest = card.latest() if address in folders else _CardReading({"state": "lost", "detail": _GONE}, {}, None)
            gpu = Gpu(
                index=index,
                uuid=card.device.uuid if uuids[card.device.uuid] == 1 else None,
                name=card.name,
                vendor="amd",
                pci_bus_id=address,
                driver_version=version,
                activity_detail=_NO_ACTIVITY,
                **latest.fields,
            )
            usages = kfd_gpu.usages if kfd_gpu else {}
            drm_usages = graphics.get(address, {})
            clients = _join_clients(usages, latest.occupancy_pct, drm_usages, kfd_pids, gpu.memory_unified)
            if kfd_gpu is None:
                gpu = replace(gpu, detail=gpu.detail or _NOT_IN_KFD)
            listed = clients if kfd_gpu or clients else None  # without KFD, an empty list proves nothing
            readings.append(GpuReading(gpu=gpu, read_at=latest.read_at, clients=listed))
        return tuple(readings)


class _CardReading(NamedTuple):
    fields: Fields
    occupancy_pct: dict[int, float]
    read_at: float | None


class _Card:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._architecture: str | None = None
        self._occupancy = kfd.Occupancy()
        self._latest = _CardReading({}, {}, None)
        self._thread: threading.Thread | None = None

    @property
    def name(self) -> str:
        """The product name, or the PCI id and architecture: most Radeon cards report no name."""
        model = f"AMD GPU {self.device.pci_id}".strip()
        return self.device.product or (f"{model} ({self._architecture})" if self._architecture else model)

    def start_read(self, kfd_gpu: kfd.KfdGpu | None) -> threading.Thread | None:
        """Start a read and return its thread, or None if the previous read is still stuck."""
        self._architecture = kfd_gpu.architecture if kfd_gpu else self._architecture
        if self._busy:
            return None
        self._thread = threading.Thread(target=self._read, args=(kfd_gpu,), name="amdgpu card", daemon=True)
        self._thread.start()
        return self._thread

    def latest(self) -> _CardReading:
        if self._busy:
            return self._latest._replace(fields=self._latest.fields | {"state": "stalled", "detail": _STALLED})
        return self._latest

    @property
    def _busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _read(self, kfd_gpu: kfd.KfdGpu | None) -> None:
        shares: dict[int, float] = {}
        try:
            fields = self.device.read()
            # Counting waves reads the GPU's registers.
            if kfd_gpu and fields.get("state") != "lost" and not self.device.asleep:
                total, shares = self._occupancy.read(kfd_gpu)
                fields |= {"sm_occupancy_pct": total, "activity_source": None if total is None else "kfd"}
        except Exception as error:
            fields = {"detail": f"Unexpected {error!a:.200}. Please report this, with the output of: mltop doctor"}
        self._latest = _CardReading(fields, shares, time.monotonic())


def _join_clients(
    compute: Mapping[int, kfd.Usage],
    occupancy_pct: Mapping[int, float],
    graphics: Mapping[int, fdinfo.Usage],
    kfd_pids: Collection[int],
    unified: bool,
) -> tuple[GpuClient, ...]:
    """Return a GPU's processes. fdinfo's engine counters miss ROCm's work, and both lists have its memory."""
    clients = {
        pid: GpuClient(
            pid=pid,
            kinds=("compute", "graphics") if pid in graphics and graphics[pid].used_engine else ("compute",),
            memory_bytes=usage.memory_bytes,
            occupancy_pct=occupancy_pct.get(pid),
        )
        for pid, usage in compute.items()
    }
    for pid in graphics.keys() - compute.keys():
        usage = graphics[pid]
        memory = usage.vram_bytes
        if unified and memory is not None:
            memory += usage.gtt_bytes or 0
        if usage.rocm and pid not in kfd_pids and not usage.used_engine:
            # In a container, KFD knows the process by another PID.
            if memory and memory > _ROCM_IDLE_BYTES:
                clients[pid] = GpuClient(pid=pid, memory_bytes=memory)
        elif usage.used_engine or (memory and not usage.rocm):
            clients[pid] = GpuClient(pid=pid, kinds=("graphics",), memory_bytes=memory, sm_util_pct=usage.busy_pct)
    return tuple(clients[pid] for pid in sorted(clients))
