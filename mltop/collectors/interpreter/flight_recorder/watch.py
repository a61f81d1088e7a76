"""The flight recorders of one process: when to look for them, and how much of them to read."""

import contextlib
import math
import re
import threading
import time
from collections import Counter
from pathlib import Path

from mltop.collectors.interpreter.flight_recorder.containers import STRING_BYTES, string, unordered_map_items
from mltop.collectors.interpreter.flight_recorder.entries import FrameReader
from mltop.collectors.interpreter.flight_recorder.layout import table
from mltop.collectors.interpreter.flight_recorder.libraries import Symbols, find_recorder_symbols
from mltop.collectors.interpreter.flight_recorder.ring import MOST_ENTRIES, RecorderOff, Ring
from mltop.collectors.interpreter.memory import Memory, Unreadable
from mltop.model.flight_recorder import RecorderReading

_READ_S, _FIRST_SEARCH_S, _LAST_SEARCH_S = 0.5, 1.0, 15.0
_ENTRY_CPU_S, _FEWEST_ENTRIES = 15e-6, 64
_READS_PER_RING = 100_000
_MOST_RINGS = 8
_FAILED_READS = 4  # in a row. Fewer come from a ring that grows or is reset during the read.
_DISTRIBUTED_THREAD = re.compile(rb"(pt_)?(gloo|nccl)")
_OFF = "Its flight recorder is off. Start the job with TORCH_FR_BUFFER_SIZE=2000."


class RecorderWatch:
    def __init__(self, pid: int) -> None:
        """Raises OSError."""
        self._pid, self._memory = pid, Memory(pid)
        self._symbols = Symbols({}, None)
        self._search: threading.Thread | None = None
        self._search_at, self._search_s, self._read_at = -math.inf, _FIRST_SEARCH_S, -math.inf
        self._rings: dict[int, Ring] = {}  # by address
        self._failures = Counter[int]()
        self._problems: dict[int, str] = {}
        self._credit = 0.0  # in entries
        self._readings: list[RecorderReading] = []

    def visit(self, read_frame: FrameReader | None, cores: float) -> int:
        """Do what is due, within `cores` in the long run. Return the number of entries that were read.

        Raises `Unreadable` once the process has exited or runs another program.
        """
        now = time.monotonic()
        if now >= self._search_at and not (self._search and self._search.is_alive()):
            self._search_at, self._search_s = now + self._search_s, min(2 * self._search_s, _LAST_SEARCH_S)
            self._search = threading.Thread(target=self._find_symbols, daemon=True)
            self._search.start()
        if now < self._read_at + _READ_S or not self._symbols.addresses:
            return 0
        self._credit = min(self._credit + min(now - self._read_at, 10) * cores / _ENTRY_CPU_S, MOST_ENTRIES)
        self._read_at, count = now, 0
        for address, (backend, cuda_events) in self._find_recorders().items():
            self._memory.allow(_READS_PER_RING)
            try:
                count += self._read(address, backend, cuda_events, read_frame)
            except RecorderOff:
                self._problems[address] = _OFF
            except Unreadable:
                self._failures[address] += 1
                if self._failures[address] >= _FAILED_READS:
                    self._rings.pop(address, None)
                    self._problems[address] = _unknown_build()
        return count

    def take(self) -> tuple[list[RecorderReading], str | None]:
        """Return the readings since the last call, and why a recorder cannot be read."""
        readings, self._readings = self._readings, []
        return readings, next(iter(self._problems.values()), self._symbols.problem)

    def close(self) -> None:
        self._memory.close()

    def _find_symbols(self) -> None:
        with contextlib.suppress(OSError):  # py-spy meets the same, and explains it
            symbols = find_recorder_symbols(self._pid)
            self._symbols = symbols if symbols.problem and self._is_distributed() else symbols._replace(problem=None)

    def _is_distributed(self) -> bool:
        for thread in Path(f"/proc/{self._pid}/task").iterdir():
            with contextlib.suppress(OSError):
                if _DISTRIBUTED_THREAD.match((thread / "comm").read_bytes()):
                    return True
        return False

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

    def _read(self, address: int, backend: str, cuda_events: bool, read_frame: FrameReader | None) -> int:
        ring = self._rings.get(address) or Ring.fitting(self._memory, address, backend, cuda_events=cuda_events)
        most = max(int(self._credit), _FEWEST_ENTRIES)
        reading = ring.read(read_frame, most, may_fill=True)
        if ring.has_entries:  # only they prove the layout
            self._rings[address] = ring
        self._credit = max(self._credit - len(reading.entries), -MOST_ENTRIES)
        self._failures[address] = 0
        self._problems.pop(address, None)
        self._readings.append(reading)
        return len(reading.entries)


def _unknown_build() -> str:
    releases = [release for layout in table().layouts for release in layout.releases]
    known = f"PyTorch {releases[0]} to {releases[-1]}"
    return f"Its flight recorder is not laid out as in the wheels of {known}. Use one of those, or a newer mltop."
