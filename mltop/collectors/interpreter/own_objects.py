"""Finds objects of given classes in the user's own frames: in a variable, one level below it, or in a loop."""

import contextlib
import enum
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mltop.collectors.interpreter.frames import LiveFrame
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.memory import Unreadable

_MOST_FRAMES = 8  # the outermost. Further in is the model.
_MOST_OBJECTS = 600  # looked at in one frame
_MOST_MEMBERS = 100
_LOOP_SLOTS = 4
_ENUMERATED_AT = 24  # in an `enumerate`, after the header and the index
_NO_HOLDERS = frozenset({"module", "type", "function", "torch.Tensor", "argparse.Namespace"})
_TRAINING = re.compile("(?<!pre)train(?!er)", re.IGNORECASE)
_EVALUATION = re.compile("(?<![a-z])(val(?!ue)|eval|test)", re.IGNORECASE)


class Use(enum.IntEnum):
    """What an object's name says it is for."""

    EVALUATION = 0
    UNKNOWN = 1
    TRAINING = 2


class Held(NamedTuple):
    at: int
    use: Use


def find_objects(python: Interpreter, frames: Iterable[LiveFrame], classes: frozenset[str]) -> list[Held]:
    """Return the objects under the frames, outermost first, without those that are named for evaluation."""
    own, opened = list(itertools.islice(frames, _MOST_FRAMES)), set[int]()
    held = [each for frame in own for each in _named(python, frame, classes, opened)]
    # A loop's iterator has no name, so it could be that of an object for evaluation.
    if all(each.use is not Use.EVALUATION for each in held):
        held += (each for frame in own for each in _iterated(python, frame, classes))
    return [each for each in held if each.use is not Use.EVALUATION]


def _named(python: Interpreter, frame: LiveFrame, classes: frozenset[str], opened: set[int]) -> Iterator[Held]:
    objects = python.objects
    pending: list[tuple[tuple[str, ...], int]] = []  # each object, after its own name and its holder's
    with contextlib.suppress(Unreadable):
        pending += (((name,), at) for name, at in python.frames.variables(frame).items() if name[:2] != "__")
    # Members join the end of the list, so the limit takes from them first.
    for names, at in itertools.islice(pending, _MOST_OBJECTS):
        with contextlib.suppress(Unreadable):
            found = objects.classes(at)
            if not found.isdisjoint(classes):
                yield Held(at, _use(*names, frame.code.name))
            elif len(names) == 1 and at not in opened and found.isdisjoint(_NO_HOLDERS):
                opened.add(at)
                if "dict" not in found or (objects.length(at) or 0) <= _MOST_MEMBERS:
                    members = itertools.islice(objects.members(at).items(), _MOST_MEMBERS)
                    pending += (((name, *names), member) for name, member in members)


def _iterated(python: Interpreter, frame: LiveFrame, classes: frozenset[str]) -> Iterator[Held]:
    """Yield what the frame's loops run over. Their iterators lie at the bottom of its value stack."""
    objects, slots = python.objects, []
    with contextlib.suppress(Unreadable):
        slots = python.frames.value_stack(frame)[:_LOOP_SLOTS]
    for at in slots:
        with contextlib.suppress(Unreadable):
            if at and "enumerate" in objects.classes(at):
                at = objects.pointer(at + _ENUMERATED_AT, at)
            if at and not objects.classes(at).isdisjoint(classes):
                yield Held(at, min(_use(frame.code.name), Use.UNKNOWN))


def _use(*names: str) -> Use:
    """Return what the first of the names says that speaks of only training or only evaluation."""
    for name in names:
        training, evaluation = bool(_TRAINING.search(name)), bool(_EVALUATION.search(name))
        if training != evaluation:
            return Use.TRAINING if training else Use.EVALUATION
    return Use.UNKNOWN
