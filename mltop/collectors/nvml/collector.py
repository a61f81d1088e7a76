"""The NVML collector: keeps one child alive, asks it for every GPU, and reports those that are late."""

import contextlib
import threading
import time
from datetime import datetime, timezone

import msgspec
from msgspec.structs import replace

from mltop.collectors.nvml.process import ChildProcess, Crashes
from mltop.collectors.nvml.protocol import Answer, Identified, Request, Started, StartFailed
from mltop.collectors.nvml.xids import tally
from mltop.model.gpu import Gpu
from mltop.model.readings import Gap, GpuReading, SourceError

_IDENTITY_FIELDS = ("uuid", "name", "pci_bus_id", "driver_version", "memory_unified")

_STALLED_AFTER_S = 1.0
_DELAYS_AFTER_CRASH_S = (0.0, 0.0, 1.0, 2.0, 5.0, 15.0, 60.0)
_DELAYS_AFTER_FAILED_START_S = (5.0, 30.0, 120.0, 300.0)
_STABLE_AFTER_S = 120.0
_FAILED_START_KEPT_S = 10.0

_SLOW_START = Gap(
    "stalled",
    "NVIDIA's driver, if there is one, has not answered yet. "
    "If it is only slow, wait for it with `--duration 10`, or keep it ready with `sudo nvidia-smi -pm 1`.",
)
_CLOSED = Gap("unavailable", "The NVML reader was closed. Start mltop again.")
_STALLED_DETAIL = "The driver is not answering for this GPU. If that lasts, look for `Xid` in `dmesg`."


class _TrackedGpu:
    """One GPU's latest reading and its open request."""

    def __init__(self, index: int) -> None:
        self.reading = GpuReading(gpu=Gpu(index=index, vendor="nvidia"), read_at=None)
        self.asked_at: float | None = None
        self.overdue = False
        self.answers = 0

    def identify(self, gpu: Gpu) -> None:
        self.reading = replace(self.reading, gpu=_fill_identity(self.reading.gpu, gpu))

    def accept(self, answer: Answer) -> None:
        gpu, earlier = answer.reading.gpu, self.reading.gpu
        xids = None
        # The parent remembers identity and Xids because it outlives a child that crashes.
        if gpu.uuid is None or earlier.uuid in (None, gpu.uuid):
            gpu = _fill_identity(gpu, earlier)
            xids = earlier.xids
        if answer.new_xids is not None:
            xids = tally(xids or (), answer.new_xids, datetime.now(timezone.utc))
        self.reading = replace(answer.reading, gpu=replace(gpu, xids=xids))
        self.asked_at, self.overdue = None, False
        self.answers += 1

    def is_late(self, now: float) -> bool:
        return self.asked_at is not None and now - self.asked_at > _STALLED_AFTER_S

    def report(self, now: float) -> GpuReading:
        gpu = self.reading.gpu
        if gpu.state == "ok" and (not self.answers or self.is_late(now)):
            return replace(self.reading, gpu=replace(gpu, state="stalled", detail=_STALLED_DETAIL))
        return self.reading


