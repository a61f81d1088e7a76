"""Remembers a host's processes until a while after they have gone, and joins each with the reading of its exit."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from signal import SIGTERM
from typing import NamedTuple

from msgspec.structs import replace

from mltop.diagnosis.endings.exit import STUCK_S, Exit, MemoryUse, describe_exit
from mltop.diagnosis.history import MEMORY_STEP_S, MetricHistory
from mltop.diagnosis.series import Series
from mltop.diagnosis.signals.progress import current_op, loop_of
from mltop.model.ending import ExitReading, Exits
from mltop.model.gpu import Gpu, Xid
from mltop.model.process import Process, ProcessKey
from mltop.model.profile import NO_FRAMES, Op, Profile
from mltop.model.progress import Progress
from mltop.model.shares import by_site
from mltop.model.snapshot import Snapshot

_KEPT_S = 120
_WORKER_LEAD_S = 10  # PyTorch notices a dead worker within 5 s
_XID_LEAD_S = 120
_STANDING_S, _LAST_CALL_S, _LAG_S = 2, 0.5, 1
_GROWTH_SPAN_S, _GROWTH_PARTS, _STEADY_SPAN_S = 600, 3, 30
_LEAST_GROWTH_BYTES = 32 * 2**20
_MOST_HOLDERS = _RECENT_TICKS = 3


class _Sharing(NamedTuple):
    """A GPU at one moment, with the PID, the user and the memory of each listed process on it."""

    gpu: Gpu
    holders: list[tuple[int, str | None, int]]


@dataclass
class _Seen:
    """A process as last listed. Its last snapshots may lack what it had before it began to shut down."""

    process: Process
    at: float = 0
    is_helper: bool = False  # a worker or another child of an ML process
    is_launcher: bool = False
    works: bool = False
    was_asked_for: bool = False
    progress: Progress | None = None
    progress_at: float = 0
    profile: Profile | None = None
    recent_ops: deque[Op] = field(default_factory=lambda: deque(maxlen=_RECENT_TICKS))  # the newest of each tick
    gpu_memory: dict[int, tuple[int | None, _Sharing]] = field(default_factory=dict)  # with its own bytes, by GPU
    series: dict[int | None, Series[int]] = field(default_factory=dict)  # of its memory, by GPU

    def add_profile(self, profile: Profile | None) -> None:
        if profile and profile.ops:
            self.profile = profile
            self.recent_ops.extend([profile.current_op] if profile.current_op and profile.current_op.site else ())

    def add_progress(self, progress: Progress | None, now: float) -> None:
        if progress and progress.step is not None:
            self.progress, self.progress_at = progress, now


class LastSeen:
    def __init__(self, *, attached: bool) -> None:
        self._attached = attached
        self.asked_pids: Collection[int] = ()
        self._seen: dict[ProcessKey, _Seen] = {}
        self._now = 0.0
        self._xids: dict[int, tuple[Xid, ...]] = {}

    def add(self, snapshot: Snapshot, history: MetricHistory, exits: Exits) -> None:
        """Remember the snapshot's processes. The history must have it already."""
        now, listed = history.now, {each.process for each in exits.processes}
        self._seen = {key: each for key, each in self._seen.items() if now - each.at < _KEPT_S or key in listed}
        self._now, self._xids = now, {gpu.index: gpu.xids for gpu in snapshot.gpus if gpu.xids}
        trainers = {each.pid for each in snapshot.processes if each.framework and each.role != "launcher"}
        gpus = {gpu.index: _Sharing(gpu, []) for gpu in snapshot.gpus}
        for process in snapshot.processes:
            seen = self._remember(process, now)
            seen.works |= process.on_gpu or process.rank is not None or history.traits[process.key].trains
            seen.was_asked_for |= process.pid in self.asked_pids
            seen.is_helper = process.role == "loader" or (process.ppid in trainers and not seen.works)
            seen.is_launcher = process.role == "launcher" or (seen.is_launcher and not seen.works)
            seen.add_profile(process.profile)
            seen.add_progress(process.progress, now)
            for use in process.gpus:
                if sharing := gpus.get(use.index):
                    sharing.holders.append((process.pid, process.user, use.memory_bytes or 0))
                    seen.gpu_memory[use.index] = use.memory_bytes, sharing
            for gpu in (None, *seen.gpu_memory):
                if series := history.memory.get((process.key, gpu)):
                    seen.series[gpu] = series
            for worker in process.workers:
                self._remember(worker, now).is_helper = True

    def add_last_samples(self, exited: Iterable[Process]) -> None:
        for process in exited:
            if seen := self._seen.get(process.key):
                seen.add_profile(process.profile)
                seen.add_progress(process.progress, seen.at)
                if process.exception and process.exception.uncaught:
                    seen.process = replace(seen.process, exception=process.exception)

    def join(self, exits: Exits) -> tuple[Exit, ...]:
        """Return the exits of the processes that were listed, with their helpers', and those that are raising."""
        raising = (key for key, each in self._seen.items() if each.process.exception and each.at == self._now)
        readings = {key: ExitReading(process=key) for key in raising} | {each.process: each for each in exits.processes}
        known = [(each, seen) for key, each in readings.items() if (seen := self._seen.get(key))]
        helpers = [(each, seen.process.ppid) for each, seen in known if seen.is_helper and each.signal]
        parents = {each.process.ppid for each in self._seen.values()} if known else set()
        return tuple(
            self._describe(each, seen, [helper for helper, ppid in helpers if ppid == seen.process.pid], parents)
            for each, seen in known
            if not seen.is_helper and (each.time or not _tries_again(seen.process))
        )

    def _remember(self, process: Process, now: float) -> _Seen:
        seen = self._seen.get(process.key) or self._seen.setdefault(process.key, _Seen(process))
        # A rank that is inferred from its threads loses that on its way out.
        if process.job or not seen.process.job or process.role == "launcher":
            seen.process = process
        seen.at = now
        return seen

    def _describe(self, reading: ExitReading, seen: _Seen, helpers: list[ExitReading], parents: set[int]) -> Exit:
        progress = seen.progress
        process, (last_op, last_op_s) = seen.process, _last_op(seen)
        is_wrapper = not process.framework and process.pid in parents
        host_memory = MemoryUse(own_bytes=process.anonymous_bytes, total_bytes=process.memory_limit_bytes)
        gpu_memory = (_gpu_memory(process.pid, *each) for each in seen.gpu_memory.values())
        return replace(
            describe_exit(reading, process),
            role="launcher" if seen.is_launcher or is_wrapper else process.role,
            notable=self._attached or seen.works or seen.was_asked_for,
            step=progress.step if progress else None,
            total_steps=progress.total_steps if progress else None,
            step_s=seen.profile.step_s if seen.profile else None,
            last_op=last_op,
            last_op_s=last_op_s,
            xids=tuple(
                xid
                for gpu in seen.gpu_memory
                for xid in self._xids.get(gpu, ())
                if xid.severity != "info" and _is_near(xid.time, reading.time, _XID_LEAD_S)
            ),
            memory=tuple(_with_growth(each, seen.series) for each in (host_memory, *gpu_memory)),
            workers=tuple(
                each
                for each in helpers
                if each.signal != SIGTERM and _is_before(each.time, reading.time, _WORKER_LEAD_S)
            ),
        )


