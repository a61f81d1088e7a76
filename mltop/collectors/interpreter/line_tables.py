"""Decodes a code object's line table, whose format changed in 3.10 and in 3.11."""

import struct
from collections.abc import Iterator


def line_starts(table: bytes, first_line: int, minor: int) -> tuple[list[int], list[int]]:
    """Return the offsets in the bytecode at which the line changes, and the line from each on."""
    offsets, lines, offset, line = [0], [first_line], 0, first_line
    for length, change in _locations(table) if minor >= 11 else struct.iter_unpack("Bb", table[: len(table) & ~1]):
        # In 3.9 an entry's line begins after its bytes. In 3.10, -128 marks bytes without a line.
        if change and (minor, change) != (10, -128):
            line += change
            offsets.append(offset + length if minor == 9 else offset)
            lines.append(line)
        offset += length
    return offsets, lines


def _locations(table: bytes) -> Iterator[tuple[int, int]]:
    """Yield each entry's bytes of bytecode and change of line. Only an entry's first byte has the high bit set."""
    for index, head in enumerate(table):
        if head & 128:
            form, change = head >> 3 & 15, 0
            if form in (11, 12):
                change = form - 10
            elif form in (13, 14):
                for place, byte in enumerate(table[index + 1 : index + 7]):
                    change |= (byte & 63) << 6 * place
                    if not byte & 64:
                        break
                change = -(change >> 1) if change & 1 else change >> 1
            yield 2 * ((head & 7) + 1), change
