"""Finds the loop around the model, and the ways to cut it into two halves that each run once a step."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from mltop.analysis.profile.breakdown import Attribute
from mltop.analysis.profile.steps.history import Interval, StackRef
from mltop.model.profile import PAUSES
from mltop.model.readings import Frame, SourceLines

_CALLEE = Frame("", "<callee>", 0)
_CONDITION_LINES = 4
_EVERY_NTH = re.compile(r"(?:el)?if\b[^#'\"]*(?:%|_every|every_|_interval|_freq)")
_BRANCH_ENDS = re.compile(r"(?:for|while|def)\b|$")
# A smaller share of time in another function, called from the same line, is put down to stacks that lost frames.
_TORN_SHARE = 0.02

Times = Mapping[StackRef, float]


class Position(NamedTuple):
    """The frame and line at which a stack leaves the loop's path. `line` is None if it is in another function."""

    depth: int
    line: int | None


class Loop(NamedTuple):
    training: bool  # it has forward and backward passes
    positions: dict[StackRef, Position]  # without the stacks that say nothing of the order
    paused: frozenset[StackRef]  # evaluation, checkpoints and the like
    halves: tuple[frozenset[Position], ...]


def find_loop(intervals: Sequence[Interval], attribute: Attribute, lines: SourceLines) -> Loop | None:
    """Return the loop, or None if no rule knows its model. In unknown code, layers and epochs both look like steps."""
    times: dict[StackRef, float] = {}
    for start, end, ref, _, _ in intervals:
        times[ref] = times.get(ref, 0) + end - start
    phases = {ref: attribute(ref.stack).phase for ref in times}

    def within(*names: str) -> dict[StackRef, float]:
        return {ref: time for ref, time in times.items() if phases[ref] in names}

    forward, backward, compute = within("forward"), within("backward"), within("compute")
    only_evaluates = not (backward or compute) and _total(within("evaluation")) > 0.9 * _total(times)
    paused = frozenset(() if only_evaluates else within(*PAUSES))
    work = {ref: time for ref, time in times.items() if ref not in paused and ref.stack}
    path = _path_to_backward(forward, backward) if forward and backward else None
    training = path is not None
    if not path and (model := max(forward, backward, compute, key=_total)):
        path = _path_to_model(model, work, attribute)
    if not path:
        return None
    positions = _find_positions(path, work, lines)
    forward_positions = {positions[ref] for ref in forward if ref in positions} if training else set()
    return Loop(training, positions, paused, tuple(_halves(path, positions, times, forward_positions)))


def lines_above(frame: Frame) -> Iterator[Frame]:
    """Yield the source lines that tell whether the frame's line runs in every step, its own first."""
    return (frame._replace(line=line) for line in range(frame.line, max(frame.line - _CONDITION_LINES - 1, 0), -1))


def _is_occasional(frame: Frame, lines: SourceLines) -> bool:
    """Return True for a line under a condition such as `if step % 100 == 0`."""
    texts = (lines.get(above, "") for above in lines_above(frame))
    return any(map(_EVERY_NTH.match, takewhile(lambda text: not _BRANCH_ENDS.match(text), texts)))


def _total(times: Times) -> float:
    return sum(times.values())


def _heaviest_path(times: Times) -> Iterator[Frame]:
    """Yield the frames of the call path with the most time."""
    depth = 0
    while True:
        children: dict[Frame, dict[StackRef, float]] = {}
        for ref, time in times.items():
            if depth < len(ref.stack):
                children.setdefault(ref.stack[depth], {})[ref] = time
        if 2 * sum(map(_total, children.values())) <= _total(times):
            return
        frame, times = max(children.items(), key=lambda child: _total(child[1]))
        yield frame
        depth += 1


def _path_to_backward(forward: Times, backward: Times) -> tuple[Frame, ...] | None:
    path, whole = [], _total(forward)
    for depth, frame in enumerate(_heaviest_path(backward)):
        path.append(frame)
        forward = {ref: time for ref, time in forward.items() if ref.stack[depth : depth + 1] == (frame,)}
        if _total(forward) < 0.1 * whole:
            return tuple(path)
    return None


def _path_to_model(model: Times, work: Times, attribute: Attribute) -> tuple[Frame, ...] | None:
    """Return the path to the line that calls the model, whose own frames are in its phase on every line."""
    path, phase = tuple(_heaviest_path(model)), attribute(next(iter(model)).stack).phase
    for depth in range(1, len(path)):
        if attribute((*path[:depth], path[depth]._replace(line=0), _CALLEE)).phase == phase:
            # A function that also loads the input holds the loop, whatever its name suggests.
            loading = (_position(path, ref.stack) for ref in work if attribute(ref.stack).phase == "data")
            return path[: max([depth, *(each.depth + 1 for each in loading if each.line)])]
    return None


def _position(path: Sequence[Frame], stack: Sequence[Frame]) -> Position:
    for depth, (frame, other) in enumerate(zip(path, stack, strict=False)):
        if frame != other:
            return Position(depth, other.line or None if frame[:2] == other[:2] else None)
    return Position(len(path), 0) if len(stack) >= len(path) else Position(len(stack), None)


def _find_positions(path: tuple[Frame, ...], work: Times, lines: SourceLines) -> dict[StackRef, Position]:
    positions = {ref: _position(path, ref.stack) for ref in work}
    times: Counter[Position] = Counter()
    for ref, position in positions.items():
        times[position] += round(work[ref] * 1e6)

    def tells_order(position: Position) -> bool:
        if position.line is None:
            return times[position] > _TORN_SHARE * times.total()
        return position.depth == len(path) or not _is_occasional(
            path[position.depth]._replace(line=position.line), lines
        )

    telling = set(filter(tells_order, times))
    return {ref: position for ref, position in positions.items() if position in telling}


def _halves(
    path: tuple[Frame, ...],
    positions: Mapping[StackRef, Position],
    times: Times,
    forward_positions: Collection[Position],
) -> Iterator[frozenset[Position]]:
    """Yield candidate halves. In each frame: the path's line alone, and with the lines before or after it."""
    seconds: dict[Position, float] = {}
    for ref, position in positions.items():
        seconds[position] = seconds.get(position, 0) + times[ref]
    middle, found = sum(seconds.values()) / 2, {frozenset(seconds), frozenset[Position]()}
    for depth, frame in enumerate(path):
        below = [position for position in seconds if position.depth > depth]
        beside = sorted((position.line, position) for position in seconds if position.depth == depth and position.line)
        after = [position for line, position in beside if line > frame.line]
        before = [position for line, position in beside[::-1] if line < frame.line]
        for neighbours in ([], after, before):
            half, time = set(below), sum(seconds[position] for position in below)
            for position in neighbours:
                if time + seconds[position] / 2 > middle or (position in forward_positions and depth == len(path) - 1):
                    break
                half.add(position)
                time += seconds[position]
            if below and half not in found:
                found.add(frozenset(half))
                yield frozenset(half)
