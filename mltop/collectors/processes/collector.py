"""Finds the processes that matter among all others, and reads their figures."""

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTERM

import psutil
from msgspec.structs import replace

from mltop.collectors.cgroup_limits import CgroupLimits
from mltop.collectors.processes.descendants import Descendants
from mltop.collectors.processes.stat import (
    Stat,
    read_cpu_wait_s,
    read_io,
    read_memory,
    read_open_files,
    read_size,
    read_threads,
)
from mltop.collectors.processes.tracked import TrackedProcess, has_gpu_devices
from mltop.model.process import ProcessKey
from mltop.model.readings import ProcessReading
from mltop.model.units import ranges

# NVIDIA's driver starts the first for each CUDA context, and PyTorch the second for each NCCL or RCCL process group.
_CUDA_THREAD, _NCCL_THREAD = "cuda-EvtHandlr", "pt_nccl_watchdg"
# PyTorch's loader workers catch the first, also torchdata's, which have no name. Crash reporters catch more.
_LOADER_SIGNALS = sum(1 << each - 1 for each in (SIGBUS, SIGFPE, SIGSEGV, SIGTERM))
_CRASH_SIGNALS = sum(1 << each - 1 for each in (SIGABRT, SIGILL))
_PRIVATE_S_A_TICK = 0.03

_cached_ranges = functools.lru_cache(maxsize=256)(ranges)