def _tries_again(process: Process) -> bool:
    """Return whether it has caught an exception, and sleeps or goes round a loop to try again."""
    if not process.exception or process.exception.uncaught:
        return False
    op, loop = current_op(process), loop_of(process)
    sleeps = (op and op.name.endswith("sleep")) or (process.wait and process.wait.kind == "sleep")
    return bool(sleeps or (loop and loop.retries))


def _is_near(time: datetime, other: datetime | None, seconds: float) -> bool:
    return other is None or abs((other - time).total_seconds()) <= seconds


def _is_before(time: datetime | None, other: datetime | None, seconds: float) -> bool:
    return bool(time and other and 0 < (other - time).total_seconds() <= seconds)


def _last_op(seen: _Seen) -> tuple[Op | None, float | None]:
    """Return the line on which it stood at its end and for how long, or else the costliest of its last lines."""
    if not (profile := seen.profile):
        return None, None
    counter_stood_s = seen.progress.unchanged_s if seen.progress and seen.progress_at == seen.at else None
    # A loop that is nearly all one call looks unchanged, but its counter moves.
    stood_s = profile.unchanged_s if counter_stood_s is None else min(profile.unchanged_s, counter_stood_s + _LAG_S)
    if (op := profile.current_op) and stood_s >= (STUCK_S if op.name == NO_FRAMES else _STANDING_S):
        return op, round(stood_s, 1)
    if op and op.site and profile.unchanged_s >= _LAST_CALL_S:
        return op, None
    sites = {each.site for each in seen.recent_ops}  # the window can reach back to its start-up
    ops = (each for each in by_site([profile]) if each.name != NO_FRAMES and (each.site in sites or not sites))
    return next(ops, None), None


def _gpu_memory(pid: int, own_bytes: int | None, sharing: _Sharing) -> MemoryUse:
    gpu = sharing.gpu
    holders = [(f"PID {other} ({user})", held) for other, user, held in sharing.holders if other != pid]
    if rest := (gpu.memory_used_bytes or 0) - (own_bytes or 0) - sum(held for _, held in holders):
        unlisted = [each for each in gpu.pids or () if each != pid] if not holders else []
        holders.append((f"PID {unlisted[0]}" if len(unlisted) == 1 else "other processes", rest))
    largest = sorted((each for each in holders if each[1] >= _LEAST_GROWTH_BYTES), key=lambda each: -each[1])
    others = tuple(largest[:_MOST_HOLDERS]) if own_bytes is not None else ()
    return MemoryUse(gpu=gpu.index, own_bytes=own_bytes, total_bytes=gpu.memory_total_bytes, others=others)


def _with_growth(use: MemoryUse, series: Mapping[int | None, Series[int]]) -> MemoryUse:
    """Return the use with its growth, if it rose in each third of its last minutes. A start rises only at first."""
    values = series[use.gpu].last(_GROWTH_SPAN_S)[::-1] if use.gpu in series else []
    if len(values) <= _GROWTH_PARTS:
        return use
    edges = [values[(len(values) - 1) * part // _GROWTH_PARTS] for part in range(_GROWTH_PARTS + 1)]
    span_s, grown = (len(values) - 1) * MEMORY_STEP_S, edges[-1] - edges[1]
    if all(after - before >= _LEAST_GROWTH_BYTES / _GROWTH_PARTS for before, after in pairwise(edges)):
        return replace(use, grown_bytes=edges[-1] - edges[0], span_s=span_s)
    is_steady = span_s >= _STEADY_SPAN_S and grown < _LEAST_GROWTH_BYTES
    return replace(use, grown_bytes=0, span_s=round(span_s * (1 - 1 / _GROWTH_PARTS))) if is_steady else use
