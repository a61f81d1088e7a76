"""Runs one native capture at a time, and keeps each process's latest."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import psutil
from msgspec.structs import replace

from mltop.analysis.profile.ruleset import RuleSet
from mltop.feeds.feed import FeedError
from mltop.model.native import NativeCapture
from mltop.model.process import Process, ProcessKey
from mltop.model.readings import SourceError
from mltop.model.snapshot import Snapshot

if TYPE_CHECKING:
    from mltop.collectors.stacks.native import NativeRun

_START_S = 1  # the usual time for symbols to load


class _Latest(NamedTuple):
    capture: NativeCapture
    end: float  # as expected, while it is running


def first_rank(processes: Iterable[Process]) -> Process | None:
    """Return the process to capture when a PID stands for several: the lowest rank."""
    ranks = (each for each in processes if each.role != "launcher")
    return min(ranks, key=lambda each: (math.inf if each.rank is None else each.rank, each.pid), default=None)


def with_native_profiles(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with each native capture's profile in place of the sampled one."""
    processes = (
        replace(each, profile=each.native.profile, profile_state="ok", profile_detail=None)
        if each.native and each.native.profile
        else each
        for each in snapshot.processes
    )
    return replace(snapshot, processes=tuple(processes))


class NativeCaptures:
    def __init__(self, ruleset: RuleSet, find: Callable[[ProcessKey], psutil.Process]) -> None:
        self._ruleset = ruleset
        self._find = find
        self._lock = threading.Lock()
        self._run: NativeRun | None = None
        self._latest: dict[ProcessKey, _Latest] = {}
        self._loaded: dict[ProcessKey, tuple[str, ...]] = {}

    @property
    def running(self) -> bool:
        return self._run is not None

    def start(self, process: ProcessKey, duration_s: float) -> None:
        from mltop.collectors.stacks.native import NativeRun

        with self._lock:
            if self._run:
                raise FeedError("A native capture is already running. Wait for it to end.")
            self._run = run = NativeRun(process, duration_s)
            self._latest[process] = _Latest(NativeCapture(state="running"), time.monotonic() + _START_S + duration_s)
        threading.Thread(target=self._capture, args=(run, process), name="native", daemon=True).start()

    def follow(self, snapshot: Snapshot) -> None:
        listed = (each for process in snapshot.processes for each in (process, *process.workers))
        self._loaded = {each.key: each.loaded_frameworks for each in listed}
        with self._lock:
            # A process can be missing from one snapshot and still live, as when its source is late.
            self._latest = {
                key: each for key, each in self._latest.items() if key in self._loaded or psutil.pid_exists(key[0])
            }

    def attach(self, snapshot: Snapshot, now: float) -> Snapshot:
        with self._lock:
            latest = dict(self._latest)

        def with_capture(process: Process) -> Process:
            capture = _as_of(latest[process.key], now) if process.key in latest else None
            return replace(process, native=capture, workers=tuple(map(with_capture, process.workers)))

        return replace(snapshot, processes=tuple(map(with_capture, snapshot.processes))) if latest else snapshot

    def close(self) -> None:
        if run := self._run:
            run.cancel()

    def _capture(self, run: "NativeRun", process: ProcessKey) -> None:
        end = time.monotonic()
        try:
            capture, end = self._record(run, process)
        except SourceError as error:
            capture = NativeCapture(state=error.gap.state, detail=error.gap.detail)
        except psutil.NoSuchProcess:
            capture = NativeCapture(state="unavailable", detail=f"PID {process[0]} has exited.")
        except Exception as error:
            capture = NativeCapture(state="failed", detail=f"Unexpected {error!a:.200}. Please report this.")
        with self._lock:
            self._latest[process], self._run = _Latest(capture, end), None

    def _record(self, run: "NativeRun", process: ProcessKey) -> _Latest:
        from mltop.analysis.profile.attribution import Attributor
        from mltop.analysis.profile.native.profile import native_profile, python_stacks, wanted_lines
        from mltop.collectors.source_lines import SourceLineCollector

        self._find(process)  # its PID may be another process's by now
        window, paused_s, note = run.record()
        attributor = Attributor(self._ruleset)
        source = SourceLineCollector(self._ruleset.is_generated)
        lines = source.read({process: wanted_lines(window, attributor)}, {process: python_stacks(window)})[process]
        profile = native_profile(window, attributor, lines, self._loaded.get(process, ()))
        if profile is None:
            unread = "Most of its native stacks could not be read. A newer py-spy may manage."
            raise SourceError("failed", note or unread)
        return _Latest(NativeCapture(state="ok", detail=note, paused_s=round(paused_s, 2), profile=profile), window.end)


def _as_of(latest: _Latest, now: float) -> NativeCapture:
    capture, end = latest
    if capture.state == "running":
        return replace(capture, remaining_s=round(max(end - now, 0), 1))
    return replace(capture, profile=capture.profile and replace(capture.profile, age_s=round(max(now - end, 0), 2)))
