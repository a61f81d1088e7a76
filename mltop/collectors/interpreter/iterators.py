"""How far a for loop's iterator has come, and where it ends. Any method may raise `Unreadable`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mltop.collectors.interpreter.frames import LiveFrame
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.lengths import BATCH_SAMPLER, RANDOM_SAMPLER, SHARD, Lengths
from mltop.collectors.interpreter.memory import Unreadable
from mltop.collectors.interpreter.outline import Outlines

# The words after an iterator's header. These structs are in no header file, so the tests read them on every version.
_FIELDS = {
    "range_iterator": "index start stride length",
    "list_iterator": "index source",
    "tuple_iterator": "index source",
    "iterator": "index source",  # of anything else with `__getitem__`, such as an array
    "enumerate": "index source",
    "itertools.count": "index large",
    "itertools.islice": "source next stop stride index",
    "zip": "size sources",
    "map": "sources",
    "itertools.cycle": "",
}
_RANGE_FROM_3_12 = "start stride length"  # of what is left
_WITH = {"method", "builtin_function_or_method", "function", "method_descriptor"}  # an `__exit__`
_LOADER = "torch.utils.data.dataloader._BaseDataLoaderIter"
BAR = "tqdm.std.tqdm"
_MAX_DEPTH = 8


class Position(NamedTuple):
    # Returns the items that are done with. It is told whether the loop is fetching the next, or still works on one.
    done: Callable[[bool], int] | None
    end: float | None = None  # what `done` comes to; infinite for an endless iterator
    numbered: bool = False  # `done` is the number that a `range`, `count` or `enumerate` gives
    bar: bool = False
    announced: int | None = None  # the total that the bar was given


class Iterators:
    def __init__(self, python: Interpreter, outlines: Outlines, lengths: Lengths) -> None:
        self._python, self._objects, self._outlines, self._lengths = python, python.objects, outlines, lengths

    def of_loop(self, frame: LiveFrame, depth: int) -> int | None:
        """Return the iterator of a running for loop, which has `depth` others around it."""
        slots = iter(self._python.frames.value_stack(frame))
        for slot in slots:
            if slot and self._objects.classes(slot) & _WITH:
                if self._python.minor >= 14:
                    next(slots, None)  # its `self`
            elif (depth := depth - 1) < 0:
                return slot
        return None

    def position(self, at: int | None, fetching: bool, depth: int = 0) -> Position:
        if not at or depth > _MAX_DEPTH:
            return Position(None)
        objects, classes = self._objects, self._objects.classes(at)
        if _LOADER in classes:

            def yielded(fetching: bool) -> int:
                return self._count(objects.member(at, "_num_yielded"), at) - (not fetching)

            return Position(yielded, self._batches(at))
        if frame := self._python.frames.generator_frame(at):
            return self._generator(at, frame, fetching, depth + 1)
        if not (kind := next(iter(classes & _FIELDS.keys()), None)):
            return Position(None)
        names = (_RANGE_FROM_3_12 if kind == "range_iterator" and self._python.minor >= 12 else _FIELDS[kind]).split()
        type_at = self._python.memory.word(at + 8)

        def read() -> dict[str, int]:
            words = memoryview(self._python.memory.read(at, 16 + 8 * len(names))).cast("q")
            objects.confirm(at)
            if words[1] != type_at or not 0 < words[0] < 2**32:
                raise Unreadable
            return dict(zip(names, words[2:], strict=True))

        def field(name: str) -> int | None:
            return objects.pointer(at + 16 + 8 * names.index(name), at)

        def done(fetching: bool) -> int:
            now = read()
            return now.get("index", 0) + (now["start"] // stride if "start" in now else 0) - (not fetching)

        fields = read()
        if not (stride := fields.get("stride", 1)):
            raise Unreadable
        match kind:
            case "range_iterator" if stride > 0:
                return Position(done, fields["start"] // stride + fields["length"], stride == 1)
            case "list_iterator" | "tuple_iterator" | "iterator" if source := field("source"):
                return Position(done, self._lengths.length(source))
            case "itertools.count":
                return Position(None if fields["large"] else done, math.inf, True)
            case "itertools.cycle":
                return Position(None, math.inf)
            case "enumerate":
                inner = self.position(field("source"), fetching, depth + 1)
                return inner._replace(done=done, end=_end(done, [inner], fetching), numbered=True)
            case "itertools.islice" if stride == 1:
                inner = self.position(field("source"), fetching, depth + 1)
                ends = _end(done, [inner], fetching), None if fields["stop"] < 0 else fields["stop"]
                return Position(done, min((end for end in ends if end is not None), default=None), bar=inner.bar)
            case "zip" | "map" if sources := field("sources"):
                count = min(objects.length(sources) or 0, _MAX_DEPTH)
                inners = [self.position(objects.item(sources, n), fetching, depth + 1) for n in range(count)]
                return _zipped(inners, fetching)
        return Position(None)

    def _count(self, at: int | None, iterator: int) -> int:
        if (count := self._lengths.whole(at)) is None:
            raise Unreadable
        self._objects.confirm(iterator)
        return count

    def _batches(self, loader: int) -> int | None:
        """Return the length of a PyTorch loader's pass. A tensor's length cannot be read, but its sampler knows it."""
        sampler, frames = self._objects.member(loader, "_index_sampler"), self._python.frames
        if (length := self._lengths.length(sampler)) is not None:
            return length
        at = self._objects.member(loader, "_sampler_iter")
        for _ in range(_MAX_DEPTH):
            if not (frame := frames.generator_frame(at) if at else None):
                break
            if RANDOM_SAMPLER in (classes := self._classes_of_self(frame)):
                return self._lengths.length(sampler, samples=self._lengths.whole(frames.variable(frame, "n")))
            if "sampler_iter" in frames.codes.variable_names(frame.code):
                at = frames.variable(frame, "sampler_iter")
            elif SHARD in classes and (at := self.of_loop(frame, 0)) and "enumerate" in self._objects.classes(at):
                at = self._objects.pointer(at + 24, at)
            else:
                at = self.of_loop(frame, 0) if BATCH_SAMPLER in classes else None
        samples = self.position(at, True).end if at and "range_iterator" in self._objects.classes(at) else None
        return self._lengths.length(sampler, samples=int(samples)) if samples else None

    def _classes_of_self(self, frame: LiveFrame) -> frozenset[str]:
        own = self._python.frames.variable(frame, "self") if "_iter" in frame.code.name else None
        return self._objects.classes(own) if own else frozenset()

    def _generator(self, at: int, frame: LiveFrame, fetching: bool, depth: int) -> Position:
        frames, classes = self._python.frames, self._classes_of_self(frame)

        def counted(name: str) -> Callable[[bool], int]:
            return lambda _: self._count(frames.variable(frame, name), at)

        if "accelerate.data_loader.DataLoaderShard" in classes:  # it fetches a batch ahead
            inner = self.position(frames.variable(frame, "dataloader_iter"), True, depth)
            return Position(counted("batch_index"), inner.end)
        if BAR in classes and "iterable" in frames.codes.variable_names(frame.code):
            inner = self.position(self.of_loop(frame, 0), fetching, depth)
            if not inner.done and frames.variable(frame, "n"):  # the bar's own `n` lags, and a disabled bar has none
                inner = Position(counted("n"))
            total = self._outlines.find((".", ("local", frame.code, "self"), "total"), {frame.code: frame})
            return inner._replace(bar=True, announced=self._lengths.whole(total))
        if not (before_yield := self._outlines.function(frame.code).handing_on(frame.offset)):
            return Position(None)
        if not (inner_done := (inner := self.position(self.of_loop(frame, 0), fetching, depth)).done):
            return inner

        def done(fetching: bool) -> int:
            self._objects.confirm(at)
            return inner_done(fetching and frames.offset_now(frame) not in before_yield)

        return inner._replace(done=done)


def _end(done: Callable[[bool], int], inners: list[Position], fetching: bool) -> float | None:
    """Return what `done` comes to when the first of the iterators that it draws from ends."""
    before = done(fetching)
    left = [each.end - (each.done(fetching) if each.done else before) for each in inners if each.end is not None]
    if done(fetching) != before:
        raise Unreadable
    return before + min(left) if left else None


def _zipped(inners: list[Position], fetching: bool) -> Position:
    # While the loop waits for one iterator, those before it have already given their next item.
    def settled(each: Position) -> Position:
        done = each.done
        return each._replace(done=lambda _: done(False)) if done and each is not inners[-1] else each

    inners = [settled(each) for each in inners]
    first = next((each for each in inners if each.done), None)
    if not first or not first.done:
        return Position(None)
    numbered = first.numbered and first is inners[0]
    return Position(first.done, _end(first.done, inners, fetching), numbered, any(each.bar for each in inners))
