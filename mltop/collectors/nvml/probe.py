"""Reads one GPU's fields, each as often as it needs and so that it can fail alone, and remembers why it did."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from mltop.collectors.nvml.calls import CallError, Code, Handle

T = TypeVar("T")
Fields = dict[str, Any]
Table = Mapping[str, Callable[[Handle], Fields]]


class Probe:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.failures: dict[str, Exception] = {}
        self._latest: dict[str, Fields] = {}
        self._polls: dict[str, tuple[int, float]] = {}  # how often each figure was due, and when last

    def attempt(self, figure: str, read: Callable[..., T], *args: object) -> T | None:
        """Return the result of `read`, or None if it fails. Only a lost GPU raises: no later call can succeed."""
        try:
            value = read(*args)
        except Exception as error:
            if isinstance(error, CallError) and error.lost:
                raise
            if not (isinstance(error, CallError) and error.absent):
                self.failures[figure] = error.with_traceback(None)
                return None
            value = None
        self.failures.pop(figure, None)
        return value

    def due(self, figure: str, period_s: float) -> bool:
        """Tell if a costly call is due. It is on the first two reads, since one-shot output shows the second."""
        now = time.monotonic()
        count, polled_at = self._polls.get(figure, (0, now))
        # Reads come a little early as often as late, and should not then skip a whole interval.
        if count >= 2 and now - polled_at < 0.95 * period_s:
            return False
        self._polls[figure] = count + 1, now
        return True

    def gather(self, table: Table, period_s: float = 0, *, constant: bool = False) -> Fields:
        """Return the table's fields, each read once in `period_s`. A `constant` is read only until it is known."""
        fields: Fields = {}
        for figure, read in table.items():
            settled = constant and self._latest.get(figure)
            if not settled and self.due(figure, period_s):
                self._latest[figure] = self.attempt(figure, read, self.handle) or {}
            fields |= self._latest.get(figure, {})
        return fields

    def forget(self, prefix: str) -> None:
        """Drop the failures of fields that are no longer read, which would otherwise be reported for ever."""
        self.failures = {figure: error for figure, error in self.failures.items() if not figure.startswith(prefix)}

    def detail(self) -> str | None:
        """Return why the first field that this GPU should have is missing, or None if none is."""
        return next((explain(figure, error) for figure, error in self.failures.items()), None)


def explain(figure: str, error: Exception) -> str:
    if not isinstance(error, CallError):
        return f"mltop failed to read {figure} ({type(error).__name__}). Please report this."
    if error.code == Code.NO_PERMISSION:
        return f"The driver denies this user permission to read {figure}. Run mltop as root."
    if error.code == Code.AVOIDED:
        return (
            f"Reading {figure} crashed NVML in {error.name}. mltop tries again later; update the driver if it recurs."
        )
    return f"The driver failed to report {figure} ({error}). See whether `nvidia-smi -q` does."
