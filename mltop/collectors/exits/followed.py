"""One process that is followed to its end, and the files that tell of it alone."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors import error_files
from mltop.collectors.cgroup_limits import group_and_ancestors
from mltop.collectors.cpu_clock import CpuClock
from mltop.collectors.exits.log_file import LogFile, OpenScanner
from mltop.collectors.exits.oom_kills import Chain
from mltop.collectors.exits.slurm_reason import SlurmReason
from mltop.collectors.exits.status import Life
from mltop.collectors.job_files import JobFiles
from mltop.collectors.sysfs import read_text
from mltop.model.ending import ExitReading
from mltop.model.log import LogEvent
from mltop.model.process import ProcessKey
from mltop.model.text import valid

_ERROR_FILE, _HOOK_FOLDER, _SLURM_JOB = "TORCHELASTIC_ERROR_FILE", "MLTOP_ERRORS", "SLURM_JOB_ID"
_LONGEST_TRUST_S = 60
_VARIABLE = re.compile(f"\0({_ERROR_FILE}|{_HOOK_FOLDER}|{_SLURM_JOB})=([^\0]*)")


class Followed:
    def __init__(self, key: ProcessKey, sysfs: Path, now: float, on_exit: Callable[[], None], *, worker: bool) -> None:
        """Another thread calls `on_exit` at the exit, unless it is a worker's or the kernel has no pidfds."""
        self.key, self.worker, self._tell = key, worker, on_exit
        self.first_seen = self.look_at = now  # these times are monotonic
        self.started = now - max(time.time() - key[1].timestamp(), 0)
        self.life = Life(key[0], max(self.started, now - 1), self._on_exit)
        self._sysfs, self._cgroups = sysfs, ""
        self.chain: Chain = ()
        self._locate()
        self._clock, self._trusted_until = CpuClock(key[0]), now
        self.files: JobFiles | None = None
        self.slurm_job: str | None = None
        self.reason: SlurmReason | None = None
        self.logs: dict[LogFile, None] = {}  # an ordered set
        self.raised_at: float | None = None
        self.oom_kill: LogEvent | None = None
        self.reading: ExitReading | None = None
        self.changed_at = 0.0
        self.released = False
        self.folders: dict[str, int] = {}  # by an error file's path, an O_PATH handle that outlasts the container
        self._texts: dict[str, bytes] = {}
        self._events: dict[str, tuple[LogEvent, ...]] = {}
        self._lock = threading.Lock()

    def may_have_changed(self, now: float) -> bool:
        """Return whether to `look` again. Only others can change anything while it sleeps, and they seldom do."""
        if changed := self._clock.has_run() or now >= self._trusted_until or self.files is None:
            self._trusted_until = now + min(now - self.started, _LONGEST_TRUST_S)
        return changed

    def look(self, *, may_hold: bool) -> JobFiles:
        """Note its cgroup, and what its environment names. Raises OSError."""
        self.files = files = JobFiles(self.key[0])
        self._locate()
        variables, view = _read_variables(files.pid), files
        if variables is None:  # a zombie has none, and the command of `mltop watch` can be one from the start
            variables, view = {_HOOK_FOLDER: os.environ.get(_HOOK_FOLDER, "")}, files.rooted("/")
        self.slurm_job = variables.get(_SLURM_JOB, self.slurm_job)
        hook_folder = variables.get(_HOOK_FOLDER)
        for path in (variables.get(_ERROR_FILE), hook_folder and f"{hook_folder}/{files.own_pid}.log"):
            if path and may_hold and path not in self.folders:
                with contextlib.suppress(OSError), view.folder(os.path.dirname(path)) as folder, self._lock:
                    self.folders[path] = os.open(folder, os.O_PATH)
        return files

    def own_events(self, open_scanner: OpenScanner) -> list[LogEvent]:
        """Return the exceptions in its error files."""
        self._read_error_files()
        for path in self._texts.keys() - self._events.keys():
            name = valid(path) if path.endswith(".json") else f"traceback of PID {self.key[0]}"  # the hook's soon goes
            (scanner := open_scanner(name, 1)).feed(self._texts[path])
            self._events[path] = tuple(_as_uncaught(each, path) for each in scanner.digest().events)
        return [event for _, events in sorted(self._events.items()) for event in events]

    @property
    def described_exit(self) -> bool:
        return bool(self.reading and self.reading.time)

    def release(self) -> None:
        self.released = True
        if self._lock.acquire(timeout=0.1):  # a read on a hung mount must not keep mltop from leaving
            while self.folders:
                os.close(self.folders.popitem()[1])
            self._lock.release()

    def _locate(self) -> None:
        if (cgroups := read_text(f"/proc/{self.key[0]}/cgroup")) and cgroups != self._cgroups:
            self._cgroups, self.chain = cgroups, tuple(group_and_ancestors(self._sysfs, self.key[0], cgroups, "memory"))

    def _on_exit(self) -> None:
        if self.folders:  # torchrun may delete them before the next tick
            threading.Thread(target=self._read_error_files, name="error-files", daemon=True).start()
        if not self.worker:
            self._tell()

    def _read_error_files(self) -> None:
        with self._lock:
            for path, folder in self.folders.items():
                if self.files and path not in self._texts:
                    inside = self.files.rooted(f"/proc/self/fd/{folder}")
                    with contextlib.suppress(OSError), inside.open(f"/{os.path.basename(path)}") as file:
                        data = b"" if file.predates(self.key[1].timestamp()) else file.read(error_files.MOST_BYTES)
                        if text := data if path.endswith(".log") else error_files.error_file_text(data):
                            self._texts = self._texts | {path: text}


def _read_variables(pid: int) -> dict[str, str] | None:
    """Return the few variables that say where its errors go, or None if it shows no environment."""
    try:
        environment = Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return None
    return dict(_VARIABLE.findall(os.fsdecode(b"\0" + environment))) if environment.strip(b"\0") else None


def _as_uncaught(event: LogEvent, path: str) -> LogEvent:
    line = event.line if path.endswith(".log") else replace(event.line, number=1)  # JSON has it all on one line
    return replace(event, uncaught=True, line=line, before=None)
