"""Checks that a PID which a GPU driver lists is the process that has this PID here.

Many drivers list the host's PIDs, which inside a container can belong to an unrelated process.
"""

import os

from mltop.collectors.descriptors import held_by
from mltop.collectors.processes.tracked import TrackedProcess

_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost")
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel gives the first one a fixed inode number


class GpuPidCheck:
    def __init__(self) -> None:
        try:
            self._on_host = os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
        except OSError:  # a kernel without PID namespaces
            self._on_host = True
        self.begin_tick()

    def begin_tick(self) -> None:
        self._has_devices = any(map(os.path.exists, _CONTROL_NODES))

    def accepts(self, tracked: TrackedProcess) -> bool:
        # Without devices, no process can be expected to hold one, so the driver's list is all there is.
        if tracked.holds_gpu or not self._has_devices:
            return True
        try:
            tracked.holds_gpu = any(target.startswith(_DEVICES) for _, target in held_by(tracked.pid))
        except OSError:  # another user's process
            return self._on_host
        return tracked.holds_gpu
