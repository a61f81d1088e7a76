"""Whole numbers and lengths, worked out without running the job's code. Any method may raise `Unreadable`."""

import math
import operator
from collections.abc import Callable

from mltop.collectors.interpreter.bytecode import Expression, last_name
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.outline import Outlines

BATCH_SAMPLER, RANDOM_SAMPLER = "torch.utils.data.sampler.BatchSampler", "torch.utils.data.sampler.RandomSampler"
SHARD = "accelerate.data_loader.BatchSamplerShard"
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
_MAX_DEPTH = 8


class Lengths:
    def __init__(self, python: Interpreter, outlines: Outlines) -> None:
        self._memory, self._objects, self._outlines = python.memory, python.objects, outlines

    def whole(self, at: int | None) -> int | None:
        """Return the value of a number without a fraction, such as 3 or 1e5."""
        number = self._objects.number(at) if at else None
        return int(number) if number is not None and math.isfinite(number) and number == int(number) else None

    def evaluate(self, expression: Expression, find: Callable[[Expression], int | None], depth: int = 0) -> int | None:
        """Return the value of arithmetic on whole numbers and lengths. `find` gives a variable's object."""
        match expression:
            case ("number", value):
                return int(value) if value % 1 == 0 else None
            case ("call", function, argument) if last_name(function) == "len":
                return self.length(find(argument), depth)
            case ("call", function, argument) if last_name(function) == "int":
                return self.evaluate(argument, find, depth)
            case ("[]", (".", array, "shape"), ("number", 0)):
                return self.length(find(array), depth)
            case (symbol, left, right) if symbol in _ARITHMETIC:
                a, b = self.evaluate(left, find, depth), self.evaluate(right, find, depth)
                return None if a is None or b is None or (symbol, b) == ("//", 0) else _ARITHMETIC[symbol](a, b)
        return self.whole(find(expression))

    def length(self, at: int | None, depth: int = 0, samples: int | None = None) -> int | None:
        """Return what `len` would give. `samples` is the length of the data under a batch sampler, if it is known."""
        if not at or (depth := depth + 1) > _MAX_DEPTH:
            return None
        objects, classes = self._objects, self._objects.classes(at)
        if (length := objects.length(at)) is not None:
            return length
        if "numpy.ndarray" in classes:
            return self._memory.word(self._memory.word(at + 32))  # the first of its dimensions
        if not (found := self._outlines.code_of(objects.member(at, "__len__"))):
            return None

        def setting(name: str) -> int | None:
            return self.whole(objects.member(at, name))

        def batches(items: int | None, size: int | None) -> int | None:
            return None if items is None or not size else items // size if setting("drop_last") else -(-items // size)

        if found[0].file.endswith(("/utils/data/dataloader.py", "/utils/data/sampler.py", "/data_loader.py")):
            if "torch.utils.data.dataloader.DataLoader" in classes:
                return self.length(objects.member(at, "batch_sampler"), depth)
            if SHARD in classes:
                size = 1 if setting("split_batches") else setting("even_batches") and setting("num_processes")
                return batches(self.length(objects.member(at, "batch_sampler"), depth, samples), size)
            if BATCH_SAMPLER in classes:
                return batches(self.length(objects.member(at, "sampler"), depth) or samples, setting("batch_size"))
            if RANDOM_SAMPLER in classes:
                return setting("_num_samples") or self.length(objects.member(at, "data_source"), depth)
        returns = [each.value for each in self._outlines.function(found[0]).statements if each.kind == "return"]
        if len(returns) != 1:
            return None
        bound = self._outlines.bind(*found, {"self": ("object", at)})
        return self.evaluate(bound(returns[0]), lambda path: self._outlines.find(path, {}), depth)
