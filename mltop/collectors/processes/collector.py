"""Finds the processes that matter among all others, and reads their figures."""

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from mltop.collectors.cgroup_limits import CgroupLimits
from mltop.collectors.processes.descendants import Descendants
from mltop.collectors.processes.gpu_access import GpuPidCheck
from mltop.collectors.processes.stat import Stat, read_cpu_wait_s, read_io, read_memory
from mltop.collectors.processes.threads import read_threads
from mltop.collectors.processes.tracked import TrackedProcess
from mltop.model.process import ProcessKey
from mltop.model.readings import ProcessReading
from mltop.model.units import ranges

# NVIDIA's driver starts the first for each CUDA context, and PyTorch the second for each NCCL or RCCL process group.
_CUDA_THREAD, _NCCL_THREAD = "cuda-EvtHandlr", "pt_nccl_watchdg"

_cached_ranges = functools.lru_cache(maxsize=256)(ranges)


class ProcessCollector:
    def __init__(
        self,
        libraries: Mapping[str, str],
        variables: Collection[str],
        group_threads: Collection[str] = (),
        rank_variables: Collection[str] = (),
        sysfs: Path = Path("/sys"),
    ) -> None:
        """`libraries` maps a library's file name to its framework, in order of precedence.

        Of each environment, only `variables` are kept. Of those, `rank_variables` tell one rank from the next.
        """
        self._libraries = libraries
        self._variables = variables
        self._group_threads = group_threads
        self._rank_variables = rank_variables
        self._limits = CgroupLimits(sysfs)
        self._descendants = Descendants()
        self._known: dict[int, TrackedProcess] = {}
        self._gpu_check = GpuPidCheck()
        self._lineages: dict[int, tuple[int, ...]] = {}
        self.detailed_pids: Collection[int] = ()  # whose threads are read

    def read(self, asked_pids: Collection[int], gpu_pids: Collection[int]) -> tuple[ProcessReading, ...]:
        """ML processes, their parents and fellow ranks, and the asked PIDs with the Python processes below them."""
        self._scan()
        self._limits.begin_tick()
        self._gpu_check.begin_tick()
        children: defaultdict[int, list[int]] = defaultdict(list)
        for pid, known in self._known.items():
            children[known.ppid].append(pid)
        ml_pids = {pid for pid, known in self._known.items() if known.frameworks or pid in gpu_pids}
        pids = ml_pids | {self._known[pid].ppid for pid in ml_pids} | set(asked_pids)
        pids.update(self._fellow_ranks(ml_pids, children))
        if asked_pids:
            pids |= {
                pid
                for pid, known in self._known.items()
                if known.python and self._is_below(pid, asked_pids) and not self._is_below(pid, [os.getpid()])
            }
        found = {pid: each for pid in sorted(pids & self._known.keys()) if (each := self._read(pid, pid in gpu_pids))}
        times = {pid: each for pid, (_, each) in found.items()}
        below_s = self._descendants.read(ml_pids.union(asked_pids) & found.keys(), children, times)
        return tuple(replace(reading, children_cpu_s=below_s.get(pid)) for pid, (reading, _) in found.items())

    def find(self, key: ProcessKey) -> psutil.Process:
        """Raises NoSuchProcess if the PID has passed to another process."""
        if (known := self._known.get(key[0])) and known.start_time == key[1]:
            with contextlib.suppress(OSError):
                known.read()
                return known.handle
        raise psutil.NoSuchProcess(key[0])

    def _scan(self) -> None:
        found, now = {}, time.monotonic()
        for pid in psutil.pids():
            try:
                known = self._known.get(pid) or TrackedProcess(pid)
                if known.examine_at <= now:
                    try:
                        known.examine(self._libraries)
                    except ProcessLookupError:
                        (known := TrackedProcess(pid)).examine(self._libraries)
                found[pid] = known
            except OSError:
                continue  # it has just ended, or /proc hides it
        self._known, self._lineages = found, {}

    def _fellow_ranks(self, pids: Iterable[int], children: Mapping[int, Sequence[int]]) -> Iterator[int]:
        """What their launchers started as ranks. One that has yet to load its framework must not pass for missing."""
        launchers = set()
        for pid in pids:
            if rank := self._rank(pid):
                launchers.add(next((above for above in self._ancestors(pid) if self._rank(above) != rank), None))
        for launcher in filter(None, launchers):
            inherited = self._rank(launcher)
            yield from (pid for pid in children.get(launcher, ()) if self._rank(pid) not in ({}, inherited))

    def _rank(self, pid: int) -> dict[str, str]:
        try:
            environment = self._known[pid].environment(self._variables)
        except (psutil.Error, OSError):
            return {}
        return {name: value for name, value in environment.items() if name in self._rank_variables}

    def _read(self, pid: int, listed_by_driver: bool) -> tuple[ProcessReading, Stat] | None:
        known = self._known[pid]
        try:
            stat, read_at = known.read(), time.monotonic()
            if stat.state == psutil.STATUS_ZOMBIE:
                return None
            cpu_wait_s = read_cpu_wait_s(known.folder)
            rss_bytes, anonymous_bytes = read_memory(known.folder)
            process, environment = known.describe(stat), known.environment(self._variables)
            threads = known.count_threads((*self._group_threads, _CUDA_THREAD, _NCCL_THREAD))
            disk_read_bytes, read_bytes, write_bytes = read_io(known.folder)
        except (psutil.Error, OSError):
            known.examine_soon()  # the PID may have passed to another process
            return None
        cpus, limits = _read_allowed_cpus(pid), self._limits.read(pid, known.cgroups)
        reading = ProcessReading(
            process=replace(
                process,
                ppid=known.ppid,
                state=stat.state,
                allowed_cpus=_cached_ranges(cpus) if cpus else None,
                allowed_cpu_count=len(cpus) or None,
                cpu_limit_cores=limits.cpu_cores,
                rss_bytes=rss_bytes,
                anonymous_bytes=anonymous_bytes,
                memory_limit_bytes=limits.memory_bytes,
                memory_left_bytes=limits.memory_left_bytes,
                thread_count=stat.thread_count,
                gpu_context_count=threads[_CUDA_THREAD] or min(threads[_NCCL_THREAD], 1),
            ),
            read_at=read_at,
            cpu_s=stat.cpu_s,
            cpu_wait_s=cpu_wait_s,
            quota_periods=limits.periods,
            disk_read_bytes=disk_read_bytes,
            read_bytes=read_bytes,
            write_bytes=write_bytes,
            threads=read_threads(pid) if pid in self.detailed_pids else None,
            ancestors=self._ancestors(pid),
            environment=environment,
            has_group_thread=any(threads[name] for name in self._group_threads),
            python=known.python,
            may_use_gpu=not listed_by_driver or self._gpu_check.accepts(known),
        )
        return reading, stat

    def _is_below(self, pid: int, roots: Collection[int]) -> bool:
        return pid in roots or any(ancestor in roots for ancestor in self._ancestors(pid))

    def _ancestors(self, pid: int) -> tuple[int, ...]:
        """Nearest first. Siblings share one tuple."""
        if (parent := self._known[pid].ppid) not in self._lineages:
            lineage, above = {}, parent
            # Parents are read at different times, so reused PIDs can form a loop.
            while above in self._known and above not in lineage:
                lineage[above] = self._known[above].ppid
                above = lineage[above]
            self._lineages[parent] = tuple(lineage)
        return self._lineages[parent]


def _read_allowed_cpus(pid: int) -> frozenset[int]:
    try:
        return frozenset(os.sched_getaffinity(pid))
    except OSError:
        return frozenset()
