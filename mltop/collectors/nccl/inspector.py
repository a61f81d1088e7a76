"""Finds and follows the files that NCCL's Inspector plugin writes for one process."""

import re
from collections.abc import Sequence

from mltop.collectors.descriptors import held_by
from mltop.collectors.job_files import JobFiles, Place
from mltop.collectors.nccl.inspector_formats import parse_calls, parse_means
from mltop.collectors.nccl.settings import Settings
from mltop.collectors.nccl.tail import Reach, Tail, predates
from mltop.model.nccl import Collective, InspectorReading

REACH = Reach(step_bytes=2**19, head_bytes=0, backlog_bytes=2**19)

_INTERVAL = "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
_ENABLE = (
    "Needs NCCL's Inspector plugin (2.28.3 or later). Start the job with NCCL_PROFILER_PLUGIN set to the path of "
    f"libnccl-profiler-inspector.so, NCCL_INSPECTOR_ENABLE=1 and {_INTERVAL}=500: by default it writes only at "
    "teardown."
)
_TEARDOWN = f"By default Inspector writes only at teardown. Start the job with {_INTERVAL}=500."
_NO_THREAD = "Inspector writes no files with NCCL_INSPECTOR_DUMP_THREAD_ENABLE=0 or NCCL_INSPECTOR_OTEL_EXPORT=1."
_NO_FILE = "Inspector has written no file so far. Check NCCL_PROFILER_PLUGIN and NCCL_INSPECTOR_DUMP_DIR."
_PROMETHEUS_FILE = re.compile(r"/nccl_inspector_metrics_[\w-]+\.prom$")


class InspectorFiles:
    def __init__(self, own_pid: int, host: str, started: float) -> None:
        self._ending = f"-pid{own_pid}.log"
        self._host = host
        self._started = started
        self._tail = Tail(REACH, started)
        self._places: Sequence[Place] = ()
        self._prometheus = False
        self._interval_s = 0.0
        self._means: dict[Place, tuple[int, list[Collective]]] = {}
        self._idle = InspectorReading(detail=_ENABLE)

    def locate(self, files: JobFiles, settings: Settings, gpu_uuids: Sequence[str], *, loaded: bool) -> None:
        enabled = settings.number("NCCL_INSPECTOR_ENABLE")
        if not (enabled or loaded) or any(isinstance(place, int) for place in self._places):
            return
        interval_us = settings.number(_INTERVAL, -1)
        self._interval_s = max(interval_us, 0) / 1e6
        silent = settings.number("NCCL_INSPECTOR_OTEL_EXPORT") or not settings.number(
            "NCCL_INSPECTOR_DUMP_THREAD_ENABLE", 1
        )
        detail = _NO_THREAD if silent else _TEARDOWN if interval_us < 0 else _NO_FILE
        self._idle = InspectorReading(detail=detail if enabled else _ENABLE)

        # The plugin keeps its files open, which also finds those of a program that set the variables itself.
        held = list(held_by(files.pid))
        lines = [number for number, target in held if target.endswith(self._ending)]
        means = [number for number, target in held if _PROMETHEUS_FILE.search(target)]
        job = settings.number("SLURM_JOBID") if "SLURM_JOBID" in settings.values else "unknown-jobid"
        folder = settings.values.get("NCCL_INSPECTOR_DUMP_DIR", f"nccl-inspector-{job}")
        self._prometheus = not lines and bool(means or settings.number("NCCL_INSPECTOR_PROM_DUMP"))
        if self._prometheus:
            names = [f"{folder}/nccl_inspector_metrics_{uuid.removeprefix('GPU-')}.prom" for uuid in gpu_uuids]
            self._places = means or names
        else:
            self._places = lines[:1] or [f"{folder}/{self._host}{self._ending}"]

    def read(self, files: JobFiles) -> InspectorReading:
        try:
            if self._places:
                return self._read_means(files) if self._prometheus else self._read_calls(files)
        except FileNotFoundError:
            self._places = ()
        except OSError as error:
            self._places = ()
            self._idle = InspectorReading(detail=f"Inspector's file cannot be read: {error.strerror}.")
        return self._idle

    def _read_calls(self, files: JobFiles) -> InspectorReading:
        with files.open(self._places[0]) as file:
            lines, skipped = self._tail.read(file)
        if predates(file, self._started):
            return self._idle
        return InspectorReading(calls=parse_calls(lines), after_gap=skipped, dump_interval_s=self._interval_s)

    def _read_means(self, files: JobFiles) -> InspectorReading:
        before, self._means = self._means, {}
        for place in self._places:
            with files.open(place) as file:
                written, means = before.get(place, (0, []))
                if written != file.status.st_mtime_ns and not predates(file, self._started):
                    means = parse_means(file.read(REACH.step_bytes))
                self._means[place] = file.status.st_mtime_ns, means
        return InspectorReading(means=tuple(each for _, means in self._means.values() for each in means))
