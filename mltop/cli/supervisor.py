"""The process that a shell waits for under `mltop watch -- COMMAND`: the parent of the job, and of its watcher.

It only passes on signals and the exit status, so that nothing that befalls the watcher reaches the job or its script.
"""

import contextlib
import functools
import gc
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NoReturn

from mltop.cli.printing import warn
from mltop.cli.run import CANNOT_RUN, become
from mltop.feeds.live.command import Command, find_outputs

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG", "XCPU", "VTALRM", "PROF", "IO", "PWR")
PASSED_ON = {*(signal.Signals[f"SIG{name}"] for name in _NAMES), *range(signal.SIGRTMIN, signal.SIGRTMAX)}
_SPREAD_S = 0.2  # Slurm signals a step's processes one after the other
_WITNESS_S, _WATCHER_S = 2, 20


def supervise(arguments: tuple[str, ...], watch: Callable[[Command], object]) -> NoReturn:
    """Run the command, and `watch` in a process of its own. Then end as the command did."""
    gc.freeze()  # or else the collector would write to every page that the children share
    outputs, errors = find_outputs(), None
    with contextlib.suppress(OSError):
        errors = tempfile.mkdtemp(prefix="mltop-")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status is kept

    def start_job() -> None:
        for number, handler in ((signal.SIGCHLD, on_child), (signal.SIGINT, signal.getsignal(signal.SIGINT))):
            signal.signal(number, signal.SIG_IGN if handler == signal.SIG_IGN else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        become(arguments, {b"MLTOP_ERRORS": os.fsencode(errors)} if errors else {})

    def start_watcher(job: int) -> None:
        os.setsid()
        os.close(tell)
        _close_inherited()
        os.read(started, 1)  # until its exec, the job looks like mltop
        watch(Command(arguments, job, outputs, errors, news))
        shutil.rmtree(errors or "", ignore_errors=True)  # in case the supervisor has been killed

    started, starting = os.pipe()
    if not (job := _fork(start_job)):
        warn("cannot start another process")
        os._exit(CANNOT_RUN)
    os.close(starting)
    news, tell = os.pipe()
    os.set_blocking(tell, False)
    watcher = _fork(functools.partial(start_watcher, job))
    if not watcher:
        warn("cannot start the watcher. The job goes on.")
    _close_inherited(but_for=tell)
    status = _Supervisor(job, watcher, tell).wait()
    if errors:
        shutil.rmtree(errors, ignore_errors=True)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (1, 1) if resource.getrlimit(resource.RLIMIT_CORE)[1] else (0, 0))
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(128 - status if status < 0 else status)  # a container's first process survives its own signal


class _Supervisor:
    def __init__(self, job: int, watcher: int | None, tell: int) -> None:
        self._job, self._watcher, self._tell = job, watcher, tell
        self._in_group, self._apart = _Witness(own_group=False), _Witness(own_group=True)

    def wait(self) -> int:
        """Return the job's status, negative for a signal. It stays a zombie for the watcher to read."""
        while (status := _status_of(self._job)) is None:
            arrived = signal.sigwaitinfo({*PASSED_ON, signal.SIGCHLD})
            if arrived.si_signo != signal.SIGCHLD:
                self._pass_on(arrived.si_signo, arrived.si_pid)
            if self._watcher and _status_of(self._watcher) is not None:
                warn("the watcher has ended, and the job goes on without it.")
                self._watcher = None
        if (late := signal.sigtimedwait([signal.SIGTERM], 0)) and late.si_pid != self._job:
            self._send("terminated")
        self._send(str(status))
        deadline = time.monotonic() + _WATCHER_S
        while self._watcher and _status_of(self._watcher) is None and (left_s := deadline - time.monotonic()) > 0:
            signal.sigtimedwait([signal.SIGCHLD], left_s)
        if self._watcher and _status_of(self._watcher) != 0:
            warn("the watcher did not finish its report.")
        for child in filter(None, (self._watcher, self._in_group.pid, self._apart.pid, self._job)):
            with contextlib.suppress(PermissionError):  # the job may have changed its user
                os.kill(child, signal.SIGKILL)
            if child != self._watcher or _status_of(child) is not None:  # it could be stuck in the kernel
                os.waitpid(child, 0)
        return status

    def _pass_on(self, number: int, sender: int) -> None:
        """Send a signal to the job, unless its sender has done so: a second one aborts many a checkpoint."""
        if number == signal.SIGTERM and sender != self._job:
            self._send("terminated")
        time.sleep(_SPREAD_S)
        to_group, to_all = self._in_group.took(number), self._apart.took(number)
        while to_group and signal.sigtimedwait([number], 0):  # a repeat, which those answers may have covered
            self._in_group.took(number), self._apart.took(number)
        if not (sender == self._job or to_all or (to_group and os.getpgid(self._job) == os.getpgrp())):
            with contextlib.suppress(PermissionError):
                os.kill(self._job, number)

    def _send(self, word: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._tell, f"{word}\n".encode())


class _Witness:
    """An idle process that tells whether a signal went to more than the supervisor. A signal itself does not say."""

    def __init__(self, *, own_group: bool) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_WITNESS_S)

        def answer() -> None:
            if own_group:
                os.setsid()
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            os.dup2(theirs.fileno(), 0)
            os.closerange(1, max(_descriptors()) + 1)
            while asked := os.read(0, 1):
                os.write(0, b"y" if signal.sigtimedwait(list(asked), 0) else b"n")

        with theirs:
            self.pid = _fork(answer)

    def took(self, number: int) -> bool:
        try:
            self._socket.send(bytes([number]))
            return self._socket.recv(64).endswith(b"y")
        except OSError:
            return False


def _fork(work: Callable[[], object]) -> int | None:
    """Return the PID of a child that does the work and exits. None if there can be no further process."""
    try:
        if pid := os.fork():
            return pid
    except OSError:
        return None
    status = 1
    try:
        work()
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def _status_of(child: int) -> int | None:
    if not (ended := os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def _close_inherited(but_for: int | None = None) -> None:
    """Let go of the job's descriptors other than stderr, so that their readers see it close them.

    With `but_for`, let go of all of mltop's other ones too.
    """
    for descriptor in _descriptors():
        with contextlib.suppress(OSError):
            if descriptor > 2 and descriptor != but_for and (but_for or os.get_inheritable(descriptor)):
                os.close(descriptor)
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
