"""The threads of another process, their frames, and the frames' variables. Any method may raise `Unreadable`."""

import struct
import time
from operator import itemgetter
from typing import NamedTuple

from mltop.collectors.interpreter.code import Code, Codes
from mltop.collectors.interpreter.layout import Layout
from mltop.collectors.interpreter.memory import Memory, Unreadable
from mltop.collectors.interpreter.objects import Objects, reference

_MAX_THREADS = 1024
_MAX_DEPTH = 2000
_TRIES = 3
# Most threads wait for good, so one that has long stood in the same line is rarely read.
_RESTING_AFTER_S, _RESTING_READ_S, _RESTING_WALKS = 2.0, 0.25, 8
_INIT_SHIM = "__init__"  # the file of a frame that 3.13 puts under a call of a class, and hides
_MAX_STACK_SLOTS = 64
_MAX_CHUNK_BYTES = 2**16


class LiveFrame(NamedTuple):
    address: int
    code: Code
    offset: int  # of the running instruction, in the bytecode
    globals: int
    thread: int  # the address of its state, or 0 in a suspended generator

    @property
    def line(self) -> int:
        return self.code.frame_at(self.offset).line


class LiveThread(NamedTuple):
    id: int  # as in `threading.get_ident`
    native_id: int | None
    main: bool
    frames: list[LiveFrame]  # outermost first


class _Seen(NamedTuple):
    """A thread's state at the latest walk."""

    next: int
    thread: LiveThread | None
    since: float  # its stack has been the same
    rests_until: float


