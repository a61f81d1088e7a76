"""A process's threads, from /proc. This needs no right to attach."""

from mltop.collectors.processes.stat import read_cpu_wait_s, read_stat
from mltop.collectors.sysfs import MAX_THREADS, list_names, read_text
from mltop.model.process import OsThread
from mltop.model.readings import ThreadReading

_MIN_CPU_S = 0.1  # most of a rank's threads only ever sleep, and are not worth a second read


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
