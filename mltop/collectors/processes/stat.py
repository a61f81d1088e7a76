"""The counters of a process and its threads, straight from /proc. psutil takes five times as long for each."""

import os
import resource
from typing import NamedTuple

from mltop.collectors.sysfs import MAX_THREADS, list_names, read_small, read_text
from mltop.model.process import OsThread
from mltop.model.readings import ThreadReading

_MIN_CPU_S = 0.1  # most of a rank's threads only ever sleep, and are not worth a second read
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_STATES = {
    b"R": "running",
    b"S": "sleeping",
    b"D": "disk-sleep",
    b"T": "stopped",
    b"t": "tracing-stop",
    b"Z": "zombie",
    b"X": "dead",
    b"I": "idle",
    b"P": "parked",
}


class Stat(NamedTuple):
    """The fields of /proc/PID/stat, for a process or one thread."""

    name: bytes
    state: str
    ppid: int
    cpu_s: float
    reaped_s: float  # the CPU time of the children that it has waited for
    thread_count: int
    started_ticks: int
    mapped_bytes: int
    caught_signals: int  # a bit for each, from signal 1 on
    layout: bytes  # where its arguments and its environment lie, which exec changes


def read_stat(folder: str) -> Stat:
    """Parse the `stat` file in a process's or a thread's folder. Raises OSError."""
    head, _, rest = read_small(f"{folder}/stat").rpartition(b")")
    if not head:
        raise ProcessLookupError
    fields = rest.split(None, 45)
    return Stat(
        head.partition(b"(")[2],
        _STATES.get(fields[0]) or fields[0].decode(),
        int(fields[1]),
        (int(fields[11]) + int(fields[12])) / TICKS_PER_S,
        (int(fields[13]) + int(fields[14])) / TICKS_PER_S,
        int(fields[17]),
        int(fields[19]),
        int(fields[20]),
        int(fields[31]),
        fields[-1],
    )


def read_memory(folder: str) -> tuple[int, int, int]:
    """Return the resident bytes, those of them that no file backs, and the writable ones. Raises OSError."""
    _, resident, shared, _, _, data, _ = read_small(f"{folder}/statm").split()
    return int(resident) * _PAGE_BYTES, max(int(resident) - int(shared), 0) * _PAGE_BYTES, int(data) * _PAGE_BYTES


def read_size(path: str, label: bytes) -> int | None:
    """Return the bytes on a line of `status` or `smaps_rollup`, or None if that cannot be read."""
    try:
        return 1024 * int(read_small(path, 8192).partition(b"\n%b:" % label)[2].split(None, 1)[0])
    except (OSError, IndexError):
        return None


def read_open_files(pid: int) -> tuple[int | None, int | None]:
    """Return the number of open descriptors, and their limit. From Linux 6.2 on, the folder's size is that number."""
    try:
        count = os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
        return count, resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
    except OSError:
        return None, None


def read_io(folder: str) -> tuple[int | None, int | None, int | None]:
    """Return the bytes fetched from storage, read and written. They are unknown for another user's process."""
    try:
        fields = read_small(f"{folder}/io").split()
        return int(fields[9]), int(fields[1]), int(fields[3])
    except (OSError, IndexError):
        return None, None, None


def read_cpu_wait_s(folder: str) -> float | None:
    """Return a thread's time on a run queue. In a process's folder, that is the main thread's."""
    try:
        _, wait_ns, timeslices = read_small(f"{folder}/schedstat").split()[:3]
        # A kernel that has the file but keeps no statistics prints three zeros.
        return None if timeslices == b"0" else int(wait_ns) / 1e9
    except (OSError, ValueError):
        return None


def read_threads(pid: int) -> tuple[ThreadReading, ...]:
    """Return a process's threads. psutil gives their CPU time, but not their names or states."""
    readings = (_read_thread(pid, int(tid)) for tid in list_names(f"/proc/{pid}/task")[:MAX_THREADS])
    return tuple(reading for reading in readings if reading)


def _read_thread(pid: int, tid: int) -> ThreadReading | None:
    try:
        stat = read_stat(folder := f"/proc/{pid}/task/{tid}")
    except OSError:
        return None
    # The kernel function that it sleeps in tells a disk or a network file system from a lock. It reads 0 if hidden.
    wchan = read_text(f"{folder}/wchan") if stat.state == "disk-sleep" or tid == pid else None
    thread = OsThread(
        tid=tid, name=stat.name.decode(errors="replace"), state=stat.state, waits_in=wchan if wchan != "0" else None
    )
    return ThreadReading(thread, stat.cpu_s, read_cpu_wait_s(folder) if stat.cpu_s >= _MIN_CPU_S else None)
