"""Decodes the entries of a flight recorder. Any method may raise `Unreadable`."""

import math
import struct
import time
from typing import NamedTuple

from mltop.collectors.interpreter.flight_recorder.containers import STRING_BYTES, Copy, small_vector, string, vector
from mltop.collectors.interpreter.flight_recorder.layout import Layout, table
from mltop.collectors.interpreter.flight_recorder.python_side import read_frame
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.memory import Memory, Unreadable
from mltop.collectors.interpreter.objects import remember
from mltop.model.flight_recorder import Entry, RecordedOp
from mltop.model.readings import Frame

_PYTHON_FRAME = struct.Struct("<Qi4x")
_MAX_FRAMES, _MAX_DIMENSIONS, _MAX_ELEMENTS = 2000, 64, 2**63
_PLAUSIBLE_TIMES_NS = range(10**18, 10**19)
# An entry keeps its code alive. Once no entry does, other code can come to lie at that address.
_CACHED_S = 10.0


class State(NamedTuple):
    retired: bool  # PyTorch no longer follows it
    has_event: bool  # a CUDA event tells of its end, until it is retired
    completed_at: float | None
    timeout_s: float


class EntryDecoder:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self._memory, self._layout = memory, layout
        self._python: Interpreter | None = None
        self._ops: dict[object, RecordedOp] = {}
        self._frames: dict[tuple[int, int], Frame] = {}
        self._cached_at = -math.inf
        self.descriptions: dict[str, str] = {}  # of the groups in the entries so far, by name

    def begin(self, python: Interpreter | None) -> None:
        """Call this before each run of entries. Without `python`, they have no stacks."""
        if (now := time.monotonic()) > self._cached_at + _CACHED_S or python != self._python:
            self._ops, self._frames, self._cached_at, self._python = {}, {}, now, python

    def entry(self, copy: Copy) -> Entry:
        """Return the entry as it was when it was issued, and so pending."""
        layout = self._layout
        p2p, created_ns = copy.data[layout.entry_p2p], copy.word(layout.entry_created)
        number = copy.word(layout.entry_p2p_number if p2p else layout.entry_collective_number)
        if p2p > 1 or created_ns not in _PLAUSIBLE_TIMES_NS or number >= _MAX_ELEMENTS:
            raise Unreadable
        # libstdc++ lays a tuple out in reverse.
        group = string(self._memory, copy, layout.entry_group + STRING_BYTES)
        if group not in self.descriptions:
            remember(self.descriptions, group, string(self._memory, copy, layout.entry_group))
        return Entry(copy.word(layout.entry_id), group, number, bool(p2p), self._op(copy), created_ns / 1e9, True)

    def state(self, copy: Copy) -> State:
        layout = self._layout
        retired, completed = copy.data[layout.entry_retired], copy.data[layout.entry_completed + 8]
        if retired > 1 or completed > 1:
            raise Unreadable
        completed_at = copy.word(layout.entry_completed) / 1e9 if completed else None
        has_event, timeout_s = bool(copy.word(layout.entry_end_event)), copy.word(layout.entry_timeout) / 1e3
        return State(bool(retired), has_event, completed_at, timeout_s)

    def _op(self, copy: Copy) -> RecordedOp:
        memory, layout, frames = self._memory, self._layout, b""
        if self._python and (traceback := copy.word(layout.entry_traceback)):
            at = traceback + layout.traceback_frames
            frames = vector(memory, Copy(at, memory.read(at, 16)), 0)
            if len(frames) % _PYTHON_FRAME.size:
                raise Unreadable
        # Each frame ends in padding, which holds anything.
        words = memoryview(frames)
        key = name, thread, dtype, inputs, outputs, sizes, *_ = (
            string(memory, copy, layout.entry_name),
            string(memory, copy, layout.entry_thread),
            (vector(memory, copy, layout.entry_input_dtypes) or vector(memory, copy, layout.entry_output_dtypes))[:1],
            small_vector(memory, copy, layout.entry_input_dims, 4),
            small_vector(memory, copy, layout.entry_output_dims, 4),
            small_vector(memory, copy, layout.entry_sizes, 8),
            words.cast("Q")[::2].tobytes(),
            words.cast("I")[2::4].tobytes(),
        )
        if op := self._ops.get(key):
            return op
        dtype_name = table().dtypes[dtype[0]] if dtype and dtype[0] < len(table().dtypes) else None
        op = RecordedOp(name, *_count_elements(inputs, outputs, sizes), dtype_name, self._stack(frames), thread)
        return remember(self._ops, key, op)

    def _stack(self, frames: bytes) -> tuple[Frame, ...]:
        if not (python := self._python) or len(frames) > _MAX_FRAMES * _PYTHON_FRAME.size:
            return ()
        try:
            places = reversed(list(_PYTHON_FRAME.iter_unpack(frames)))
            return tuple(
                self._frames.get(each) or remember(self._frames, each, read_frame(python, *each)) for each in places
            )
        except Unreadable:  # the call itself is known all the same
            return ()


def _count_elements(inputs: bytes, outputs: bytes, sizes: bytes) -> tuple[int, int]:
    """Return the elements of the inputs and of the outputs, from each tensor's dimensions and all their sizes."""
    lengths, taken, totals = memoryview(sizes).cast("Q"), 0, [0, 0]
    for side, tensors in enumerate((inputs, outputs)):
        for dimensions in memoryview(tensors).cast("Q"):
            if dimensions > _MAX_DIMENSIONS:
                raise Unreadable
            totals[side] += math.prod(lengths[taken : (taken := taken + dimensions)])
    if taken != len(lengths) or max(totals) >= _MAX_ELEMENTS:
        raise Unreadable
    return totals[0], totals[1]
