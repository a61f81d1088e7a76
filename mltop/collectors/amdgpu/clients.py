"""Merges the processes that KFD and fdinfo list for a GPU."""

from collections.abc import Collection, Mapping

from mltop.collectors.amdgpu import fdinfo, kfd
from mltop.model.readings import GpuClient

# ROCm opens every GPU, which costs a few page tables on each.
_ROCM_IDLE_BYTES = 16 * 2**20


def join_clients(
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
