"""Finds the symbols that lead to a process's flight recorders. They are local, so only the libraries' files have them.

The job chooses those files, and they may be on a mount that hangs.
"""

import contextlib
import errno
import os
import re
import stat
import struct
import threading
from collections.abc import Iterator
from typing import NamedTuple

from mltop.collectors.interpreter.flight_recorder.layout import table
from mltop.collectors.interpreter.objects import remember
from mltop.collectors.interpreter.symbols import ELF_64_LITTLE_ENDIAN
from mltop.collectors.job_files import JobFile, JobFiles

_MAPPING = re.compile(
    r"^(\w+-\w+) r... 0+ \S+ \d+ +(/.*/libtorch_(?:cpu|cuda|hip)\.so)(?: \(deleted\))?$", re.MULTILINE
)
_PREFIX, _LONGEST_NAME = b"\0_ZZN4c10d1", 200
# A backend's own recorder is `FlightRecorder<Event>::get()::instance`. From 2.15 on, NCCL's is in a registry.
_NAME = re.compile(
    rb"\0_ZZN4c10d1(?:4FlightRecorderIN(?:(?P<gloo>3c105Event)|(?P<nccl>\w{1,30}(?:CUDA|HIP)Event))EE3getEvE8instance"
    rb"|7getFlightRecorder\w{1,100}(?P<registry>8registry))\0"
)
_HEADER, _SECTION = struct.Struct("<6s34xQ12xH2x"), struct.Struct("<4xI16xQQI20x")
_SYMBOL, _SHT_SYMTAB = struct.Struct("<I4xQ8x"), 2
_CHUNK_BYTES, _MAX_TABLE_BYTES = _SYMBOL.size * 2**15, 2**30

_searched: dict[object, dict[str, int] | None] = {}  # by file
_searching: dict[object, threading.Lock] = {}


class Symbols(NamedTuple):
    addresses: dict[str, int]  # of "gloo", "nccl" and "registry"
    problem: str | None  # why a library's are missing


def find_recorder_symbols(pid: int) -> Symbols:
    """Return none in a process without PyTorch. The first call for a library reads up to 100 MB. Raises OSError."""
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        mappings = _MAPPING.findall("".join(line for line in maps if "/libtorch_" in line))
    addresses, problem = dict[str, int](), None
    for span, path in mappings[:8]:
        library, base = os.path.basename(path), int(span.partition("-")[0], 16)
        try:
            with _open_library(pid, span, path) as file:
                offsets = _search_once(file)
        except OSError:
            problem = f"Its {library} was replaced or cannot be opened. Run mltop as root, or restart the job."
            continue
        if offsets is None:
            problem = f"Its {library} is stripped of its symbols. PyTorch's wheels on PyPI have them."
        addresses |= {name: base + offset for name, offset in (offsets or {}).items()}
    if mappings and not (addresses or problem):
        problem = f"Its PyTorch has no flight recorder that mltop knows. {table().advice}"
    return Symbols(addresses, problem)


@contextlib.contextmanager
def _open_library(pid: int, span: str, path: str) -> Iterator[JobFile]:
    files = JobFiles(pid)
    with contextlib.ExitStack() as opened:
        try:
            file = opened.enter_context(files.open(files.own_path(path)))
            if not _is_mapped(pid, span, file):
                raise OSError(errno.ESTALE, "another file has its name")
        except OSError:  # only root may open a file by its mapping
            mapping = "-".join(each.lstrip("0") for each in span.split("-"))
            opened.callback(os.close, handle := os.open(f"/proc/{pid}/map_files/{mapping}", os.O_PATH))
            if not stat.S_ISREG((file := JobFile(handle, os.fstat(handle))).status.st_mode):
                raise
        yield file


def _is_mapped(pid: int, span: str, file: JobFile) -> bool:
    """Compare the first page, which has the headers and the build id. Inodes can differ on an overlay."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        page = file.read(4096)
        return os.pread(memory.fileno(), len(page), int(span.partition("-")[0], 16)) == page


def _search_once(file: JobFile) -> dict[str, int] | None:
    with _searching.setdefault(file.signature, threading.Lock()):
        if file.signature in _searched:
            return _searched[file.signature]
        return remember(_searched, file.signature, search_library(file))


def search_library(file: JobFile) -> dict[str, int] | None:
    """Return the offsets of the symbols from where the library is loaded, or None if it has no table of symbols."""
    try:
        magic, sections_at, count = _HEADER.unpack(file.read(_HEADER.size))
        sections = list(_SECTION.iter_unpack(file.read(count * _SECTION.size, sections_at)))
        _, symbols_at, symbols_bytes, link = next(each for each in sections if each[0] == _SHT_SYMTAB)
        _, names_at, names_bytes, _ = sections[link]
    except (struct.error, StopIteration, IndexError):
        return None
    if magic != ELF_64_LITTLE_ENDIAN:
        return None
    names, offsets = {}, {}
    for start, chunk in _chunks(file, names_at, names_bytes, _LONGEST_NAME):
        at = -1
        while (at := chunk.find(_PREFIX, at + 1)) >= 0:  # much faster than the pattern's own search
            if (match := _NAME.match(chunk, at)) and match.lastgroup:
                names[match.lastgroup] = (start + at + 1).to_bytes(4, "little")
    for _, chunk in _chunks(file, symbols_at, symbols_bytes if names else 0, 0):
        for name, index in names.items():
            at = -1
            while 0 <= (at := chunk.find(index, at + 1)) <= len(chunk) - _SYMBOL.size:
                if at % _SYMBOL.size == 0:
                    offsets[name] = _SYMBOL.unpack_from(chunk, at)[1]
    return offsets


def _chunks(file: JobFile, offset: int, size: int, overlap: int) -> Iterator[tuple[int, bytes]]:
    size = min(size, _MAX_TABLE_BYTES, file.status.st_size - offset)
    for start in range(0, size, _CHUNK_BYTES):
        yield start, file.read(min(_CHUNK_BYTES + overlap, size - start), offset + start)
