"""Launchers that have no ranks yet, or none any more. They have loaded PyTorch, and would pass for jobs."""

import re
from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import replace

from mltop.model.process import Process, ProcessKey

_COMMAND = re.compile(
    r"(\S*python[\d.]* (-[BEIOsu]+ )*)?"
    r"((\S*/)?(torchrun|deepspeed|horovodrun|accelerate launch|fabric run)"
    r"|-m (torch\.distributed\.(run|launch)|accelerate\.commands\.launch|deepspeed\.launcher\.(runner|launch))) "
)
# One that has started no rank by then is judged like any process, since it may be stuck in its rendezvous.
STARTING_S = 60


class LaunchCommands:
    """Remembers which launchers have had ranks."""

    def __init__(self) -> None:
        self._launched: set[ProcessKey] = set()

    def mark(self, processes: Iterable[Process], now: datetime) -> tuple[Process, ...]:
        """Return the processes, with the role `launcher` for those whose command says so."""
        processes = tuple(processes)
        parents = {each.ppid for each in processes}
        known = {each.key: each for each in processes if not each.on_gpu and _runs_launcher(each)}
        self._launched = {key for key, each in known.items() if key in self._launched or each.pid in parents}
        starting = {key for key, each in known.items() if (now - each.start_time).total_seconds() < STARTING_S}
        return tuple(
            replace(each, role="launcher", job=None, rank=None, rank_inferred=False, world_size=None)
            if each.role != "launcher" and (each.key in self._launched or each.key in starting)
            else each
            for each in processes
        )


def _runs_launcher(process: Process) -> bool:
    return bool(_COMMAND.match(" ".join(each[-200:].replace(" ", "_") for each in process.command[:6]) + " "))
