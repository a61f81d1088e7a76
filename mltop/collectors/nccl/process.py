"""Tracks NCCL in one process, with checks that grow rarer as the process ages."""

import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from mltop.collectors.cpu_clock import CpuClock
from mltop.collectors.job_files import JobFiles
from mltop.collectors.nccl.inspector import InspectorFiles
from mltop.collectors.nccl.library import Mappings, oldest_version, read_mappings
from mltop.collectors.nccl.log import DebugLog
from mltop.collectors.nccl.settings import Settings, for_display, read_settings
from mltop.collectors.sysfs import read_thread_names
from mltop.model.nccl import InspectorReading, Nccl, NcclReading
from mltop.model.process import ProcessKey

FILES_EVERY_S = 2.0
# A young process may still be loading its libraries. An old one seldom does, but a notebook can.
_MAX_INTERVAL_S = 20
_TORCH_THREADS = ("pt_nccl_watchdg", "pt_nccl_heartbt")


class NcclProcess:
    def __init__(self, key: ProcessKey) -> None:
        self._pid, self._started = key[0], key[1].timestamp()
        self._started_at = time.monotonic() - max(time.time() - self._started, 0)  # the wall clock can be set back
        self._examine_at = self._read_at = 0.0
        self._clock = CpuClock(self._pid)
        self._code_size: list[str] | None = None
        self.mappings = Mappings()
        self._nccl_user: _NcclUser | None = None
        self.reading: NcclReading | None = None
        self.denied = False

    @property
    def due_at(self) -> float:
        return min(self._examine_at, self._read_at) if self._nccl_user else self._examine_at

    @property
    def unfinished(self) -> bool:
        return not self._examine_at or bool(self._nccl_user and self._nccl_user.log.behind)

    def update(self, gpu_uuids: Sequence[str]) -> None:
        now = time.monotonic()
        age_s = now - self._started_at
        try:
            if now >= self._examine_at:
                self._examine_at = now + min(age_s / 4, _MAX_INTERVAL_S)
                if self._clock.has_run() or self._nccl_user or self.denied:
                    self._examine(gpu_uuids)
            self.reading = self._nccl_user.read(self.mappings) if self._nccl_user else None
            self.denied = False
        except OSError as error:
            self.denied = isinstance(error, PermissionError)
            self._nccl_user = self.reading = self._code_size = None
        self._read_at = now if self.unfinished else now + min(age_s / 4, FILES_EVERY_S)

    def forget_calls(self) -> None:
        """Drop Inspector's calls from the reading, so that each is reported once."""
        if self.reading and self.reading.inspector.calls:
            self.reading = replace(self.reading, inspector=InspectorReading())

    def _examine(self, gpu_uuids: Sequence[str]) -> None:
        files = JobFiles(self._pid)
        # Far cheaper than the maps, and it changes whenever a library is loaded.
        code_size = files.status.get("VmLib") or files.status.get("VmSize")
        if code_size != self._code_size:
            before, self._code_size, self.mappings = self.mappings, code_size, read_mappings(self._pid)
            if (before.libraries, before.frameworks) != (self.mappings.libraries, self.mappings.frameworks):
                self._nccl_user = None
        mappings = self.mappings
        if not self._nccl_user and (mappings.libraries or mappings.frameworks or mappings.in_use or mappings.gpu):
            self._nccl_user = _NcclUser(files, self._started)
        if self._nccl_user:
            self._nccl_user.examine(files, mappings, gpu_uuids)


class _NcclUser:
    """The settings, log and Inspector files of a process that has loaded NCCL, or may have it linked in."""

    def __init__(self, files: JobFiles, started: float) -> None:
        self._files, self._started = files, started
        self._settings = read_settings(files, started)
        self._namespace = os.stat(f"/proc/{files.pid}/ns/net").st_ino
        hosts = _host_names(files, self._settings)
        self.log = DebugLog(files.own_pid, hosts, started)
        self._inspector = InspectorFiles(files.own_pid, hosts[0], started)
        self._has_thread = False
        self._nccl: Nccl | None = None

    def examine(self, files: JobFiles, mappings: Mappings, gpu_uuids: Sequence[str]) -> None:
        self._files = files
        self.log.locate(files, self._settings)
        self._inspector.locate(files, self._settings, gpu_uuids, loaded=mappings.inspector)
        if mappings.frameworks and not (mappings.libraries or self._nccl):
            self._has_thread = any(name in _TORCH_THREADS for name in read_thread_names(files.pid))

    def read(self, mappings: Mappings) -> NcclReading | None:
        self.log.read(self._files)
        if not self._nccl:
            if not (mappings.libraries or mappings.in_use or self.log.facts or self._has_thread):
                return None
            version = oldest_version(self._files, mappings.libraries or mappings.frameworks, self._started)
            self._nccl = Nccl(version=version, settings_detail=self._settings.detail)
        return NcclReading(
            nccl=replace(self._nccl, settings=for_display({**self._settings.values, **self.log.settings})),
            log=self.log.facts,
            log_detail=self.log.detail,
            inspector=self._inspector.read(self._files),
            own_pid=self._files.own_pid,
            local_rank=self._settings.local_rank,
            network_namespace=self._namespace,
        )


def _host_names(files: JobFiles, settings: Settings) -> list[str]:
    """Return the job's possible host names, likeliest first. The kernel hides that of another UTS namespace."""
    names = []
    if os.stat(f"/proc/{files.pid}/ns/uts").st_ino != os.stat("/proc/self/ns/uts").st_ino:
        names.append(settings.values.get("HOSTNAME", "")[:64])
        with suppress(OSError), files.open("/etc/hostname") as file:
            names.append(os.fsdecode(file.read(64).strip()))
    return [*filter(None, names), socket.gethostname()]
