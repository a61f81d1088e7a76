"""The process that loads NVML. Its main thread only reads requests, so it can exit while any call hangs."""

import ctypes
import faulthandler
import os
import queue
import resource
import signal
import sys
import threading

import msgspec

from mltop.collectors.nvml import calls
from mltop.collectors.nvml.calls import CallError, Code
from mltop.collectors.nvml.device import Device
from mltop.collectors.nvml.protocol import Identified, Reply, Request, Started, StartFailed
from mltop.model.readings import Gap

_PR_SET_PDEATHSIG = 1

_START_FAILURES: dict[int, Gap] = {
    Code.LIBRARY_NOT_FOUND: Gap(
        "unavailable",
        "NVIDIA's library libnvidia-ml.so.1 was not found. "
        "If there is an NVIDIA GPU, install its driver, or start the container with `--gpus all`.",
    ),
    Code.DRIVER_NOT_LOADED: Gap(
        "unavailable", "NVIDIA's kernel driver is not loaded. If there is an NVIDIA GPU, run `sudo modprobe nvidia`."
    ),
    Code.LIB_RM_VERSION_MISMATCH: Gap(
        "failed", "NVIDIA's library and kernel driver have a version mismatch. Reboot to finish the driver upgrade."
    ),
    Code.NO_PERMISSION: Gap(
        "denied", "This user has no permission to use the NVIDIA driver. Join the group that owns /dev/nvidiactl."
    ),
    Code.UNKNOWN: Gap(
        "failed",
        "NVML failed to start with an unknown error. "
        "Restart the container if this is one, since `systemctl daemon-reload` on the host cuts it off from its GPUs.",
    ),
}


class _Server:
    def __init__(self, reply_fd: int) -> None:
        self._replies = os.fdopen(reply_fd, "wb")
        self._sending = threading.Lock()
        self._inboxes: list[queue.SimpleQueue[None]] = []

    def serve(self) -> None:
        threading.Thread(target=self._start, daemon=True).start()
        for line in sys.stdin.buffer:
            request = msgspec.json.decode(line, type=Request)
            calls.avoid(request.avoid)
            for index in request.indices:
                self._inboxes[index].put(None)

    def _start(self) -> None:
        try:
            gpu_count = calls.start()
        except CallError as error:
            other = Gap("failed", f"NVML failed to start ({error}). See whether `nvidia-smi` works.")
            self._send(StartFailed(_START_FAILURES.get(error.code, other)))
            os._exit(0)
        self._inboxes = [queue.SimpleQueue() for _ in range(gpu_count)]
        for index in range(gpu_count):
            threading.Thread(target=self._watch, args=(index,), daemon=True).start()
        self._send(Started(gpu_count))

    def _watch(self, index: int) -> None:
        device = Device(index, on_identity=lambda gpu: self._send(Identified(gpu)))
        while True:
            self._inboxes[index].get()
            self._send(device.read())

    def _send(self, reply: Reply) -> None:
        line = msgspec.json.encode(reply) + b"\n"
        with self._sending:
            self._replies.write(line)
            self._replies.flush()


def main(reply_fd: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    # The parent drains stderr only while it reads, so a talkative library must not be able to fill it.
    crash_fd = os.dup(2)
    os.dup2(1, 2)
    faulthandler.enable(crash_fd, all_threads=False)

    def exit_with_error(failure: threading.ExceptHookArgs) -> None:
        try:
            os.write(crash_fd, f"{failure.exc_value!r}\n".encode(errors="replace"))
        finally:
            os._exit(1)

    threading.excepthook = exit_with_error
    _Server(reply_fd).serve()
    # An orderly exit would run the library's own handlers, which wait for any call that hangs.
    os._exit(0)