class NvmlCollector:
    def __init__(self) -> None:
        self._child: ChildProcess | None = None
        self._gpus: list[_TrackedGpu] = []
        self._started = False
        self._has_read = False
        self._closed = False
        self._busy = threading.Lock()
        self._crashes = Crashes()
        self._gap = _SLOW_START
        self._failures = 0
        self._spawned_at = 0.0
        self._spawn_after = 0.0

    def start(self) -> None:
        """Start the child early, from a thread that lasts. This is optional, and the first read reports any error."""
        with contextlib.suppress(SourceError):
            self._running_child()

    def read(self, timeout_s: float) -> tuple[GpuReading, ...]:
        """Return each GPU's reading within `timeout_s`. Call it from one thread: the child ends with that thread."""
        deadline = time.monotonic() + timeout_s
        # Rates need two answers from each GPU. Any read but the first asks twice if it has to.
        answers_wanted = 2 if self._has_read else 1
        self._has_read = True
        with self._busy:
            child = self._running_child()
            self._receive(child, 0)
            began_with_gpus = self._started and answers_wanted > 1
            while not self._started:
                if time.monotonic() >= deadline:
                    # A driver that was missing a moment ago is not slow just because a new child is.
                    refused = self._gap.state in ("unavailable", "denied")
                    gap = self._gap if refused and deadline - self._spawned_at < _FAILED_START_KEPT_S else _SLOW_START
                    raise SourceError(gap.state, gap.detail)
                self._receive(child, deadline - time.monotonic())
            self._collect(child, deadline, answers_wanted, whole_read=began_with_gpus)
            now = time.monotonic()
            return tuple(tracked.report(now) for tracked in self._gpus)

    @property
    def restarts_at_once(self) -> bool:
        """True if the child has just died, and the next read starts another without a delay."""
        return bool(self._child and self._child.ended) and time.monotonic() >= self._spawn_after

    def close(self) -> None:
        self._closed = True
        if child := self._child:
            child.kill()
            # No thread can start while the interpreter exits, and then there is nothing left to tidy.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._reap, args=(child,), name="nvml-reaper", daemon=True).start()

    def _reap(self, child: ChildProcess) -> None:
        with self._busy:
            child.disconnect()
        child.wait(None)

    def _collect(self, child: ChildProcess, deadline: float, answers_wanted: int, whole_read: bool) -> None:
        began = time.monotonic()
        # The answer to a request from an earlier read is stale, so such a GPU must answer twice.
        targets = {
            tracked: max(answers_wanted, tracked.answers + (1 if tracked.asked_at is None else 2))
            for tracked in self._gpus
            if not (tracked.overdue or tracked.is_late(began))
        }
        answers_before = {tracked: tracked.answers for tracked in targets}
        while waiting := [tracked for tracked, target in targets.items() if tracked.answers < target]:
            now = time.monotonic()
            if idle := [tracked for tracked in waiting if tracked.asked_at is None]:
                for tracked in idle:
                    tracked.asked_at = now
                indices = tuple(tracked.reading.gpu.index for tracked in idle)
                child.send(Request(indices, self._crashes.calls_to_avoid(now)))
            if now >= deadline:
                for tracked in waiting:
                    tracked.overdue = whole_read and tracked.answers == answers_before[tracked]
                return
            self._receive(child, deadline - now)

    def _running_child(self) -> ChildProcess:
        if self._closed:
            raise SourceError(_CLOSED.state, _CLOSED.detail)
        if self._child and not self._child.ended:
            return self._child
        if time.monotonic() < self._spawn_after or (self._child and self._child.wait(0) is None):
            raise SourceError(self._gap.state, self._gap.detail)
        self._started, self._spawned_at = False, time.monotonic()
        try:
            self._child = ChildProcess()
        except OSError as error:
            detail = f"The NVML reader could not start ({error.strerror}). Check this user's limits with `ulimit -a`."
            raise self._back_off(Gap("failed", detail), _DELAYS_AFTER_CRASH_S) from error
        if self._closed:
            self.close()
        return self._child

    def _receive(self, child: ChildProcess, timeout_s: float) -> None:
        try:
            for reply in child.receive(timeout_s):
                match reply:
                    case Started(gpu_count):
                        self._start(gpu_count)
                    case Identified(gpu):
                        self._gpus[gpu.index].identify(gpu)
                    case Answer(reading):
                        self._gpus[reading.gpu.index].accept(reply)
                    case StartFailed(gap):
                        _kill(child)
                        raise self._back_off(gap, _DELAYS_AFTER_FAILED_START_S)
        except msgspec.DecodeError as error:
            _kill(child)
            detail = "The NVML reader sent a damaged reply. mltop restarts it; report this if it recurs."
            raise self._back_off(Gap("failed", detail), _DELAYS_AFTER_CRASH_S) from error
        if child.ended:
            stderr = child.read_stderr()
            status = _kill(child, timeout_s)
            gap = _CLOSED if self._closed else self._crashes.record(status, stderr, time.monotonic())
            raise self._back_off(gap, _DELAYS_AFTER_CRASH_S)

    def _start(self, gpu_count: int) -> None:
        self._started = True
        earlier, self._gpus = self._gpus, [_TrackedGpu(index) for index in range(gpu_count)]
        if len(earlier) == gpu_count:
            for tracked, old in zip(self._gpus, earlier, strict=True):
                tracked.reading = old.reading

    def _back_off(self, gap: Gap, delays_s: tuple[float, ...]) -> SourceError:
        now = time.monotonic()
        if self._started and now - self._spawned_at > _STABLE_AFTER_S:
            self._failures = 0
        self._gap = gap
        self._spawn_after = now + delays_s[min(self._failures, len(delays_s) - 1)]
        self._failures += 1
        return SourceError(gap.state, gap.detail)


def _fill_identity(gpu: Gpu, other: Gpu) -> Gpu:
    return replace(gpu, **{name: getattr(gpu, name) or getattr(other, name) for name in _IDENTITY_FIELDS})


def _kill(child: ChildProcess, timeout_s: float = 0) -> int | None:
    child.kill()
    child.disconnect()
    return child.wait(max(timeout_s, 0.1))
