"""Finds the NCCL library that a process has mapped, and its version. The library is never loaded or run."""

import os
import re
import struct
from contextlib import suppress
from typing import NamedTuple

from mltop.collectors.job_files import JobFile, JobFiles

SCAN_LIMIT_BYTES = 64 * 2**20
_CACHED_FILES = 256

# auditwheel adds a hash to the name. Plugins, such as libnccl-net.so, are not the library.
_LIBRARY = re.compile(r"lib[nr]ccl(-[0-9a-f]{8})?\.so[.\d]*")
_FRAMEWORK = re.compile(r"libtorch_cuda(_cpp)?\.so")
# RCCL's file name carries the version of ROCm instead.
_VERSION_IN_NAME = re.compile(r"libnccl(?:-\w+)?\.so\.(\d+\.\d+\.\d+)")
_VERSION_IN_WHEEL = re.compile(r"nvidia_nccl_cu\d+-(\d+\.\d+\.\d+)[\w.]*\.dist-info")
_VERSION_IN_FILE = re.compile(rb"CCL version (?:: )?(\d{1,3}\.\d{1,3}\.\d{1,3})(?:[\w.-]{0,40}\+(?:cuda|hip)|[-\0])")
_IN_USE_MARKERS = (b"/dev/shm/nccl-", b"/libnccl-net", b"/libnccl-profiler")
_GPU_DEVICES = (b" /dev/nvidia", b" /dev/kfd", b" /dev/dri/render")

_scanned: dict[tuple[int, ...], str | None] = {}  # versions by file signature, since ranks share their libraries


class Mapped(NamedTuple):
    path: str
    inode: int
    deleted: bool


class Mappings(NamedTuple):
    libraries: tuple[Mapped, ...] = ()
    frameworks: tuple[Mapped, ...] = ()  # NCCL may be linked into these
    in_use: bool = False
    inspector: bool = False
    gpu: bool | None = None  # None until its maps have been read


def read_mappings(pid: int) -> Mappings:
    with open(f"/proc/{pid}/maps", "rb") as file:
        maps = file.read()
    return Mappings(
        libraries=_find(maps, b"/libnccl", _LIBRARY) + _find(maps, b"/librccl", _LIBRARY),
        frameworks=_find(maps, b"/libtorch_cuda", _FRAMEWORK),
        in_use=any(marker in maps for marker in _IN_USE_MARKERS),
        inspector=b"-profiler-inspector" in maps,
        gpu=any(device in maps for device in _GPU_DEVICES),
    )


def _find(maps: bytes, start: bytes, name: re.Pattern[str]) -> tuple[Mapped, ...]:
    found = set()
    for match in re.finditer(start + rb".*", maps):
        *_, inode, rest = os.fsdecode(maps[maps.rfind(b"\n", 0, match.start()) + 1 : match.end()]).split(maxsplit=5)
        path = rest.removesuffix(" (deleted)")
        if name.fullmatch(os.path.basename(path)):
            found.add(Mapped(path, int(inode), path != rest))
    return tuple(found)


def oldest_version(files: JobFiles, libraries: tuple[Mapped, ...], started: float) -> str | None:
    """Return the oldest version, or None if any is unknown. Of two copies, the older decides if RAS is safe."""
    versions = [_version(files, library, started) for library in libraries]
    known = [version for version in versions if version]
    return min(known, key=parse_version) if known and known == versions else None


def _version(files: JobFiles, library: Mapped, started: float) -> str | None:
    if named := _VERSION_IN_NAME.fullmatch(os.path.basename(library.path)):
        return named[1]
    if library.deleted:  # after an upgrade, the path leads to another version than the one that runs
        return None
    with suppress(OSError), files.open(path := files.own_path(library.path)) as file:
        status = file.status
        # On overlay file systems, the two inode numbers of one file can differ.
        if status.st_ino == library.inode or status.st_ctime < started:
            if file.signature not in _scanned:
                if len(_scanned) >= _CACHED_FILES:
                    _scanned.clear()
                _scanned[file.signature] = _scan(file)
            return _scanned[file.signature] or _wheel_version(files, path)
    return None


def parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", version)[:3]))


def _wheel_version(files: JobFiles, path: str) -> str | None:
    packages, found, _ = path.rpartition("/nvidia/nccl/lib/")
    versions = {
        match[1] for match in map(_VERSION_IN_WHEEL.fullmatch, files.list_folder(packages) if found else ()) if match
    }
    # The wheels for different CUDA releases overwrite one another's library.
    return versions.pop() if len(versions) == 1 else None


def _scan(file: JobFile) -> str | None:
    """Return the version string in the library's `.rodata`. Nearly all the rest of the file is device code."""
    try:
        start, size = _find_rodata(file)
    except (struct.error, LookupError):
        return None
    for offset in range(0, min(size, SCAN_LIMIT_BYTES), 2**20):
        if found := _VERSION_IN_FILE.search(file.read(min(2**20 + 100, size - offset), start + offset)):
            return found[1].decode()
    return None


def _find_rodata(file: JobFile) -> tuple[int, int]:
    """Return the offset and size of a 64-bit ELF file's `.rodata` section."""
    table_at, count, names_index = struct.unpack("=40xQ12xHH", file.read(64))
    sections = list(struct.iter_unpack("=I20xQQ24x", file.read(64 * count, table_at)))
    names = file.read(65536, sections[names_index][1])
    return [(start, size) for name, start, size in sections if names.startswith(b".rodata\0", name)].pop()
