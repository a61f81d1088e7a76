"""Stops a capture when the job starts its own profiler, since a process can run only one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from .profilers import Profiler


class EntryPoints:
    """Wraps the functions with which the job would start its own profiler."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []
        self._inside = threading.local()

    def guard(self, profiler: Profiler, stop_capture: Callable[[], None]) -> None:
        """Make each entry point call `stop_capture` first, until `restore`."""

        def guarded(entry: Callable[..., Any]) -> Callable[..., Any]:
            def enter(*arguments: Any, **options: Any) -> Any:
                if not getattr(self._inside, "now", False):
                    stop_capture()
                return entry(*arguments, **options)

            return enter

        for owner, name in profiler.entry_points():
            self._originals.append((owner, name, getattr(owner, name)))
            setattr(owner, name, guarded(getattr(owner, name)))

    def call_unguarded(self, work: Callable[[], None]) -> None:
        """Call `work` with the guards off in this thread, for the capture's own use of the profiler."""
        self._inside.now = True
        try:
            work()
        finally:
            self._inside.now = False

    def restore(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())
