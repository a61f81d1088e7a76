"""Saves the history as a trace in the current folder."""

import contextlib
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from mltop.model.snapshot import Snapshot
from mltop.outputs.export.trace import write_chrome


def write_trace(snapshots: Iterable[Snapshot]) -> Path:
    """For its owner only, and never over another file."""
    path, descriptor = _create(f"mltop-trace-{datetime.now():%Y%m%d-%H%M%S}")
    try:
        with open(descriptor, "wb") as file:
            write_chrome(((each,) for each in snapshots), file.write)
    except BaseException:
        path.unlink()
        raise
    return path


def _create(stem: str) -> tuple[Path, int]:
    path, number = Path(f"{stem}.json"), 1
    while True:
        with contextlib.suppress(FileExistsError):
            return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        number += 1
        path = Path(f"{stem}-{number}.json")