class ProcessCollector:
    def __init__(
        self,
        libraries: Mapping[str, str],
        variables: Collection[str],
        group_threads: Collection[str] = (),
        rank_variables: Collection[str] = (),
        sysfs: Path = Path("/sys"),
        engine_of: Callable[[Sequence[str]], str | None] = lambda command: None,
    ) -> None:
        """`libraries` maps a library's file name to its framework, in order of precedence.

        Of each environment, only `variables` are kept. Of those, `rank_variables` tell one rank from the next.
        `engine_of` names the inference server that a command belongs to, which need not load any library.
        """
        self._libraries, self._engine_of = libraries, engine_of
        self._variables = variables
        self._group_threads = group_threads
        self._rank_variables = rank_variables
        self._limits = CgroupLimits(sysfs)
        self._descendants = Descendants()
        self._lineage = functools.cache(self._ancestors)  # of the parents in this tick, which many processes share
        self._tracked: dict[int, TrackedProcess] = {}
        self.detailed_pids: Collection[int] = ()  # the processes whose threads are read

    def read(self, asked_pids: Collection[int], gpu_pids: Collection[int]) -> tuple[ProcessReading, ...]:
        """Return the ML processes, their parents and sibling ranks, and the asked PIDs with Python below them."""
        self._scan()
        self._limits.begin_tick()
        self._lineage.cache_clear()
        children: defaultdict[int, list[int]] = defaultdict(list)
        for pid, tracked in self._tracked.items():
            children[tracked.ppid].append(pid)
        ml_pids = {pid for pid, tracked in self._tracked.items() if tracked.framework or pid in gpu_pids}
        pids = ml_pids | {self._tracked[pid].ppid for pid in ml_pids} | set(asked_pids)
        pids.update(self._sibling_ranks(ml_pids, children))
        if asked_pids:
            pids |= {
                pid
                for pid, tracked in self._tracked.items()
                if tracked.python and self._is_below(pid, asked_pids) and not self._is_below(pid, [os.getpid()])
            }
        if self.detailed_pids:
            self._read_workers_memory(ml_pids - {*gpu_pids, *self.detailed_pids})
        readings: dict[int, ProcessReading] = {}
        stats: dict[int, Stat] = {}
        for pid in sorted(pids & self._tracked.keys(), key=lambda pid: (self._tracked[pid].started_ticks, pid)):
            if result := self._read_unless_asleep(self._tracked[pid], readings):
                readings[pid], stats[pid] = result
        below_s = self._descendants.read(ml_pids.union(asked_pids) & readings.keys(), children, stats)
        # Without devices, no process can be expected to hold one, so the driver's list is all there is.
        in_doubt = gpu_pids if has_gpu_devices() else ()
        return tuple(self._complete(readings[pid], below_s.get(pid), pid in in_doubt) for pid in sorted(readings))

    def find(self, key: ProcessKey) -> psutil.Process:
        """Return a handle for a process. Raises NoSuchProcess if the PID has passed to another process."""
        if (tracked := self._tracked.get(key[0])) and tracked.start_time == key[1]:
            with contextlib.suppress(OSError):
                tracked.read()
                return tracked.handle
        raise psutil.NoSuchProcess(key[0])

    def _scan(self) -> None:
        found, now = {}, time.monotonic()
        for pid in psutil.pids():
            try:
                tracked = self._tracked.get(pid) or TrackedProcess(pid)
                if tracked.examine_at <= now:
                    try:
                        tracked.examine(self._libraries, self._engine_of)
                    except ProcessLookupError:
                        (tracked := TrackedProcess(pid)).examine(self._libraries, self._engine_of)
                found[pid] = tracked
            except OSError:
                continue  # it has just ended, or /proc hides it
        self._tracked = found

    def _read_workers_memory(self, pids: Iterable[int]) -> None:
        """Read the private memory of attached trainers' forked children in turn. No other figure shows their copies."""
        now, began, workers = time.monotonic(), time.thread_time(), (self._tracked[pid] for pid in pids)
        for each in sorted(workers, key=lambda each: each.private_due_at):
            if each.private_due_at > now or time.thread_time() > began + _PRIVATE_S_A_TICK:
                break
            with contextlib.suppress(OSError, KeyError):
                if each.ppid in self.detailed_pids and each.read().layout == self._tracked[each.ppid].read().layout:
                    each.read_private()

    def _sibling_ranks(self, pids: Iterable[int], children: Mapping[int, Sequence[int]]) -> Iterator[int]:
        """Yield all ranks of these processes' launchers. One that is still importing must not pass for missing."""
        launchers = set()
        for pid in pids:
            if rank := self._rank(pid):
                launchers.add(
                    next((ancestor for ancestor in self._ancestors(pid) if self._rank(ancestor) != rank), None)
                )
        for launcher in filter(None, launchers):
            inherited = self._rank(launcher)
            yield from (pid for pid in children.get(launcher, ()) if self._rank(pid) not in ({}, inherited))

    def _rank(self, pid: int) -> dict[str, str]:
        try:
            environment = self._tracked[pid].environment(self._variables)
        except (psutil.Error, OSError):
            return {}
        return environment and {name: value for name, value in environment.items() if name in self._rank_variables}

    def _read_unless_asleep(
        self, tracked: TrackedProcess, running_pids: Collection[int]
    ) -> tuple[ProcessReading, Stat] | None:
        """Return a new reading, or the last one with a new time if the process has slept since.

        Its parent must be among the `running_pids`, because an orphan gets a new one without waking.
        """
        has_run = tracked.clock.has_run()
        is_detailed = tracked.pid in self.detailed_pids or tracked.ppid in self.detailed_pids
        if tracked.asleep and not has_run and not is_detailed and tracked.ppid in running_pids:
            reading, stat = tracked.asleep
            return replace(reading, read_at=time.monotonic()), stat
        result = self._read(tracked)
        tracked.asleep = result if result and result[1].state == psutil.STATUS_SLEEPING and not is_detailed else None
        return result

    def _read(self, tracked: TrackedProcess) -> tuple[ProcessReading, Stat] | None:
        pid = tracked.pid
        try:
            stat, read_at = tracked.read(), time.monotonic()
            if stat.state == psutil.STATUS_ZOMBIE:
                return None
            cpu_wait_s = read_cpu_wait_s(tracked.folder)
            rss_bytes, anonymous_bytes, allocated_bytes = read_memory(tracked.folder)
            process, environment = tracked.describe(stat), tracked.environment(self._variables)
            threads = tracked.count_threads((*self._group_threads, _CUDA_THREAD, _NCCL_THREAD))
            disk_read_bytes, read_bytes, write_bytes = read_io(tracked.folder)
        except (psutil.Error, OSError):
            tracked.examine_soon()  # the PID may have passed to another process
            return None
        cpus, detailed = _read_allowed_cpus(pid), pid in self.detailed_pids
        open_files, open_files_limit = read_open_files(pid) if detailed else (None, None)
        reading = ProcessReading(
            process=replace(
                process,
                ppid=tracked.ppid,
                state=stat.state,
                allowed_cpus=_cached_ranges(cpus) if cpus else None,
                allowed_cpu_count=len(cpus) or None,
                rss_bytes=rss_bytes,
                anonymous_bytes=anonymous_bytes,
                allocated_bytes=allocated_bytes,
                shared_bytes=read_size(f"{tracked.folder}/status", b"RssShmem") if detailed else None,
                private_bytes=tracked.private_bytes if tracked.ppid in self.detailed_pids else None,
                open_files=open_files,
                open_files_limit=open_files_limit,
                thread_count=stat.thread_count,
                gpu_context_count=threads[_CUDA_THREAD] or min(threads[_NCCL_THREAD], 1),
            ),
            read_at=read_at,
            cpu_s=stat.cpu_s,
            cpu_wait_s=cpu_wait_s,
            disk_read_bytes=disk_read_bytes,
            read_bytes=read_bytes,
            write_bytes=write_bytes,
            threads=read_threads(pid) if pid in self.detailed_pids else None,
            environment=environment,
            has_group_thread=any(threads[name] for name in self._group_threads),
            has_loader_signals=stat.caught_signals & (_LOADER_SIGNALS | _CRASH_SIGNALS) == _LOADER_SIGNALS,
            python=tracked.python,
        )
        return reading, stat

    def _complete(self, reading: ProcessReading, children_cpu_s: float | None, gpu_in_doubt: bool) -> ProcessReading:
        """Return the reading with what can change while the process sleeps: its relatives and its cgroup."""
        tracked = self._tracked[reading.process.pid]
        limits = self._limits.read(tracked.pid, tracked.cgroups)
        return replace(
            reading,
            process=replace(
                reading.process,
                cpu_limit_cores=limits.cpu_cores,
                memory_limit_bytes=limits.memory_bytes,
                memory_left_bytes=limits.memory_left_bytes,
            ),
            quota_periods=limits.periods,
            children_cpu_s=children_cpu_s,
            ancestors=(tracked.ppid, *self._lineage(tracked.ppid)) if tracked.ppid in self._tracked else (),
            may_use_gpu=not gpu_in_doubt or tracked.may_use_gpu(),
        )

    def _is_below(self, pid: int, roots: Collection[int]) -> bool:
        return pid in roots or any(ancestor in roots for ancestor in self._ancestors(pid))

    def _ancestors(self, pid: int) -> tuple[int, ...]:
        """Return a process's ancestors, nearest first."""
        ancestors: dict[int, None] = {}  # an ordered set
        # Parents are read at different times, so reused PIDs can form a loop.
        while (pid := self._tracked[pid].ppid) in self._tracked and pid not in ancestors:
            ancestors[pid] = None
        return tuple(ancestors)


def _read_allowed_cpus(pid: int) -> frozenset[int]:
    try:
        return frozenset(os.sched_getaffinity(pid))
    except OSError:
        return frozenset()
