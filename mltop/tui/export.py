"""Saves the history as a trace in the current folder."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from mltop.model.snapshot import Snapshot
from mltop.outputs.export.trace import write_chrome


def write_trace(snapshots: Iterable[Snapshot]) -> Path:
    """Write a new file that only its owner can read, and return its path."""
    stem = f"mltop-trace-{datetime.now():%Y%m%d-%H%M%S}"
    for number in itertools.count(1):
        path = Path(f"{stem}.json" if number == 1 else f"{stem}-{number}.json")
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            break
    try:
        with open(descriptor, "wb") as file:
            write_chrome(((each,) for each in snapshots), file.write)
    except BaseException:
        path.unlink()
        raise
    return path