class Frames:
    def __init__(self, memory: Memory, layout: Layout, minor: int, runtime: int, objects: Objects) -> None:
        self._memory, self._layout, self._minor, self._runtime, self._objects = memory, layout, minor, runtime, objects
        self.codes = Codes(memory, layout, minor, objects)
        self._interpreter = self._main_id = 0
        self._threads: dict[int, _Seen] = {}
        self._thread_words = max(layout.thread_id, layout.thread_top) // 8 + 1
        # Most frames of a sample are those of the one before. These are resolved, and their code is taken on trust.
        self._recent: dict[tuple[int, int, tuple[int, ...]], tuple[int, LiveFrame | None]] = {}
        fields = (
            (layout.frame_previous, "Q"),
            (layout.frame_code, "Q"),
            (layout.frame_globals, "Q"),
            (layout.frame_instruction, "Q" if minor >= 11 else "i"),
            (layout.frame_owner or layout.frame_instruction + 8, "B"),  # before 3.12, any byte will do
        )
        # A struct unpacks its fields in the order of their offsets, which differs between versions.
        pattern = "<"
        for offset, code in sorted(fields):
            pattern += f"{offset - struct.calcsize(pattern)}x{code}"
        self._frame, self._in_order = struct.Struct(pattern), itemgetter(*map(sorted(fields).index, fields))

    def threads(self, every_s: float = 0) -> list[LiveThread]:
        """Return the threads that run Python, the main one first. One whose stack stays torn has no frames.

        `every_s` is the usual time between two calls.
        """
        rest_s = min(max(_RESTING_WALKS * every_s, _RESTING_READ_S), _RESTING_AFTER_S)
        memory, layout, now = self._memory, self._layout, time.monotonic()
        if not self._interpreter:
            runtime = memory.words(self._runtime, layout.main_thread // 8 + 1)
            self._interpreter, self._main_id = runtime[layout.main_interpreter // 8], runtime[layout.main_thread // 8]
        state, threads = memory.word(self._interpreter + layout.first_thread), list[LiveThread]()
        before, self._threads = self._threads, {}
        for _ in range(_MAX_THREADS):
            if not state:
                return threads[::-1]  # the list begins with the newest
            if not (seen := before.get(state)) or now >= seen.rests_until:
                seen = self._read_thread(state, seen, now, rest_s)
            self._threads[state], state = seen, seen.next
            if seen.thread:
                threads.append(seen.thread)
        raise Unreadable

    def confirm(self) -> bool:
        """Return True if all code that was taken on trust since the last call is still there. Call it every second."""
        self._recent.clear()
        self._interpreter = 0  # it is not there yet in a process that is starting
        return self.codes.confirm()

    @property
    def interpreter(self) -> int:
        return self._memory.word(self._runtime + self._layout.main_interpreter)

    def sys_names(self) -> int:
        """Return the dict of the module `sys`."""
        return self._memory.word(self.interpreter + self._layout.sys_names)

    def generator_frame(self, at: int) -> LiveFrame | None:
        """Return the frame of a generator or coroutine, which is on no thread's stack while it is suspended."""
        if self._objects.classes(at).isdisjoint(("generator", "coroutine")):
            return None
        address = at + self._layout.generator_frame
        if self._minor < 11 and not (address := self._memory.word(address)):
            return None
        _, code, global_names, instruction, _ = self._fields(address)
        return self._live_frame(address, code, instruction, global_names, 0, time.monotonic())

    def offset_now(self, frame: LiveFrame) -> int:
        """Return where a frame stands by now. Raises if its function has returned."""
        _, code, _, instruction, _ = self._fields(frame.address)
        if code & ~1 != frame.code.address:
            raise Unreadable
        self._confirm_running(frame)
        return self._offset(frame.code, instruction)

    def variable(self, frame: LiveFrame, name: str) -> int | None:
        """Return a local variable, or else the global one."""
        names = self.codes.variable_names(frame.code)
        if name not in names:
            return self._objects.member(frame.globals, name)
        # Before 3.11, an argument that a closure uses has an empty slot, and then a cell.
        index = len(names) - 1 - names[::-1].index(name)
        return self._unwrap(self._slots(frame, index, 1)[0])

    def variables(self, frame: LiveFrame) -> dict[str, int]:
        """Return a function's local variables, or the globals if the frame is a module's."""
        names = self.codes.variable_names(frame.code)
        found = self._objects.members(frame.globals) if frame.code.name == "<module>" else {}
        for name, slot in zip(names, self._slots(frame, 0, len(names)), strict=True):
            try:
                if value := self._unwrap(slot):
                    found[name] = value
            except Unreadable:  # it was just replaced
                continue
        return found

    def value_stack(self, frame: LiveFrame) -> list[int | None]:
        """Return the slots of a frame's value stack, bottom first. Its height is unknown: higher ones are stale."""
        size = self._memory.word(frame.code.address + self._layout.code_stack_size) & 0xFFFFFFFF
        return self._slots(frame, len(self.codes.variable_names(frame.code)), min(size, _MAX_STACK_SLOTS))

    def _slots(self, frame: LiveFrame, first: int, count: int) -> list[int | None]:
        start = frame.address + self._layout.frame_variables + 8 * first
        # A reference to the code makes `confirm` notice when another function's frame has taken this one's place.
        code = reference(frame.code.address, frame.address + self._layout.frame_code, 0) or 0
        words = self._memory.words(start, count)
        self._objects.confirm(code)
        self._confirm_running(frame)
        return [reference(word, start + 8 * n, code) for n, word in enumerate(words)]

    def _confirm_running(self, frame: LiveFrame) -> None:
        if frame.thread and self._layout.thread_top:  # from 3.11 on, a frame that has returned is not cleared
            top, limit = (
                self._memory.word(frame.thread + at) for at in (self._layout.thread_top, self._layout.thread_limit)
            )
            if top <= frame.address < limit:
                raise Unreadable

    def _unwrap(self, at: int | None) -> int | None:
        return self._objects.pointer(at + 16, at) if at and "cell" in self._objects.classes(at) else at

    def _read_thread(self, state: int, before: _Seen | None, now: float, rest_s: float) -> _Seen:
        layout, words, thread = self._layout, self._memory.words(state, self._thread_words), None
        if words[layout.thread_interpreter // 8] != self._interpreter:
            raise Unreadable
        thread_id = words[layout.thread_id // 8]
        if (frames := self._untorn_stack(state, words, now)) is not None:
            native_id = words[layout.thread_native_id // 8] if self._minor >= 11 else None
            thread = LiveThread(thread_id, native_id, thread_id == self._main_id, frames)
        since = before.since if before and before.thread == thread else now
        rests = frames and now - since > _RESTING_AFTER_S and thread_id != self._main_id
        return _Seen(words[layout.thread_next // 8], thread, since, now + rest_s if rests else 0)

    def _untorn_stack(self, state: int, head: memoryview, now: float) -> list[LiveFrame] | None:
        """Return None if the thread runs no Python. Giving up at the first tear would undercount Python-heavy code."""
        for _ in range(_TRIES):
            try:
                return self._stack(state, head, now) or None
            except Unreadable:
                head = self._memory.words(state, len(head))
        return []

    def _stack(self, state: int, thread: memoryview, now: float) -> list[LiveFrame]:
        layout, address, chunk, data = self._layout, thread[self._layout.thread_frame // 8], 0, b""
        if layout.cframe_frame is not None:
            address = self._memory.word(address + layout.cframe_frame)
        if address and layout.thread_chunk:
            # From 3.11 on, most frames lie together. Taken in one read, they are rarely torn.
            top = thread[layout.thread_top // 8]
            chunk = max(thread[layout.thread_chunk // 8], top - _MAX_CHUNK_BYTES)
            data = self._memory.read(chunk, top - chunk)
        frames, last = list[LiveFrame](), chunk + len(data) - self._frame.size
        unpack, recent = self._frame.unpack_from, self._recent
        for _ in range(_MAX_DEPTH):
            if not address:
                return frames[::-1]
            inside = chunk <= address <= last
            fields = unpack(data, address - chunk) if inside else unpack(self._memory.read(address, self._frame.size))
            address, frame = recent.get((state, address, fields)) or self._resolve(state, address, fields, now)
            if frame:
                frames.append(frame)
        raise Unreadable

    def _resolve(self, state: int, address: int, fields: tuple[int, ...], now: float) -> tuple[int, LiveFrame | None]:
        """Return the address of a frame's caller, and the frame unless it is one that CPython hides."""
        previous, code, global_names, instruction, owner = self._in_order(fields)
        if owner >= self._layout.owner_is_c:
            return previous, None
        frame = self._live_frame(address, code, instruction, global_names, state, now)
        resolved = previous, None if frame.code.file == _INIT_SHIM else frame
        if now < frame.code.trusted_until:
            self._recent[state, address, fields] = resolved
        return resolved

    def _fields(self, address: int) -> tuple[int, ...]:
        fields: tuple[int, ...] = self._in_order(self._frame.unpack(self._memory.read(address, self._frame.size)))
        return fields

    def _live_frame(
        self, address: int, code_at: int, instruction: int, global_names: int, state: int, now: float
    ) -> LiveFrame:
        code = self.codes.get(code_at & ~1, now)
        code.frame_at(offset := self._offset(code, instruction))
        return LiveFrame(address, code, offset, global_names, state)

    def _offset(self, code: Code, instruction: int) -> int:
        # The instruction is an address from 3.11 on, an index in 3.10, and an offset before.
        return instruction - code.content.bytecode_at if self._minor >= 11 else instruction << self._minor - 9
