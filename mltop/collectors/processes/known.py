"""What seldom changes about one process, and when to look again."""

import functools
import os
import time
from collections.abc import Collection, Mapping
from datetime import datetime, timezone

import psutil

from mltop.collectors.processes.cgroups import parse_owner
from mltop.collectors.processes.threads import MOST_THREADS
from mltop.collectors.sysfs import list_names, read_text
from mltop.model.process import Process
from mltop.model.secrets import mask_command
from mltop.model.text import valid

COMMAND_LIMIT = 8192
# TF_CONFIG lists every task of a cluster. With 4 KiB pages, Linux refuses a longer variable.
VALUE_LIMIT = 128 * 1024
# A young process may still be importing its framework. An old one seldom changes, but a notebook can.
_LONGEST_PAUSE_S = 10
_STARTUP_S = 60


class KnownProcess:
    def __init__(self, pid: int) -> None:
        self.handle = psutil.Process(pid)
        self._started = self.handle.create_time() + _boot_time_error()
        self.start_time = datetime.fromtimestamp(round(self._started, 2), timezone.utc)
        self.ppid = 0
        self.frameworks: tuple[str, ...] = ()
        self.python = False
        self.holds_gpu = False
        self.cgroups = ""  # as of the last description
        self._examine_at = 0.0
        self._mapped_bytes = 0  # as for kernel threads, which are never searched
        self._program: str | None = None
        self._description: Process | None = None
        self._environment: dict[str, str] | None = None
        self._name = ""
        self._has_group_thread = False
        self._searched_threads = 0

    @property
    def framework(self) -> str | None:
        return self.frameworks[0] if self.frameworks else None

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._examine_at

    def examine_soon(self) -> None:
        self._examine_at = 0.0

    def examine(self, libraries: Mapping[str, str]) -> None:
        age_s = time.time() - self._started
        self._examine_at = time.monotonic() + min(age_s / 4, _LONGEST_PAUSE_S)
        self._description = self._environment = None
        self._searched_threads = 0  # a thread is named only after it starts
        self.ppid = self.handle.ppid()
        mapped_bytes, program = self.handle.memory_info().vms, self._identify_program()
        if program != self._program:
            self._has_group_thread = False
        settled = self.framework and age_s > _STARTUP_S and program == self._program
        if mapped_bytes != self._mapped_bytes and not settled:
            self._mapped_bytes, self._program = mapped_bytes, program
            self._search_maps(libraries)

    def describe(self, name: str) -> Process:
        """The process without its changing figures."""
        if self._description is None or name != self._name:
            if self._description:
                self.examine_soon()  # a new name can mean a new program
                self._environment = None
            self._name = name
            self.cgroups = read_text(f"/proc/{self.handle.pid}/cgroup") or ""
            self._description = Process(
                pid=self.handle.pid,
                start_time=self.start_time,
                user=valid(self.handle.username()),
                name=valid(name),
                command=_limited(self.handle.cmdline()),
                owner=parse_owner(self.cgroups),
                framework=self.framework,
                loaded_frameworks=self.frameworks,
            )
        return self._description

    def environment(self, variables: Collection[str]) -> dict[str, str]:
        if self._environment is None:
            self._environment = self._read_environment(variables)
        return self._environment

    def has_thread(self, names: Collection[str]) -> bool:
        """Whether an ML process has ever had a thread with one of these names."""
        if self.frameworks and not self._has_group_thread:
            folder = f"/proc/{self.handle.pid}/task"
            # The link count follows the number of threads, and costs far less than their names.
            if (count := os.stat(folder).st_nlink) != self._searched_threads:
                self._searched_threads = count
                found = (read_text(f"{folder}/{tid}/comm") for tid in list_names(folder)[:MOST_THREADS])
                self._has_group_thread = any(name in names for name in found)
        return self._has_group_thread

    def _identify_program(self) -> str | None:
        try:
            return os.readlink(f"/proc/{self.handle.pid}/exe")  # psutil would cache it across an exec
        except OSError:
            return None

    def _search_maps(self, libraries: Mapping[str, str]) -> None:
        # psutil reads `smaps`, which walks the job's page tables while holding its memory lock.
        try:
            with open(f"/proc/{self.handle.pid}/maps", "rb") as file:
                maps = file.read()
        except PermissionError:
            self.python = self.handle.name().startswith(("python", "pt_"))
            return
        found = (name for library, name in libraries.items() if f"/{library}".encode() in maps)
        self.frameworks = tuple(dict.fromkeys(found))
        self.python = b"/libpython" in maps or b"/bin/python" in maps or b".cpython-" in maps

    def _read_environment(self, variables: Collection[str]) -> dict[str, str]:
        try:
            environment = self.handle.environ()
        except psutil.AccessDenied:
            return {}
        return {name: valid(value[:VALUE_LIMIT]) for name, value in environment.items() if name in variables}


def _limited(arguments: list[str]) -> tuple[str, ...]:
    # Masking sees a little more than is kept, so that a secret across the limit is still recognized.
    masked = mask_command(map(valid, _cut(arguments, COMMAND_LIMIT + 1024)))
    return tuple(_cut(masked, COMMAND_LIMIT))


def _cut(arguments: Collection[str], limit: int) -> list[str]:
    joined = "\0".join(arguments)
    return (joined if len(joined) <= limit else joined[: limit - 1] + "…").split("\0") if arguments else []


@functools.cache
def _boot_time_error() -> float:
    """psutil counts from a boot time in whole seconds, too coarse to tell whether a file changed after a start."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
