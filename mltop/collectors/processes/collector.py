"""Finds the processes that matter among all others, and reads their figures."""

import os
import time
from collections.abc import Collection, Iterator, Mapping

import psutil
from msgspec.structs import replace

from mltop.collectors.processes.gpu_access import GpuPidCheck
from mltop.collectors.processes.known import KnownProcess
from mltop.collectors.processes.threads import read_threads
from mltop.model.process import ProcessKey
from mltop.model.readings import ProcessReading


class ProcessCollector:
    def __init__(
        self, libraries: Mapping[str, str], variables: Collection[str], group_threads: Collection[str] = ()
    ) -> None:
        """`libraries` maps a library's file name to its framework, in order of precedence.

        Of each environment, only `variables` are kept.
        """
        self._libraries = libraries
        self._variables = variables
        self._group_threads = group_threads
        self._known: dict[int, KnownProcess] = {}
        self._gpu_check = GpuPidCheck()
        self.detailed_pids: Collection[int] = ()  # whose threads are read

    def read(self, asked_pids: Collection[int], gpu_pids: Collection[int]) -> tuple[ProcessReading, ...]:
        """ML processes, their parents, and the asked PIDs with the Python processes below them."""
        self._scan()
        pids = {pid for pid, known in self._known.items() if known.framework or pid in gpu_pids}
        pids |= {self._known[pid].ppid for pid in pids} | set(asked_pids)
        if asked_pids:
            pids |= {
                pid
                for pid, known in self._known.items()
                if known.python and self._is_below(pid, asked_pids) and not self._is_below(pid, [os.getpid()])
            }
        readings = (self._read(pid, pid in gpu_pids) for pid in sorted(pids & self._known.keys()))
        return tuple(reading for reading in readings if reading)

    def find(self, key: ProcessKey) -> psutil.Process:
        """Raises NoSuchProcess if the PID has passed to another process."""
        known = self._known.get(key[0])
        if known is None or known.start_time != key[1] or not known.handle.is_running():
            raise psutil.NoSuchProcess(key[0])
        return known.handle

    def _scan(self) -> None:
        found = {}
        for pid in psutil.pids():
            try:
                known = self._known.get(pid)
                if known is None or (known.due and not known.handle.is_running()):
                    known = KnownProcess(pid)
                if known.due:
                    known.examine(self._libraries)
                found[pid] = known
            except (psutil.Error, OSError):
                continue  # it has just ended, or /proc hides it
        self._known = found

    def _read(self, pid: int, listed_by_driver: bool) -> ProcessReading | None:
        known = self._known[pid]
        try:
            with known.handle.oneshot():
                state, name, times = known.handle.status(), known.handle.name(), known.handle.cpu_times()
                read_at = time.monotonic()
                known.ppid = known.handle.ppid()
                rss_bytes, thread_count = known.handle.memory_info().rss, known.handle.num_threads()
            if state == psutil.STATUS_ZOMBIE:
                return None
            process, environment = known.describe(name, self._variables)
            has_group_thread = known.has_thread(self._group_threads)
            disk_read_bytes, read_bytes = _read_io(known.handle)
        except (psutil.Error, OSError):
            known.examine_soon()  # the PID may have passed to another process
            return None
        return ProcessReading(
            process=replace(process, ppid=known.ppid, state=state, rss_bytes=rss_bytes, thread_count=thread_count),
            read_at=read_at,
            cpu_s=times.user + times.system,
            disk_read_bytes=disk_read_bytes,
            read_bytes=read_bytes,
            threads=read_threads(pid) if pid in self.detailed_pids else None,
            ancestors=tuple(self._ancestors(pid)),
            environment=environment,
            has_group_thread=has_group_thread,
            python=known.python,
            may_use_gpu=not listed_by_driver or self._gpu_check.accepts(known),
        )

    def _is_below(self, pid: int, roots: Collection[int]) -> bool:
        return pid in roots or any(ancestor in roots for ancestor in self._ancestors(pid))

    def _ancestors(self, pid: int) -> Iterator[int]:
        seen = {pid}  # parents are read at different times, so reused PIDs can form a loop
        while (pid := self._known[pid].ppid) in self._known and pid not in seen:
            seen.add(pid)
            yield pid


def _read_io(handle: psutil.Process) -> tuple[int | None, int | None]:
    try:
        counters = handle.io_counters()
    except (psutil.AccessDenied, AttributeError):  # psutil lacks the method on kernels without I/O accounting
        return None, None
    return counters.read_bytes, counters.read_chars
