"""Another process's memory. It changes while it is read and may hold anything, so every read is bounded."""

import os

MAX_READ_BYTES = 2**20


class Unreadable(Exception):
    """What was to be read is gone, torn, implausible or beyond a limit."""


class Memory:
    """An open /proc/PID/mem. After an exit or an exec every read fails, so a reused PID is never read."""

    def __init__(self, pid: int) -> None:
        self._descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._allowance = 0

    def allow(self, reads: int) -> None:
        """Let this many reads succeed from now on, which bounds the time of any walk. A large read counts as many."""
        self._allowance = reads

    def read(self, address: int, size: int) -> bytes:
        if not 0 <= size <= MAX_READ_BYTES or self._allowance <= 0:
            raise Unreadable
        self._allowance -= 1 + (size >> 10)
        try:
            data = os.pread(self._descriptor, size, address)
        except (OSError, OverflowError):
            raise Unreadable from None
        if len(data) != size:
            raise Unreadable
        return data

    def words(self, address: int, count: int) -> memoryview:
        return memoryview(self.read(address, 8 * count)).cast("Q")

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def close(self) -> None:
        os.close(self._descriptor)
