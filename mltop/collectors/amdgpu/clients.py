"""One list of a GPU's processes, from KFD's and fdinfo's."""

from collections.abc import Collection, Mapping

from mltop.collectors.amdgpu import fdinfo, kfd
from mltop.model.readings import GpuClient

# ROCm opens every GPU, which costs a few page tables on each.
_ROCM_IDLE_BYTES = 16 * 2**20


def join_clients(
    compute: Mapping[int, kfd.Use],
    occupancy_pct: Mapping[int, float],
    graphics: Mapping[int, fdinfo.Use],
    kfd_pids: Collection[int],
    unified: bool,
) -> tuple[GpuClient, ...]:
    """ROCm's work is missing from fdinfo's engine counters, and its memory is in both lists."""
    clients = {
        pid: GpuClient(
            pid=pid,
            kinds=("compute", "graphics") if pid in graphics and graphics[pid].worked else ("compute",),
            memory_bytes=use.memory_bytes,
            occupancy_pct=occupancy_pct.get(pid),
        )
        for pid, use in compute.items()
    }
    for pid in graphics.keys() - compute.keys():
        use = graphics[pid]
        memory = use.vram_bytes
        if unified and memory is not None:
            memory += use.gtt_bytes or 0
        if use.rocm and pid not in kfd_pids and not use.worked:
            # In a container, KFD knows the process by another PID.
            if memory and memory > _ROCM_IDLE_BYTES:
                clients[pid] = GpuClient(pid=pid, memory_bytes=memory)
        elif use.worked or (memory and not use.rocm):
            clients[pid] = GpuClient(pid=pid, kinds=("graphics",), memory_bytes=memory, sm_util_pct=use.busy_pct)
    return tuple(clients[pid] for pid in sorted(clients))
