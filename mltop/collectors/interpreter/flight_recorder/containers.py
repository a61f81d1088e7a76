"""The containers of libstdc++ and LLVM in another process. Each function may raise `Unreadable`.

Most take a copy of the struct that holds the container, and the container's offset in it.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from mltop.collectors.interpreter.memory import Memory, Unreadable

STRING_BYTES = 32
_MAX_STRING_BYTES = 4096
_MAX_NODES = 4096
_two_words, _word_and_counts = struct.Struct("<QQ").unpack_from, struct.Struct("<QII").unpack_from


class Copy(NamedTuple):
    """A struct as it was read."""

    address: int
    data: bytes

    def word(self, at: int) -> int:
        return int.from_bytes(self.data[at : at + 8], "little")


def string(memory: Memory, copy: Copy, at: int) -> str:
    """Return a std::string. A short one lies in the struct itself, unless it took over the buffer of a long one."""
    address, length = _two_words(copy.data, at)
    if length > _MAX_STRING_BYTES:
        raise Unreadable
    inside = address == copy.address + at + 16
    text = copy.data[at + 16 : at + 17 + length] if inside else memory.read(address, length + 1)
    if text.find(0) != length:
        raise Unreadable
    return text[:-1].decode(errors="replace")


def vector(memory: Memory, copy: Copy, at: int) -> bytes:
    begin, end = _two_words(copy.data, at)
    return memory.read(begin, end - begin) if end != begin else b""


def small_vector(memory: Memory, copy: Copy, at: int, inline: int) -> bytes:
    """Return the items of a SmallVector<int64_t, inline>."""
    address, count, capacity = _word_and_counts(copy.data, at)
    if count > capacity or capacity < inline:
        raise Unreadable
    return copy.data[at + 16 : at + 16 + 8 * count] if capacity == inline else memory.read(address, 8 * count)


def map_size(memory: Memory, address: int) -> int:
    return memory.word(address + 40)


def map_items(memory: Memory, address: int, item_bytes: int) -> Iterator[Copy]:
    """Yield a copy of each key and value of a std::map."""
    root, first, _, count = memory.words(address + 16, 4)
    if count > _MAX_NODES or (not count and first != address + 8):
        raise Unreadable
    nodes = [root] if root else []
    for _ in range(count):
        if not nodes:
            raise Unreadable
        node = memory.read(at := nodes.pop(), 32 + item_bytes)
        nodes += filter(None, _two_words(node, 16))
        yield Copy(at + 32, node[32:])
    if nodes:
        raise Unreadable


def unordered_map_items(memory: Memory, address: int, item_bytes: int) -> Iterator[Copy]:
    """Yield a copy of each key and value of a std::unordered_map."""
    following, count = memory.words(address + 16, 2)
    for _ in range(min(count, _MAX_NODES)):
        node = memory.read(following, 8 + item_bytes)
        yield Copy(following + 8, node[8:])
        following = int.from_bytes(node[:8], "little")
