"""The process that loads NVML. Its main thread only reads requests, so it can exit while any call hangs."""

import contextlib
import faulthandler
import os
import queue
import resource
import threading

import msgspec

from mltop.collectors.nvml import calls
from mltop.collectors.nvml.calls import CallError, Code
from mltop.collectors.nvml.device import watch
from mltop.collectors.nvml.protocol import MAX_MESSAGE_BYTES, Reply, Request, Started, StartFailed
from mltop.model.readings import Gap

_SOCKET_FD = 0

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


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    # The parent reads stderr only after a crash, so a talkative library must not be able to fill it.
    crash_fd = os.dup(2)
    os.dup2(1, 2)
    faulthandler.enable(crash_fd, all_threads=False)

    def exit_with_error(failure: threading.ExceptHookArgs) -> None:
        try:
            os.write(crash_fd, f"{failure.exc_value!r}\n".encode(errors="replace"))
        finally:
            os._exit(1)

    threading.excepthook = exit_with_error
    inboxes: list[queue.SimpleQueue[None]] = []
    threading.Thread(target=_start, args=(inboxes,), daemon=True).start()
    with contextlib.suppress(ConnectionResetError):  # the parent left with a reply unread
        while message := os.read(_SOCKET_FD, MAX_MESSAGE_BYTES):
            request = msgspec.json.decode(message, type=Request)
            calls.avoid(request.avoid)
            for index in request.indices:
                inboxes[index].put(None)
    # An orderly exit would run the library's own handlers, which wait for any call that hangs.
    os._exit(0)


def _start(inboxes: list[queue.SimpleQueue[None]]) -> None:
    """Initialize NVML, and give each GPU a thread and an inbox for its requests."""
    try:
        gpu_count = calls.start()
    except CallError as error:
        other = Gap("failed", f"NVML failed to start ({error}). See whether `nvidia-smi` works.")
        _send(StartFailed(_START_FAILURES.get(error.code, other)))
        os._exit(0)
    for index in range(gpu_count):
        inboxes.append(queue.SimpleQueue())
        threading.Thread(target=watch, args=(index, inboxes[index], _send), daemon=True).start()
    _send(Started(gpu_count))


def _send(reply: Reply) -> None:
    os.write(_SOCKET_FD, msgspec.json.encode(reply))
