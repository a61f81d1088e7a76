"""What /proc tells of a process's threads and reads. None of it needs the right to attach."""

import os

from mltop.collectors.sysfs import list_names, parse_int, read_text
from mltop.model.process import OsThread
from mltop.model.readings import ThreadReading

MOST_THREADS = 1024
_STATES = {"R": "running", "S": "sleeping", "D": "disk-sleep", "T": "stopped", "t": "tracing-stop"}
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_HARDLY_RUN_S = 0.1  # most of a rank's threads only ever sleep, and are not worth a second read


def read_threads(pid: int) -> tuple[ThreadReading, ...]:
    """psutil gives threads' CPU time, but not their names or states."""
    readings = (_read_thread(f"/proc/{pid}/task/{tid}") for tid in list_names(f"/proc/{pid}/task")[:MOST_THREADS])
    return tuple(reading for reading in readings if reading)


def read_cpu_wait_s(folder: str) -> float | None:
    """One thread's time on a run queue; in a process's folder, the main thread's."""
    fields = (read_text(f"{folder}/schedstat") or "").split()
    # A kernel that has the file but keeps no statistics prints three zeros.
    wait_ns = parse_int(fields[1]) if len(fields) >= 3 and fields[2] != "0" else None
    return None if wait_ns is None else wait_ns / 1e9


def _read_thread(folder: str) -> ThreadReading | None:
    if not (stat := read_text(f"{folder}/stat")):
        return None
    head, _, rest = stat.rpartition(")")
    tid, _, name = head.partition(" (")
    fields = rest.split()
    # The kernel function that it sleeps in tells a disk or a network file system from a lock. It reads 0 if hidden.
    place = read_text(f"{folder}/wchan") if fields[0] == "D" or folder.endswith(f"/{tid}/task/{tid}") else None
    thread = OsThread(
        tid=int(tid), name=name, state=_STATES.get(fields[0], fields[0]), waits_in=place if place != "0" else None
    )
    cpu_s = (int(fields[11]) + int(fields[12])) / TICKS_PER_S
    return ThreadReading(thread, cpu_s, read_cpu_wait_s(folder) if cpu_s >= _HARDLY_RUN_S else None)
