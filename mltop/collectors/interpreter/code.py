"""The code objects of another process, cached although a freed one's address is soon reused."""

import time
from bisect import bisect_right
from typing import NamedTuple

from mltop.collectors.interpreter.layout import Layout
from mltop.collectors.interpreter.line_tables import line_starts
from mltop.collectors.interpreter.memory import Memory, Unreadable
from mltop.collectors.interpreter.objects import Objects, remember
from mltop.model.readings import Frame

# Code that has lasted this long is used unread, for as long again after each reading.
_SETTLED_S = 2.0
_MAX_VARIABLES = 1000
_MAX_LINE = 10**7


class _Content(NamedTuple):
    qualified_name: str
    file: str
    first_line: int
    line_table: bytes
    size: int  # of the bytecode
    bytecode_at: int


class Code:
    def __init__(self, address: int, content: _Content, minor: int) -> None:
        self.address, self.content, self._minor = address, content, minor
        self.name, self.file = content.qualified_name.rpartition(".")[2], content.file
        self.seen_at = time.monotonic()
        self.trusted_until = 0.0
        self.variable_names: tuple[str, ...] | None = None
        self._lines: tuple[list[int], list[int]] | None = None
        self._frames: dict[int, Frame] = {}

    def frame_at(self, offset: int) -> Frame:
        """Return the function, file and line of an offset in the bytecode, named as py-spy names them."""
        if not (frame := self._frames.get(offset)):
            content = self.content
            if not -2 <= offset < content.size:  # a frame that has not begun stands before its first instruction
                raise Unreadable
            offsets, lines = self._lines = self._lines or line_starts(
                content.line_table, content.first_line, self._minor
            )
            line = lines[bisect_right(offsets, max(offset, 0)) - 1]
            if not 0 <= line < _MAX_LINE:
                raise Unreadable
            frame = remember(self._frames, offset, Frame(content.qualified_name, content.file, line))
        return frame


class Codes:
    def __init__(self, memory: Memory, layout: Layout, minor: int, objects: Objects) -> None:
        self._memory, self._layout, self._minor, self._objects = memory, layout, minor, objects
        self._known: dict[int, Code] = {}
        self._unconfirmed: set[Code] = set()

    def get(self, address: int, now: float) -> Code:
        """Return the code at an address. If it is taken on trust, only `find_replaced` tells whether that was right."""
        code = self._known.get(address)
        if code and now < code.trusted_until:
            self._unconfirmed.add(code)
            return code
        return self._read(address)

    def find_replaced(self) -> set[Code]:
        """Return the code that was taken on trust since the last call, and is no longer there."""
        replaced, self._unconfirmed = self._unconfirmed, set()
        for code in tuple(replaced):
            try:
                if self._read(code.address) is code:
                    replaced.remove(code)
            except Unreadable:
                code.trusted_until = 0
        return replaced

    def variable_names(self, code: Code) -> tuple[str, ...]:
        """Return the names of a frame's variables, in the order of their slots."""
        if code.variable_names is None:
            layout, names = self._layout, list[str]()
            for field in filter(None, (layout.code_variables, layout.code_cell_variables, layout.code_free_variables)):
                group = self._memory.word(code.address + field)
                if (count := self._memory.word(group + 16)) > _MAX_VARIABLES:
                    raise Unreadable
                names += map(self._objects.name, self._memory.words(group + layout.tuple_items, count))
            if self._read(code.address) is not code:
                raise Unreadable
            code.variable_names = tuple(names)
        return code.variable_names

    def bytecode(self, code: Code) -> bytes:
        """Return the instructions. From 3.11 on, they are the specialized ones that run, with their caches."""
        return self._memory.read(code.content.bytecode_at, code.content.size)

    def _read(self, address: int) -> Code:
        layout, objects = self._layout, self._objects
        if "code" not in objects.classes(address):
            raise Unreadable
        size = max(layout.code_instructions, layout.code_lines) + 8
        head = self._memory.read(address, size)
        words = memoryview(head).cast("Q")
        if self._minor >= 11:
            length, bytecode_at = 2 * words[2], address + layout.code_instructions
        else:
            bytecode = words[layout.code_instructions // 8]
            length, bytecode_at = self._memory.word(bytecode + 16), bytecode + layout.bytes_data
        content = _Content(
            objects.name(words[layout.code_name // 8]),
            objects.name(words[layout.code_file // 8]),
            int.from_bytes(head[layout.code_first_line :][:4], "little"),
            objects.bytes_of(words[layout.code_lines // 8]),
            length,
            bytecode_at,
        )
        code, now = self._known.get(address), time.monotonic()
        if not code or code.content != content:
            code = remember(self._known, address, Code(address, content, self._minor))
        elif now - code.seen_at >= _SETTLED_S:
            code.trusted_until = now + _SETTLED_S
        return code
