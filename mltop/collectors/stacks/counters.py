"""Reads loop counters from a process's locals, without stopping it.

Locals can hold secrets. Only the integers that were asked for leave this module, and py-spy's messages never do.
"""

import contextlib
import math
import random
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import msgspec

from mltop.collectors.stacks.pyspy import PySpyProcess, find_pyspy
from mltop.model.process import ProcessKey
from mltop.model.readings import CounterDump, LocalCounter, SourceError

# The names to read in a frame, given its file and function.
Names = Callable[[str, str], Collection[str]]

_OPTIONS = ("--json", "--locals", "--nonblocking", "--full-filenames")
_OUTPUT_LIMIT_BYTES = 8 * 2**20
_TIMEOUT_S = 5
_FIRST_WAIT_S, _LAST_WAIT_S = 0.45, 1.5
_UNCHANGED_WAIT_S, _NO_COUNTER_WAIT_S = 10, 60
_UNCHANGED_DUMPS = 4
_INTEGER = re.compile(r"\d{1,12}", re.ASCII)


class _Local(msgspec.Struct, gc=False):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct, gc=False):
    name: str
    filename: str
    locals: list[_Local] | None = None


class _Thread(msgspec.Struct, gc=False):
    frames: list[_Frame]


@dataclass
class _Schedule:
    due_at: float = -math.inf
    wait_s: float = _FIRST_WAIT_S
    unchanged: int = 0
    last: tuple[LocalCounter, ...] = ()

    def advance(self, dump: CounterDump) -> None:
        self.unchanged = self.unchanged + 1 if dump.locals in ((), self.last) else 0
        self.last = dump.locals or self.last
        if self.unchanged >= _UNCHANGED_DUMPS:
            self.wait_s = min(self.wait_s * 1.5, _UNCHANGED_WAIT_S if self.last else _NO_COUNTER_WAIT_S)
        else:
            self.wait_s = min(self.wait_s * 1.15, _LAST_WAIT_S)
        # At even intervals, the counter of an inner loop could alias to a steady rise.
        self.due_at = dump.read_at + self.wait_s * random.uniform(0.7, 1.3)


class CounterReader:
    def __init__(self, names: Names, charge: Callable[[float], None]) -> None:
        """`charge` is called with the CPU time of each dump."""
        self._names = names
        self._charge = charge
        self._changed = threading.Condition()
        self._schedules: dict[ProcessKey, _Schedule] = {}
        self._cores = 0.0
        self._dumps: list[CounterDump] = []
        self._child: PySpyProcess | None = None
        self._stopping = False
        threading.Thread(target=self._run, name="counters", daemon=True).start()

    def read(self, targets: Sequence[ProcessKey], cores: float) -> tuple[CounterDump, ...]:
        """Return the dumps since the last call, and read `targets` from now on, using at most `cores`."""
        with self._changed:
            self._schedules = {key: self._schedules.get(key) or _Schedule() for key in targets}
            self._cores = cores
            self._changed.notify_all()
            dumps, self._dumps = tuple(self._dumps), []
        return dumps

    def close(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            if self._child:
                self._child.send_signal(signal.SIGKILL)

    def _run(self) -> None:
        not_before = -math.inf
        while key := self._next(not_before):
            try:
                output, read_at, cpu_s = self._dump(key[0])
            except (OSError, SourceError):  # the sampler meets the same failure, and explains it
                output, read_at, cpu_s = b"", time.monotonic(), 0
            dump = CounterDump(key, read_at, parse_counters(output, self._names))
            self._charge(cpu_s)
            with self._changed:
                self._dumps.append(dump)
                self._schedules.get(key, _Schedule()).advance(dump)
                not_before = read_at + cpu_s / self._cores

    def _next(self, not_before: float) -> ProcessKey | None:
        with self._changed:
            while not self._stopping:
                key = min(self._schedules, key=lambda key: self._schedules[key].due_at, default=None)
                wait_s = key and max(self._schedules[key].due_at, not_before) - time.monotonic()
                if wait_s is not None and wait_s <= 0:
                    return key
                self._changed.wait(wait_s)
        return None

    def _dump(self, pid: int) -> tuple[bytes, float, float]:
        with self._changed:
            if self._stopping:
                return b"", time.monotonic(), 0
            child = self._child = PySpyProcess([find_pyspy(), "dump", f"--pid={pid}", *_OPTIONS], subprocess.DEVNULL)
        timeout = threading.Timer(_TIMEOUT_S, child.send_signal, [signal.SIGKILL])
        timeout.start()
        with child.stdout:
            output = child.stdout.read(1)
            read_at = time.monotonic()  # the first byte is closest to when the locals were read
            output += child.stdout.read(_OUTPUT_LIMIT_BYTES)
        timeout.cancel()
        child.send_signal(signal.SIGKILL)
        child.wait()
        return output, read_at, child.cpu_s


def parse_counters(output: bytes, names: Names) -> tuple[LocalCounter, ...]:
    """Return the wanted integers in a dump, without names that have several values in threads or by recursion."""
    values: dict[tuple[str, str, str], set[int]] = {}
    with contextlib.suppress(msgspec.MsgspecError, RecursionError, UnicodeError):
        for thread in msgspec.json.decode(output, type=list[_Thread]):
            for frame in thread.frames:
                for local in frame.locals or ():
                    if local.name in names(frame.filename, frame.name) and _INTEGER.fullmatch(local.repr or ""):
                        values.setdefault((frame.filename, frame.name, local.name), set()).add(int(local.repr or ""))
    return tuple(LocalCounter(*key, *numbers) for key, numbers in values.items() if len(numbers) == 1)
