"""NCCL in each listed process, from /proc and from the files that the job writes."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mltop.collectors.nccl.process import NcclProcess
from mltop.model.nccl import NcclReading
from mltop.model.process import ProcessKey

_BUDGET_S = 0.1


class NcclReadings(NamedTuple):
    found: dict[ProcessKey, NcclReading]
    denied: frozenset[ProcessKey] = frozenset()
    gpu_mapped: Mapping[ProcessKey, bool | None] = {}  # whether each has mapped a GPU's device file
    unfinished: int = 0  # processes not yet looked at, or with more of their log to read


class NcclCollector:
    def __init__(self) -> None:
        self._processes: dict[ProcessKey, NcclProcess] = {}

    def read(self, gpu_uuids: Mapping[ProcessKey, Sequence[str]]) -> NcclReadings:
        """Update the processes that are due, for a bounded time. The rest come first in the next read."""
        processes = self._processes = {key: self._processes.get(key) or NcclProcess(key) for key in gpu_uuids}
        began = time.monotonic()
        for process in processes.values():
            process.forget_calls()
        for key in sorted(processes, key=lambda key: processes[key].due_at):
            if processes[key].due_at > began or time.monotonic() > began + _BUDGET_S:
                break
            processes[key].update(gpu_uuids[key])
        return NcclReadings(
            found={key: process.reading for key, process in processes.items() if process.reading},
            denied=frozenset(key for key, process in processes.items() if process.denied),
            gpu_mapped={key: process.mappings.gpu for key, process in processes.items()},
            unfinished=sum(process.unfinished for process in processes.values()),
        )
