"""Chooses the temporary folder that a job writes its trace to."""

import os
import shutil

from .profilers import Refusal

_TRACE_BYTES_PER_S, _FULL_BYTES = 20_000_000, 2**20


def choose_folder(duration_s: float) -> str:
    """Return the path of a folder that does not exist yet, can be made, and has room for the trace."""
    parent = os.environ.get("TMPDIR") or "/tmp"
    folder = os.path.abspath(f"{parent}/mltop-capture-{os.urandom(8).hex()}")
    try:
        if (free := shutil.disk_usage(parent).free) < (needed := _TRACE_BYTES_PER_S * max(duration_s, 1)):
            raise Refusal(
                f"Its trace may take {needed / 1e6:.0f} MB, and {parent} has {free / 1e6:.0f} MB free. "
                "Make room there, or try a shorter --duration."
            )
        os.mkdir(folder, 0o700)
        os.rmdir(folder)
    except OSError as error:
        raise Refusal(f"It cannot write its trace to {parent}: {error.strerror}.") from None
    return folder


def is_full(folder: str) -> bool:
    return shutil.disk_usage(folder).free <= _FULL_BYTES
