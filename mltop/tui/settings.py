"""The command-line options that the TUI needs."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple


class Settings(NamedTuple):
    pids: tuple[int, ...] = ()
    interval_s: float = 1.0
    duration_s: float | None = None
    readonly: bool = False
    ascii_only: bool = False
    native: bool = False
    remote: bool = False  # open on the cluster screen
    rule_files: tuple[Path, ...] = ()
    read_time: Callable[[str], datetime] = datetime.fromisoformat  # parses a time typed in a replay; raises ValueError
