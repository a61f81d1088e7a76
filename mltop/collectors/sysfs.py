"""Reads small files in /sys and /proc. Any of them can be missing, fail to read, or hold text such as `N/A`."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

MAX_THREADS = 1024


def read_small(path: Path | str, max_bytes: int = 2048) -> bytes:
    """Return the start of a file, in half the time that `open` takes. Raises OSError."""
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, max_bytes)
    finally:
        os.close(file)


def read_text(path: Path | str) -> str | None:
    try:
        return read_small(path, 65536).decode(errors="replace").strip()
    except OSError:
        return None


def read_int(path: Path | str) -> int | None:
    return parse_int(read_text(path))


def read_fields(path: Path | str, separator: str) -> dict[str, str]:
    """Return the values by name from a file with one `name<separator>value` on each line."""
    lines = (line.partition(separator) for line in (read_text(path) or "").split("\n"))
    return {name: value.strip() for name, _, value in lines}


def parse_int(text: str | None) -> int | None:
    """Return a count or a measurement, or None. A negative value is the kernel's way to say unknown."""
    return int(text) if text and text.isdecimal() and len(text) <= 20 else None


def sum_if_known(counts: Collection[int | None]) -> int | None:
    """Return the sum, or None if there are no counts or one of them is unknown."""
    return sum(filter(None, counts)) if counts and None not in counts else None


def list_names(folder: Path | str) -> list[str]:
    """Return a folder's entries in natural order, `mlx5_2` before `mlx5_10`, or none if it cannot be read."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(names, key=lambda name: (name.rstrip("0123456789"), len(name), name))


def read_thread_names(pid: int) -> Iterator[str]:
    for tid in list_names(f"/proc/{pid}/task")[:MAX_THREADS]:
        yield read_text(f"/proc/{pid}/task/{tid}/comm") or ""
