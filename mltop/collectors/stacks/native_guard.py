"""Runs the native sampler and sees to it that it never leaves the job frozen. A script, on the standard library alone.

The kernel releases the job when the sampler dies, so every doubt ends in SIGKILL. This is a process of its own, in a
session of its own, because mltop may be stopped or blocked on its terminal at any moment.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

MAX_PAUSE_S = 15
_POLL_S = 0.02
_WATCHDOG_S = 2
_START_AND_END_S = 30
_PR_SET_PDEATHSIG = 1
_BANNER = b"Sampling process"

_libc = ctypes.CDLL(None, use_errno=True)


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("number", ctypes.c_int), ("rest", ctypes.c_int * 16))


class _Watchdog:
    """A kernel timer that kills this process unless it is reset. SIGKILL also reaches a process that is stopped."""

    def __init__(self) -> None:
        self._library = _libc if hasattr(_libc, "timer_create") else ctypes.CDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = _SignalEvent(number=signal.SIGKILL)
        _check(self._library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)))

    def reset(self) -> None:
        _check(self._library.timer_settime(self._timer, 0, (ctypes.c_long * 4)(0, 0, _WATCHDOG_S, 0), None))


def read_status(pid: int) -> dict[str, str]:
    """Return the fields of /proc/PID/status, or none once the process is gone."""
    try:
        with open(f"/proc/{pid}/status", encoding="ascii", errors="replace") as file:
            return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    except OSError:
        return {}


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _die_with(parent: int) -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)))
    if os.getppid() != parent:
        os._exit(1)


def _watch(sampler: int, target: int, duration_s: float, watchdog: _Watchdog) -> dict[str, object]:
    launched = now = free_at = time.monotonic()
    started: float | None = None
    ending, paused_s, freeze_s = None, 0.0, 0.0
    while True:
        watchdog.reset()
        time.sleep(_POLL_S)
        before, now = now, time.monotonic()
        if change := os.waitid(os.P_PID, sampler, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
            ending = "suspended" if change.si_code == os.CLD_STOPPED else ending or "ended"
            break
        status = read_status(target)
        if status.get("TracerPid", "0") == "0":
            free_at = now
        else:
            paused_s, freeze_s = paused_s + now - before, max(freeze_s, now - free_at)
        if freeze_s > MAX_PAUSE_S or now > launched + duration_s + _START_AND_END_S:
            ending = "stuck"
            break
        if started is None:
            started = now if _BANNER in os.pread(sys.stdout.fileno(), 4096, 0) else None
        elif ending is None:
            # The time in which symbols load yields no samples, so it does not count.
            over = now > started + freeze_s + duration_s
            if ending := "job stopped" if status.get("State", "").startswith("T") else "done" if over else None:
                os.kill(sampler, signal.SIGINT)  # any other signal loses the samples
    return {"ending": ending, "start": started or now, "end": now, "paused_s": paused_s, "freeze_s": freeze_s}


def _main(parent: str, target: str, duration_s: str, output: str, *command: str) -> None:
    _die_with(int(parent))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was inherited as ignored, there would be nothing to wait for
    watchdog, guard = _Watchdog(), os.getpid()
    watchdog.reset()
    sampler = subprocess.Popen(
        command,
        stderr=subprocess.STDOUT,
        pass_fds=[int(output)],
        env={},
        start_new_session=True,
        preexec_fn=lambda: _die_with(guard),
    )
    try:
        report = _watch(sampler.pid, int(target), float(duration_s), watchdog)
    finally:
        sampler.kill()
    print(json.dumps(report | {"status": sampler.wait()}), file=sys.stderr)


if __name__ == "__main__":
    _main(*sys.argv[1:])
