"""Compiles and links the stand-in library."""

import atexit
import functools
import importlib.metadata
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests import needs

SONAME = "libnvidia-ml.so.1"
SOURCES = Path(__file__).parent / "nvml"


def _header_folder() -> Path:
    header = next(file for file in importlib.metadata.files("nvidia-nvml-dev") if file.name == "nvml.h")
    return Path(header.locate()).parent


def _cc(*arguments: str | Path, folder: Path) -> None:
    result = subprocess.run(
        [needs.program("cc"), "-pthread", *arguments], cwd=folder, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise RuntimeError(f"cannot build the NVML stand-in:\n{result.stderr}")


@functools.cache
def _object_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="nvml-standin-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    flags = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fPIC", "-isystem", _header_folder()]
    _cc(*flags, "-c", *sorted(SOURCES.glob("*.c")), folder=folder)
    return folder


@functools.cache
def link(without: frozenset[str]) -> Path:
    """A library that lacks the symbols matching these globs. It lasts until this process ends."""
    folder = Path(tempfile.mkdtemp(dir=_object_folder()))
    flags = ["-shared", f"-Wl,-soname,{SONAME}", "-Wl,--no-undefined"]
    if without:
        (folder / "symbols.map").write_text(f"{{ local: {'; '.join(sorted(without))}; }};\n")
        flags.append("-Wl,--version-script,symbols.map")
    _cc(*flags, "-o", SONAME, *sorted(_object_folder().glob("*.o")), folder=folder)
    return folder / SONAME
