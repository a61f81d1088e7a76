"""Runs one capture in a thread of its own, and ends it on time even if mltop dies."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import socket
import struct
import time
from collections.abc import Callable
from types import FrameType

from . import heap, main_thread
from .entry_points import EntryPoints
from .profilers import BUSY, Jax, Profiler, Refusal, TensorFlow
from .protocol import ARMED_S, EDGE, FOLDERS, LONGEST_MESSAGE, peer_of, socket_name
from .pytorch import PyTorch
from .trace_folder import choose_folder, is_full

_MAX_DURATION_S = 60
_POLL_S = 0.05
_HOLD_S = 60  # the longest that the job waits for a capture to get out of its way
_OWN_PROFILER = "It ended early, because the job started a profiler of its own."

_current: dict[str, _Session] = {}


def answer(handler: object) -> None:
    """Connect to mltop and run a capture. `handler` is the hook's. A stray signal finds no socket, and is ignored."""
    name = socket_name(os.stat("/proc/self/ns/pid").st_ino, os.getpid())
    for folder in FOLDERS:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_POLL_S)
            if connection.connect_ex(f"{folder}/{name}") == 0 and peer_of(connection)[1] == os.geteuid():
                _Session(connection, handler).run()
                return


class _Session:
    def __init__(self, connection: socket.socket, handler: object) -> None:
        self._connection, self._handler = connection, handler
        self._profiler: Profiler | None = None
        self._cleanup = contextlib.ExitStack()
        self._entry_points = EntryPoints()
        self._prepared = self._started = self._hung_up = False
        self._stop_reason = ""  # why, if the job needs it to end now
        self._note = ""
        self._paused_s = 0.0

    def run(self) -> None:
        with self._cleanup:
            try:
                request = self._receive(time.monotonic() + ARMED_S).split()
                if request[:1] == ["capture"]:
                    if _current.setdefault("", self) is not self:
                        raise Refusal(BUSY)
                    self._cleanup.callback(_current.clear)
                    self._capture(min(_MAX_DURATION_S, float(request[1])))
            except Refusal as refusal:
                error_message = f"unavailable {refusal}"
            except Exception as error:
                error_message = f"failed Its profiler failed, and the job goes on: {type(error).__name__}: {error}"
            else:
                return
        self._send(error_message)

    def stop_and_wait(self, reason: str) -> None:
        """End the capture from a job's thread, and wait. A main thread stops the profiler during this sleep."""
        self._stop_reason, deadline = reason, time.monotonic() + _HOLD_S
        while _current.get("") is self and time.monotonic() < deadline:
            time.sleep(_POLL_S / 10)

    def detach_in_child(self) -> None:
        """Drop the session in a forked child, which has its state but not its thread."""
        self._cleanup.pop_all()
        self._entry_points.restore()
        self._connection.close()
        if (profiler := self._profiler) and self._started:
            profiler.disable_in_child()

            def stop_capture() -> None:
                self._entry_points.restore()
                profiler.reset_in_child()

            self._entry_points.guard(profiler, stop_capture)

    def _capture(self, duration_s: float) -> None:
        profiler = self._profiler = _choose_profiler()
        folder = choose_folder(duration_s)
        self._cleanup.callback(heap.trim)
        self._cleanup.callback(profiler.forget)
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        self._cleanup.callback(self._entry_points.restore)
        self._cleanup.callback(self._abandon, profiler)

        def prepare() -> None:
            profiler.prepare(folder)
            self._prepared = True
            self._entry_points.guard(profiler, lambda: self.stop_and_wait(_OWN_PROFILER))

        if not self._call_profiler(prepare, starting=True):
            return
        self._send(f"ready {profiler.name}")
        if self._receive(time.monotonic() + ARMED_S) != "go":
            return
        common_end = time.monotonic() + duration_s
        if not self._call_profiler(self._start, starting=True):
            return
        self._send("recording")
        self._record(max(common_end, time.monotonic() + duration_s / 2), heap.HeapGrowth(duration_s))
        if self._hung_up:
            return
        os.mkdir(folder, 0o700)  # no sooner, or a job that is killed would leave it behind
        self._call_profiler(self._stop, starting=False)
        if not self._hung_up:
            self._send_trace(profiler, folder)

    def _record(self, deadline: float, growth: heap.HeapGrowth) -> None:
        while not self._receive(min(deadline, time.monotonic() + 2 * _POLL_S)):
            if self._hung_up or self._stop_reason or time.monotonic() >= deadline:
                return
            if growth.is_excessive():
                self._note = "It ended early, because the job ran so many ops that recording more would stall it."
                return

    def _start(self) -> None:
        assert self._profiler
        self._prepared = False
        self._profiler.start()
        self._started = True
        self._profiler.mark(EDGE)

    def _stop(self) -> None:
        assert self._profiler
        self._started = False
        self._send("writing")
        try:
            self._profiler.mark(EDGE)
        finally:
            self._profiler.stop()

    def _abandon(self, profiler: Profiler) -> None:
        """Stop a profiler that is still running or prepared. Only starting and stopping it undoes `prepare`."""

        def undo() -> None:
            if self._prepared:
                self._start()
            self._stop()

        if self._started or (self._prepared and profiler.in_main_thread):
            with contextlib.suppress(Exception):
                self._call_profiler(undo, starting=False)

    def _send_trace(self, profiler: Profiler, folder: str) -> None:
        start = time.monotonic()
        try:
            with open(profiler.write(folder), "rb") as trace:
                self._paused_s += time.monotonic() - start
                if not is_full(folder):
                    shutil.rmtree(folder)
                    note = f"{self._stop_reason or self._note} {profiler.note}".strip()
                    self._send(f"done {self._paused_s:.3f} {note}", trace.fileno())
                    return
        except Exception as error:
            if not is_full(folder):
                if isinstance(error, OSError):
                    raise Refusal(f"It could not write its trace to {folder}. Is there a quota, or a ulimit?") from None
                raise
        raise Refusal(f"{os.path.dirname(folder)} filled up with its trace, now removed. Try a shorter --duration.")

    def _call_profiler(self, work: Callable[[], None], *, starting: bool) -> bool:
        """Run `work` in the profiler's thread, and return whether it ran. A start can be cancelled, a stop never."""
        profiler, asked = self._profiler, time.monotonic()
        assert profiler

        def attempt(frame: FrameType | None) -> bool:
            urgent = self._stop_reason and not starting
            waited_s = time.monotonic() - asked
            if frame and not urgent and not profiler.allows(frame, starting=starting, waited_s=waited_s):
                return False
            start = time.monotonic()
            try:
                self._entry_points.call_unguarded(work)
            finally:
                self._paused_s += time.monotonic() - start
            return True

        def is_cancelled() -> bool:
            if starting:
                self._receive(time.monotonic() + _POLL_S / 100)
            return starting and bool(self._hung_up or self._stop_reason)

        if profiler.in_main_thread:
            return main_thread.MainThreadCall(attempt).run(self._handler, is_cancelled)
        return attempt(None)

    def _receive(self, deadline: float) -> str:
        """Return mltop's next message, or "" when the time is up or the capture is over."""
        while not (self._hung_up or self._stop_reason) and (left := deadline - time.monotonic()) > 0:
            self._connection.settimeout(min(left, _POLL_S))
            try:
                message = self._connection.recv(LONGEST_MESSAGE)
            except socket.timeout:  # noqa: UP041  # no TimeoutError before Python 3.10
                continue
            except OSError:
                message = b""
            self._hung_up = not message
            return message.decode(errors="replace")
        return ""

    def _send(self, words: str, descriptor: int | None = None) -> None:
        rights = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        try:
            self._connection.sendmsg([words.encode(errors="replace")[:LONGEST_MESSAGE]], rights, socket.MSG_NOSIGNAL)
        except OSError:
            self._hung_up = True


def _choose_profiler() -> Profiler:
    """Return the profiler of the job's main framework. Jobs often load a second one for data or logs."""
    if PyTorch.uses_gpu():
        return PyTorch()
    if Jax.is_in_use():
        return Jax()
    if TensorFlow.is_in_use() and not PyTorch.has_model():
        return TensorFlow()
    if PyTorch.is_loaded():
        return PyTorch()
    raise Refusal("It has not started to use PyTorch, JAX or TensorFlow.")


def _at_exit() -> None:
    if session := _current.get(""):
        session.stop_and_wait("It ended early, because the job exited.")


def _after_fork() -> None:
    if session := _current.pop("", None):
        main_thread.waiting = None
        with contextlib.suppress(Exception):
            session.detach_in_child()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
