"""Processes as rows: ranks under their launcher, and similar ranks as one row when room is short."""

import functools
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from mltop.model.arithmetic import mean, total
from mltop.model.process import Process
from mltop.model.serving import SERVER_ROLES
from mltop.views.rank_figures import gpu_memory, mean_phases, odd_ranks

_SERVING = attrgetter("serving")
_FOLDS = (True, False), (False, True), (True, True)  # whether similar ranks share a row, and whether a server is one


class ProcessRow(NamedTuple):
    kind: str  # process, job, alike
    process: Process  # for a job its launcher, or else its first rank
    members: tuple[Process, ...]  # whose figures the row shows
    depth: int = 0
    folded: bool = False  # a job without rows for its members

    @property
    def on_gpu(self) -> bool:
        return any(each.on_gpu for each in self.members)

    @property
    def is_server(self) -> bool:
        """True if the row stands for a whole inference server."""
        return not self.depth and any(map(_SERVING, self.members))

    @property
    def key(self) -> Hashable:
        return self.process.key if self.own_process else (self.kind, self.process.job)

    @property
    def own_process(self) -> bool:
        """True if the row stands for one PID, which can then be signalled."""
        return self.kind == "process" or self.process.role == "launcher"

    @property
    def phases(self) -> dict[str, float]:
        return {phase: round(pct, 1) for phase, pct in mean_phases(self.members).items()}

    @property
    def gpu_memory_bytes(self) -> float | None:
        return self.combine(gpu_memory)

    def combine(self, figure: Callable[[Process], float | None]) -> float | None:
        """Return the figure's sum over a job's ranks, or its mean over folded ranks."""
        return (mean if self.kind == "alike" else total)(map(figure, self.members))


def short_command(process: Process) -> str:
    return shorten_command(process.command) if any(process.command) else f"[{process.name}]"


@functools.lru_cache(maxsize=512)
def shorten_command(command: tuple[str, ...]) -> str:
    """Return the command without the folders of the interpreter and the script, which would fill the column."""
    program, *arguments = command or [""]
    program = os.path.basename(program) if program.startswith("/") and " " not in program else program
    if re.fullmatch(r"python[\d.]*", program):
        script = next((position for position, each in enumerate(arguments) if not each.startswith("-")), None)
        if script is not None and arguments[script].startswith("/"):
            arguments[script] = os.path.basename(arguments[script])
            if not arguments[script].endswith(".py"):
                return " ".join(arguments[script:])
    return " ".join([program, *arguments])


def by_gpu(row: ProcessRow) -> tuple[float, int, int]:
    indices = [use.index for each in row.members for use in each.gpus]
    index = min(indices) if indices else sys.maxsize if row.on_gpu else math.inf
    if row.depth and row.process.server and row.process.role in SERVER_ROLES:
        index = SERVER_ROLES.index(row.process.role)
    return index, row.process.rank or 0 if row.depth else 0, row.process.pid


def process_rows(
    processes: Sequence[Process],
    *,
    order: Callable[[ProcessRow], Any] = by_gpu,
    reverse: bool = False,
    workers: bool = False,
    room: int | None = None,
    followed: Hashable = None,
) -> list[ProcessRow]:
    """Return the table's rows. If they exceed `room`, ranks and servers are folded, except the `followed` row."""
    jobs: defaultdict[str | None, list[Process]] = defaultdict(list)
    for process in processes:
        jobs[process.job].append(process)

    def single(process: Process, depth: int = 0) -> ProcessRow:
        return ProcessRow("process", process, (process,), depth)

    tops = [single(process) for process in jobs.pop(None, [])]
    for members in jobs.values():
        ranks = tuple(each for each in members if each.role != "launcher")
        launchers = [each for each in members if each.role == "launcher"]
        if len(members) > 1 and ranks:
            tops.append(ProcessRow("job", (launchers or ranks)[0], ranks))
            tops += map(single, launchers[1:])
        else:
            tops += map(single, members)

    def below(row: ProcessRow, fold: bool, fold_servers: bool = False) -> list[ProcessRow]:
        if row.kind != "job" and not workers:
            return [row]
        children = [single(each, row.depth + 1) for each in row.process.workers if workers and row.own_process]
        alike: list[ProcessRow] = []
        if row.kind == "job":
            whole = fold_servers and row.is_server
            odd = odd_ranks(row.members) if fold or whole else row.members
            apart = {each.pid for each in row.members if each.key == followed}.union(each.pid for each in odd)
            if whole and not apart:
                return [row._replace(folded=True)]
            apart.update(each.pid for each in row.members if each.server and each.role != "worker")
            usual = tuple(each for each in row.members if each.pid not in apart)
            alike = [ProcessRow("alike", usual[0], usual, 1)] if len(usual) > 1 else []
            children += [single(each, 1) for each in row.members if each.pid in apart or not alike]
        children.sort(key=order, reverse=reverse)
        return [row, *(each for child in children for each in below(child, fold)), *alike]

    tops.sort(key=order, reverse=reverse)
    rows = [each for top in tops for each in below(top, fold=False)]
    if room is not None and len(rows) > room and not workers:
        folds = [[each for top in tops for each in below(top, *how)] for how in _FOLDS]
        return max((each for each in folds if len(each) <= room), key=len, default=folds[-1])
    return rows
