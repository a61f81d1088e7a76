"""Saves the history as a trace in the current folder."""

import contextlib
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from mltop.model.codec import encode
from mltop.model.snapshot import Snapshot
from mltop.outputs.trace import build_trace


def write_trace(snapshots: Iterable[Snapshot]) -> Path:
    """Never over another file."""
    trace, stem = encode(build_trace(snapshots)), f"mltop-trace-{datetime.now():%Y%m%d-%H%M%S}"
    path, number = Path(f"{stem}.json"), 1
    while True:
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            file.write(trace)
            return path
        number += 1
        path = Path(f"{stem}-{number}.json")
