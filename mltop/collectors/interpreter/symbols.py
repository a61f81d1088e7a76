"""Finds the interpreter's exported symbols in a process.

They are read from its memory and not from files, which may be stripped, deleted or in another mount namespace.
"""

import os
import re
import struct
from collections.abc import Collection

from mltop.collectors.interpreter.memory import Memory, Unreadable

ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_GNU_HASH = 4, 5, 6, 10, 0x6FFFFEF5
_SEGMENT, _SYMBOL = struct.Struct("<I12xQ16xQ8x"), struct.Struct("<I2xHQ8x")
# The first page of each mapped file: its address and its path.
_FIRST_PAGE = re.compile(rb"^([0-9a-f]+)-\w+ r... 0+ \S+ \d+ +(/.*)$", re.MULTILINE)


def find_symbols(pid: int, memory: Memory, names: Collection[str]) -> dict[str, int]:
    """Return the addresses of those `names` that the program or a libpython defines. Raises OSError."""
    program = os.readlink(b"/proc/%d/exe" % pid)
    with open(f"/proc/{pid}/maps", "rb") as file:
        images = _FIRST_PAGE.findall(file.read())
    # The program comes first, as for the dynamic linker: a static Python may load an unused libpython.
    for address, path in sorted(images, key=lambda image: image[1] != program):
        if path == program or b"/libpython3" in path:
            try:
                if found := _exported(memory, int(address, 16), names):
                    return found
            except (Unreadable, KeyError, struct.error):
                continue
    return {}


def _exported(memory: Memory, base: int, names: Collection[str]) -> dict[str, int]:
    magic, table, count = struct.unpack("<6s26xQ16xH", memory.read(base, 58))
    if magic != ELF_64_LITTLE_ENDIAN:
        return {}
    headers = reversed(list(_SEGMENT.iter_unpack(memory.read(base + table, _SEGMENT.size * count))))
    segments = {kind: (address, size) for kind, address, size in headers}  # the first of each kind
    shift = base - (segments[_PT_LOAD][0] & ~0xFFF)
    address, size = segments[_PT_DYNAMIC]
    dynamic = dict(struct.iter_unpack("<QQ", memory.read(shift + address, size)))
    # glibc relocates these addresses in place, and musl does not.
    tables = {tag: value if value >= shift else value + shift for tag, value in dynamic.items()}
    text = memory.read(tables[_DT_STRTAB], dynamic[_DT_STRSZ])
    wanted = {match.start(): name for name in names for match in re.finditer(f"{name}\0".encode(), text)}
    symbols = _SYMBOL.iter_unpack(memory.read(tables[_DT_SYMTAB], _SYMBOL.size * _count_symbols(memory, tables)))
    return {wanted[name]: shift + value for name, section, value in symbols if section and name in wanted}


def _count_symbols(memory: Memory, tables: dict[int, int]) -> int:
    """Return the length of the symbol table, which only its hash table tells."""
    if _DT_HASH in tables:
        return memory.word(tables[_DT_HASH]) >> 32
    bucket_count, first, bloom_words = struct.unpack("<III", memory.read(tables[_DT_GNU_HASH], 12))
    buckets = tables[_DT_GNU_HASH] + 16 + 8 * bloom_words
    last = max([first, *memoryview(memory.read(buckets, 4 * bucket_count)).cast("I")])
    while not memory.read(buckets + 4 * (bucket_count + last - first), 1)[0] & 1:  # the low bit ends a chain
        last += 1
    return last + 1
