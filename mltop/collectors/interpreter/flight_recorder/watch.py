"""The flight recorders of one process: when to look for them, and how much of them to read."""

import contextlib
import math
import re
import threading
import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors.interpreter.flight_recorder.containers import STRING_BYTES, string, unordered_map_items
from mltop.collectors.interpreter.flight_recorder.layout import table
from mltop.collectors.interpreter.flight_recorder.libraries import Symbols, find_recorder_symbols
from mltop.collectors.interpreter.flight_recorder.python_side import read_group_ranks
from mltop.collectors.interpreter.flight_recorder.ring import MOST_ENTRIES, RecorderOff, Ring
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.memory import Memory, Unreadable
from mltop.model.flight_recorder import RecordedGroup, RecorderReading

_READ_S, _LONGEST_READ_S, _ROUNDS_PER_READ = 0.5, 2.0, 4
# A search reads the maps. Once PyTorch has been found, another seldom finds more.
_FIRST_SEARCH_S, _LAST_SEARCH_S, _SEARCH_AGAIN_S = 1.0, 15.0, 300.0
_ENTRY_CPU_S, _FEWEST_ENTRIES = 25e-6, 64
_READS_PER_RING, _MOST_RINGS = 100_000, 8
_FAILED_READS = 4  # in a row. Fewer come from a ring that grows or is reset during the read.
_DISTRIBUTED = re.compile(rb"^(?:WORLD_SIZE=|(?:pt_)?(?:gloo|nccl|tcpstore))", re.MULTILINE)  # a variable or a thread
_SWITCHED_OFF = re.compile(rb"^TORCH_(?:FR|NCCL_TRACE)_BUFFER_SIZE=0$", re.MULTILINE)
_WATCHDOG = b"pt_nccl_watchdg"
_OFF = "Its flight recorder is off. Start the job with TORCH_FR_BUFFER_SIZE=2000."
_NO_WATCHDOG = "PyTorch does not note when its collectives end. Start the job without TORCH_NCCL_BLOCKING_WAIT."


class RecorderWatch:
    def __init__(self, pid: int) -> None:
        """Raises OSError."""
        self._pid, self._memory = pid, Memory(pid)
        self._symbols = Symbols({}, None)
        self._seems_off = self._has_watchdog = False
        self._search: threading.Thread | None = None
        self._search_at, self._search_s, self._read_at = -math.inf, _FIRST_SEARCH_S, -math.inf
        self._rings: dict[int, Ring] = {}  # by address, as are the next two
        self._failures = Counter[int]()
        self._problems: dict[int, str] = {}
        self._credit = 0.0  # in entries
        self._readings: list[RecorderReading] = []

    def visit(self, python: Interpreter | None, cores: float, round_s: float = 0) -> int:
        """Do what is due, within `cores` in the long run. Return the number of entries that were read.

        `round_s` is the mean time between two visits.
        Raises `Unreadable` once the process has exited or runs another program.
        """
        now, taken = time.monotonic(), len(self._readings)
        if now >= self._search_at and not (self._search and self._search.is_alive()):
            longest_s = _SEARCH_AGAIN_S if self._symbols.addresses else _LAST_SEARCH_S
            self._search_at, self._search_s = now + self._search_s, min(2 * self._search_s, longest_s)
            self._search = threading.Thread(target=self._find_symbols, daemon=True)
            self._search.start()
        read_s = min(max(_ROUNDS_PER_READ * round_s, _READ_S), _LONGEST_READ_S)
        if now < self._read_at + read_s or not self._symbols.addresses:
            return 0
        self._credit = min(self._credit + min(now - self._read_at, 10) * cores / _ENTRY_CPU_S, MOST_ENTRIES)
        self._read_at = now
        for address, (backend, cuda_events) in self._find_recorders().items():
            self._memory.allow(_READS_PER_RING)
            try:
                if self._problems.get(address) != _NO_WATCHDOG:
                    self._read(address, backend, cuda_events, python)
            except RecorderOff:
                self._problems[address] = _OFF
            except Unreadable:
                self._failures[address] += 1
                if self._failures[address] >= _FAILED_READS:
                    self._rings.pop(address, None)
                    self._problems[address] = f"Its flight recorder has an unknown layout. {table().advice}"
        return sum(len(each.entries) for each in self._readings[taken:])

    def take(self) -> tuple[list[RecorderReading], str | None]:
        """Return the readings since the last call, and why a recorder cannot be read."""
        readings, self._readings = self._readings, []
        off = _OFF if self._seems_off and not self._rings else None
        return readings, next(iter(self._problems.values()), self._symbols.problem or off)

    def close(self) -> None:
        self._memory.close()

    def _find_symbols(self) -> None:
        with contextlib.suppress(OSError):  # py-spy meets the same, and explains it
            symbols = find_recorder_symbols(self._pid)
            variables = Path(f"/proc/{self._pid}/environ").read_bytes().replace(b"\0", b"\n")
            # From 2.15 on, a recorder that is off may never be made.
            off = bool(symbols.addresses and _SWITCHED_OFF.search(variables))
            if (off or symbols.problem) and not _DISTRIBUTED.search(variables + self._thread_names()):
                symbols, off = symbols._replace(problem=None), False
            self._symbols, self._seems_off = symbols, off

    def _thread_names(self) -> bytes:
        names = []
        for thread in Path(f"/proc/{self._pid}/task").iterdir():
            with contextlib.suppress(OSError):
                names.append((thread / "comm").read_bytes())
        return b"".join(names)

    def _find_recorders(self) -> dict[int, tuple[str, bool]]:
        """Return by address each recorder's backend, and whether it has CUDA events. Each is made at its first use."""
        memory, found = self._memory, {}
        memory.allow(_READS_PER_RING)
        for name, address in self._symbols.addresses.items():
            pointer = memory.word(address)
            if name != "registry":
                found[pointer] = name, name == "nccl"
                continue
            with contextlib.suppress(Unreadable):  # it is being changed
                for item in unordered_map_items(memory, address, STRING_BYTES + 8):
                    found[item.word(STRING_BYTES)] = string(memory, item, 0), False
        return dict([each for each in found.items() if each[0]][:_MOST_RINGS])

    def _read(self, address: int, backend: str, cuda_events: bool, python: Interpreter | None) -> None:
        if not (ring := self._rings.get(address)):
            # From 2.15 on, NCCL is "nccl2". Two recorders of one backend are rare, and must be kept apart.
            backend = backend.removesuffix("2")
            backend += "+" * sum(each.backend.rstrip("+") == backend for each in self._rings.values())
            ring = self._rings[address] = Ring.fitting(self._memory, address, backend, cuda_events=cuda_events)
        reading = ring.read(python, max(int(self._credit), _FEWEST_ENTRIES))
        self._credit = max(self._credit - len(reading.entries), -MOST_ENTRIES)
        self._failures[address] = 0
        self._problems.pop(address, None)
        if cuda_events and reading.entries and not (ring.has_retired or self._has_watchdog):
            self._has_watchdog = _WATCHDOG in self._thread_names()
            if not self._has_watchdog:  # every entry would look pending for good
                self._problems[address] = _NO_WATCHDOG
                return
        if python and reading.groups and not all(each.ranks for each in reading.groups):
            reading = replace(reading, groups=_with_ranks(reading.groups, python))
        self._readings.append(reading)


def _with_ranks(groups: tuple[RecordedGroup, ...], python: Interpreter) -> tuple[RecordedGroup, ...]:
    try:
        ranks = read_group_ranks(python)
    except Unreadable:
        return groups
    return tuple(each._replace(ranks=each.ranks or ranks.get(each.name, ())) for each in groups)
