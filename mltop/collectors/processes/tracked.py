"""Caches what seldom changes about a process, with checks that grow rarer as the process ages."""

import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timezone

import psutil

from mltop.collectors.cpu_clock import CpuClock
from mltop.collectors.descriptors import held_by
from mltop.collectors.processes.cgroups import parse_owner
from mltop.collectors.processes.stat import TICKS_PER_S, Stat, read_memory, read_size, read_stat
from mltop.collectors.sysfs import read_small, read_text, read_thread_names
from mltop.model.process import Process
from mltop.model.readings import ProcessReading
from mltop.model.secrets.commands import mask_command
from mltop.model.text import valid

COMMAND_LIMIT = 8192
# TF_CONFIG lists every task of a cluster. With 4 KiB pages, Linux refuses a longer variable.
VALUE_LIMIT = 128 * 1024
# A young process may still be importing its framework. An old one seldom changes, but a notebook can.
_MAX_INTERVAL_S = 10
_STARTUP_S = 60
_MOST_LOCKED_SHARE, _PRIVATE_INTERVAL_S, _LARGEST_WALKED_BYTES = 0.02, 0.5, 4 * 2**30
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost")
_GPU_CONTROL_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel gives the first one a fixed inode number


class TrackedProcess:
    """One process. Its methods raise OSError or psutil.Error once it has ended, even if its PID is reused."""

    def __init__(self, pid: int) -> None:
        self.pid, self.folder = pid, f"/proc/{pid}"
        stat = read_stat(self.folder)
        self.started_ticks, self.ppid = stat.started_ticks, stat.ppid
        self.start_time = datetime.fromtimestamp(
            round(_boot_time() + stat.started_ticks / TICKS_PER_S, 2), timezone.utc
        )
        self.frameworks: tuple[str, ...] = ()
        self._engine: str | None = None
        self.framework: str | None = None
        self._titled: tuple[bytes, bytes] | None = None  # its name and layout when `_engine` was found
        self.python = False
        self._holds_gpu = False
        self.cgroups = ""  # as of the last description
        self.examine_at = 0.0
        self._mapped_bytes = 0  # as for kernel threads, which are never searched
        self._program: str | None = None
        self._description: Process | None = None
        self._described: tuple[object, ...] | None = None  # the inputs of the description
        self._may_have_changed = True
        self._environment: dict[str, str] | None = None
        self._name = b""
        self._thread_counts: Counter[str] = Counter()
        self._searched_threads = 0
        self.private_bytes: int | None = None
        self.private_due_at = 0.0
        self.clock = CpuClock(pid)
        self.asleep: tuple[ProcessReading, Stat] | None = None  # its last reading, until it runs or is examined

    @functools.cached_property
    def handle(self) -> psutil.Process:
        handle = psutil.Process(self.pid)
        self.read()
        return handle

    def read(self) -> Stat:
        if (stat := read_stat(self.folder)).started_ticks != self.started_ticks:
            raise ProcessLookupError
        self.ppid = stat.ppid
        return stat

    def examine_soon(self) -> None:
        self.examine_at = 0.0

    def examine(self, libraries: Mapping[str, str], engine_of: Callable[[Sequence[str]], str | None]) -> None:
        stat = self.read()
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - stat.started_ticks / TICKS_PER_S
        self.examine_at = time.monotonic() + min(age_s / 4, _MAX_INTERVAL_S)
        self._may_have_changed, self.asleep = True, None
        if self._description is None:
            self._environment = None
        if not self._thread_counts or age_s < _STARTUP_S:
            self._searched_threads = 0  # a thread is named only after it starts
        if not stat.mapped_bytes:
            return
        if (stat.name, stat.layout) != self._titled or age_s < _STARTUP_S:  # a new title changes the name too
            command = read_small(f"{self.folder}/cmdline", COMMAND_LIMIT).decode(errors="replace")
            self._titled, self._engine = (stat.name, stat.layout), engine_of(command.split("\0"))
        if (program := self._identify_program()) != self._program:
            self._thread_counts.clear()
        settled = self.frameworks and age_s > _STARTUP_S and program == self._program
        if stat.mapped_bytes != self._mapped_bytes and not settled:
            self._mapped_bytes, self._program = stat.mapped_bytes, program
            self._search_maps(libraries, stat.name)
        self.framework = self._engine or next(iter(self.frameworks), None)

    def describe(self, stat: Stat) -> Process:
        """Return the process's identity (user, command, owner, frameworks), without its counters."""
        if self._description and stat.name != self._name:
            self.examine_soon()  # a new name can mean a new program
        elif self._description and not self._may_have_changed:
            return self._description
        self._name, self._may_have_changed = stat.name, False
        self.cgroups = read_text(f"{self.folder}/cgroup") or ""
        command = read_small(f"{self.folder}/cmdline", COMMAND_LIMIT)
        sources = (
            stat.name,
            stat.layout,
            command,
            self.cgroups,
            os.stat(self.folder).st_uid,
            self.frameworks,
            self._engine,
        )
        if self._description is None or sources != self._described:
            self._described, self._environment = sources, None
            self._description = Process(
                pid=self.pid,
                start_time=self.start_time,
                user=valid(self.handle.username()),
                name=valid(self.handle.name()),
                command=_masked_command(self.handle.cmdline()),
                owner=parse_owner(self.cgroups),
                framework=self.framework,
                loaded_frameworks=self.frameworks,
            )
        return self._description

    def environment(self, variables: Collection[str]) -> dict[str, str]:
        if self._environment is None:
            try:
                environment = self.handle.environ()
            except psutil.AccessDenied:
                environment = {}
            self._environment = {
                name: valid(value[:VALUE_LIMIT]) for name, value in environment.items() if name in variables
            }
        return self._environment

    def count_threads(self, names: Collection[str]) -> Counter[str]:
        """Return the most threads of each of these names that an ML process has had at once."""
        # The link count follows the number of threads, and costs far less than their names.
        if self.framework and (count := os.stat(f"{self.folder}/task").st_nlink) != self._searched_threads:
            self._searched_threads = count
            self._thread_counts |= Counter(name for name in read_thread_names(self.pid) if name in names)
        return self._thread_counts

    def read_private(self) -> None:
        """Update `private_bytes`. The kernel walks the page tables for it, and the process's own `mmap` waits."""
        began, is_small = time.thread_time(), read_memory(self.folder)[0] <= _LARGEST_WALKED_BYTES
        self.private_bytes = read_size(f"{self.folder}/smaps_rollup", b"Private_Dirty") if is_small else None
        rest_s = (time.thread_time() - began) / _MOST_LOCKED_SHARE
        self.private_due_at = time.monotonic() + max(rest_s, _PRIVATE_INTERVAL_S)

    def may_use_gpu(self) -> bool:
        """Return whether a driver that lists this PID means this process. Many list the host's PIDs in a container."""
        if self._holds_gpu:
            return True
        try:
            self._holds_gpu = any(target.startswith(_GPU_DEVICES) for _, target in held_by(self.pid))
        except OSError:  # another user's process
            return _in_host_pid_namespace()
        return self._holds_gpu

    def _identify_program(self) -> str | None:
        try:
            return os.readlink(f"{self.folder}/exe")  # psutil would cache it across an exec
        except OSError:
            return None

    def _search_maps(self, libraries: Mapping[str, str], name: bytes) -> None:
        # psutil reads `smaps`, which walks the job's page tables while holding its memory lock.
        try:
            with open(f"{self.folder}/maps", "rb") as file:
                maps = file.read()
        except PermissionError:
            self.python = name.startswith((b"python", b"pt_"))
            return
        found = (framework for library, framework in libraries.items() if f"/{library}".encode() in maps)
        self.frameworks = tuple(dict.fromkeys(found))
        self.python = b"/libpython" in maps or b"/bin/python" in maps or b".cpython-" in maps


