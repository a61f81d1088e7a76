"""Reading the kernel's small files. Any of them can be missing, fail to read, or hold text such as `N/A`."""

import os
from pathlib import Path


def read_text(path: Path | str) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(65536).decode(errors="replace").strip()
    except OSError:
        return None


def read_int(path: Path | str) -> int | None:
    return parse_int(read_text(path))


def parse_int(text: str | None) -> int | None:
    """A count or a measurement. Negative values are the kernel's way to say unknown."""
    return int(text) if text and text.isdecimal() and len(text) <= 20 else None


def list_names(folder: Path | str) -> list[str]:
    """In natural order for names that end in a number: `mlx5_2` before `mlx5_10`."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(names, key=lambda name: (name.rstrip("0123456789"), len(name), name))
