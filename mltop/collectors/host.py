"""The host's CPUs and memory."""

import psutil

from mltop.model.readings import HostReading


def read_host() -> HostReading:
    times, memory = psutil.cpu_times(), psutil.virtual_memory()
    total = sum(times) - times.guest - times.guest_nice  # the kernel counts guest time under `user` as well
    return HostReading(
        cpu_busy_s=total - times.idle - times.iowait,
        cpu_total_s=total,
        cpu_count=psutil.cpu_count(),
        memory_used_bytes=memory.total - memory.available,
        memory_total_bytes=memory.total,
    )