def has_gpu_devices() -> bool:
    return any(map(os.path.exists, _GPU_CONTROL_NODES))


def _in_host_pid_namespace() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
    except OSError:  # a kernel without PID namespaces
        return True


def _masked_command(arguments: list[str]) -> tuple[str, ...]:
    if arguments and not any(arguments[1:]):  # a process that sets its title blanks the rest of its command line
        arguments = [arguments[0].rstrip()]
    # Masking sees a little more than is kept, so that a secret across the limit is still recognized.
    masked = mask_command(map(valid, _cut(arguments, COMMAND_LIMIT + 1024)))
    return tuple(_cut(masked, COMMAND_LIMIT))


def _cut(arguments: Collection[str], limit: int) -> list[str]:
    joined = "\0".join(arguments)
    return (joined if len(joined) <= limit else joined[: limit - 1] + "…").split("\0") if arguments else []


def _boot_time() -> float:
    """Return the boot time. It changes only when the clock is set, so a process keeps its start time."""
    if abs(_first_boot_time() - _first_boot_time.__wrapped__()) > 1:
        _first_boot_time.cache_clear()
    return _first_boot_time()


@functools.cache
def _first_boot_time() -> float:
    """Return the boot time. psutil's whole seconds are too coarse to tell if a file changed after a start."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
