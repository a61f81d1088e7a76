"""Finds a hand-written training loop among a job's threads. The manual is docs/reference/progress.md."""

import contextlib
from collections.abc import Callable, Sequence

from mltop.collectors.interpreter.bytecode import Expression
from mltop.collectors.interpreter.code import Code
from mltop.collectors.interpreter.frames import LiveFrame
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.loop_reader import LoopReader
from mltop.collectors.interpreter.loop_roles import Evidence, find_roles, trains
from mltop.collectors.interpreter.memory import Unreadable
from mltop.collectors.interpreter.objects import remember
from mltop.collectors.interpreter.outline import Outlines, Span
from mltop.collectors.interpreter.search import Found


class LoopSearch:
    def __init__(self, python: Interpreter, is_own: Callable[[str], bool]) -> None:
        self._python, self._is_own, self._outlines = python, is_own, Outlines(python, is_own)
        self._readers: dict[Span, tuple[LoopReader | None, set[Code]]] = {}  # each with the functions that it covers
        self._trains: dict[Code, bool] = {}
        self._has_trained = False

    def look(self, stacks: Sequence[Sequence[LiveFrame]]) -> Found | None:
        """Return what the loop most like training holds. It takes each thread's frames, main thread first."""
        best = None
        for number, stack in enumerate(stacks):
            reader = self._reader([frame for frame in stack if self._is_own(frame.code.file)])
            # A mere hint counts only in the main thread, and not once the job has been seen to train.
            least = Evidence.HINT if number or self._has_trained else Evidence.NONE
            if reader and reader.roles.evidence > (max(best.roles.evidence, least) if best else least):
                best = reader
        if not best:
            return None
        self._has_trained |= best.roles.evidence > Evidence.HINT
        with contextlib.suppress(Unreadable):  # a torn read is worth one more try
            return best.look()
        return best.look()

    def _reader(self, own: list[LiveFrame]) -> LoopReader | None:
        """Return the reader of a thread's outermost running loop, if it or one inside it looks like training."""
        function = self._outlines.function
        if (
            first := next((n for n, each in enumerate(own) if function(each.code).loops_at(each.offset)), None)
        ) is None:
            return None
        caller, frames = own[first], {frame.code: frame for frame in reversed(own[first:])}
        span = function(caller.code).loops_at(caller.offset)[0]
        reader, covered = self._readers.get(span) or self._outline(span, frames)
        for frame in own[first + 1 :]:
            if frame.code not in covered:  # a call through a library or a variable shows its target only as it runs
                if frame.code not in self._trains:
                    remember(self._trains, frame.code, trains(function(frame.code).statements))
                if not self._trains[frame.code]:
                    continue
                remember(self._outlines.seen_calls, (caller.code, caller.offset), frame)
                reader, entered = self._outline(span, frames)
                covered = covered | entered | {frame.code}
            caller = frame
        remember(self._readers, span, (reader, covered))
        if reader:
            reader.frames |= {code: frame for code, frame in frames.items() if code in covered}
        return reader

    def _outline(self, span: Span, frames: dict[Code, LiveFrame]) -> tuple[LoopReader | None, set[Code]]:
        def is_optimizer(variable: Expression) -> bool:
            with contextlib.suppress(Unreadable):
                at = self._outlines.find(variable, frames)
                return bool(at and "torch.optim.optimizer.Optimizer" in self._python.objects.classes(at))
            return False

        root, entered = self._outlines.tree(span, frames)
        roles = find_roles(root, is_optimizer)
        self._python.frames.offset_now(frames[span.code])  # raises if the reads ran out, and left the tree incomplete
        return LoopReader(self._python, self._outlines, roles) if roles else None, entered
