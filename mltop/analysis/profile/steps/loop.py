"""Finds the loop in the stacks, and the ways to cut it into two halves that each run once a step."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from mltop.analysis.profile.breakdown import Attribute
from mltop.analysis.profile.steps import source_lines
from mltop.analysis.profile.steps.history import Interval, StackRef
from mltop.model.profile import PAUSES
from mltop.model.readings import Frame, SourceLines

MODEL_FRAMES = 12
_CALLEE = Frame("", "<callee>", 0)
# In code that no rule knows, an epoch of steps looks just like a step of layers. Only function names tell them apart.
_RUNS_STEPS = re.compile(r"(?i)^(?!.*(?:step|batch|iter)).*(?:epoch|loop)|^_?(?:fit|train)$")
_RUNS_LAYERS = re.compile(r"(?i)^_*(?:forward\w*|call|apply|\w*model|\w*layer|\w*block|net|network)_*$")
_SETTLED_S = 8
# A smaller share of time in another function, called from the same line, is put down to stacks that lost frames.
_TORN_SHARE = 0.02

Times = Mapping[StackRef, float]


class Position(NamedTuple):
    """The frame and line at which a stack leaves the loop's path. `line` is None if it is in another function."""

    depth: int
    line: int | None


class Loop(NamedTuple):
    path: tuple[Frame, ...]  # down to the line that does a step's main work
    training: bool  # the path ends where backward branches off from forward
    known: bool  # rules found the model, so the path cannot end among its layers
    positions: dict[StackRef, Position]  # without the stacks that say nothing of the order
    paused: frozenset[StackRef]  # evaluation, checkpoints and the like
    halves: tuple[frozenset[Position], ...]


def find_loop(
    intervals: Sequence[Interval], attribute: Attribute, lines: SourceLines, pauses: Sequence[str] = PAUSES
) -> Loop | None:
    """Return the loop that the thread runs, or None if it did no work outside the phases in `pauses`."""
    times: dict[StackRef, float] = {}
    for start, end, ref, _, _ in intervals:
        times[ref] = times.get(ref, 0) + end - start
    phases = {ref: attribute(ref.stack).phase for ref in times}

    def within(*names: str) -> dict[StackRef, float]:
        return {ref: time for ref, time in times.items() if phases[ref] in names}

    forward, backward, compute = within("forward"), within("backward"), within("compute")
    only_evaluates = not (backward or compute) and _total(within("evaluation")) > 0.9 * _total(times)
    paused = frozenset(() if only_evaluates else within(*pauses))
    work = {ref: time for ref, time in times.items() if ref not in paused and ref.stack}
    if not work:
        return None
    path = _path_to_backward(forward, backward) if forward and backward else None
    training = path is not None
    if not path and (model := max(forward, backward, compute, key=_total)):
        path = _path_to_model(model, work, attribute, lines)
    known = path is not None
    path = path or _outermost_loop(work, intervals, phases)
    positions = _find_positions(path, work, lines)
    forward_positions = {positions[ref] for ref in forward if ref in positions} if training else set()
    return Loop(path, training, known, positions, paused, tuple(_halves(path, positions, times, forward_positions)))


def model_depth(stack: Sequence[Frame], phase: str, attribute: Attribute) -> int | None:
    """Return the depth of the outermost frame that is in `phase` on all lines, or None if only the leaf's line is."""
    for depth in range(1, len(stack)):
        if attribute((*stack[:depth], stack[depth]._replace(line=0), _CALLEE)).phase == phase:
            return depth
    return None


def _total(times: Times) -> float:
    return sum(times.values())


def _heaviest_path(times: Times) -> Iterator[tuple[Frame, Times]]:
    """Yield the frames of the call path with the most time, each with the stacks that pass through it."""
    depth = 0
    while True:
        children: dict[Frame, dict[StackRef, float]] = {}
        for ref, time in times.items():
            if depth < len(ref.stack):
                children.setdefault(ref.stack[depth], {})[ref] = time
        if 2 * sum(map(_total, children.values())) <= _total(times):
            return
        frame, times = max(children.items(), key=lambda child: _total(child[1]))
        yield frame, times
        depth += 1


def _path_to_backward(forward: Times, backward: Times) -> tuple[Frame, ...] | None:
    path, whole = [], _total(forward)
    for depth, (frame, _) in enumerate(_heaviest_path(backward)):
        path.append(frame)
        forward = {ref: time for ref, time in forward.items() if ref.stack[depth : depth + 1] == (frame,)}
        if _total(forward) < 0.1 * whole:
            return tuple(path)
    return None


def _path_to_model(model: Times, work: Times, attribute: Attribute, lines: SourceLines) -> tuple[Frame, ...] | None:
    levels = list(_heaviest_path(model))
    path = tuple(frame for frame, _ in levels)
    start = model_depth(path, attribute(next(iter(model)).stack).phase, attribute)
    if start is None:
        return None
    # A function that also loads the input holds the loop, whatever its name suggests.
    loading = [ref.stack for ref in work if attribute(ref.stack).phase == "data"]
    start = max([start, *(position.depth + 1 for stack in loading if (position := _position(path, stack)).line)])
    # A loop may do next to nothing but call the model. Its own lines then mark the step, up to its first loop.
    for depth in range(start, min(start + MODEL_FRAMES, len(path))):
        if (
            _total(levels[depth - 1][1]) < 0.9 * _total(work)
            or source_lines.calls_several_layers(path[depth - 1], lines)
            or not source_lines.runs_once(path[depth], lines)
        ):
            return path[:depth]
    return path[: start + MODEL_FRAMES]


def _outermost_loop(work: Times, intervals: Sequence[Interval], phases: Mapping[StackRef, str]) -> tuple[Frame, ...]:
    levels = list(_heaviest_path(work))
    path = tuple(frame for frame, _ in levels)
    for depth, (_, inside) in enumerate(levels[:-1]):
        callee = path[depth + 1].name.rpartition(".")[2]
        if _RUNS_LAYERS.match(callee) and len(inside) < len(work):
            return path[: depth + 1]
        elsewhere = {
            ref
            for ref in (levels[depth - 1][1] if depth else work)
            if ref not in inside and _position(path, ref.stack).line
        }
        fetches = any(phases[ref] == "data" for ref in inside) and len({phases[ref] for ref in inside}) > 1
        holds_steps = _RUNS_STEPS.match(callee) or (fetches and not any(phases[each] == "data" for each in elsewhere))
        if _RUNS_LAYERS.match(callee) or (not holds_steps and _keeps_returning(intervals, elsewhere, inside)):
            return path[: depth + 1]
    return path


def _keeps_returning(
    intervals: Sequence[Interval], elsewhere: Collection[StackRef], inside: Collection[StackRef]
) -> bool:
    """Return True if the thread keeps going `elsewhere`, as a loop does. One trip long ago was the program's start."""
    trips, away, left_at = 0, False, 0.0
    for interval in intervals if elsewhere else ():
        if interval.ref in elsewhere:
            trips, away, left_at = trips + (not away), True, interval.end
        elif interval.ref in inside:
            away = False
    return trips > 1 or (trips == 1 and intervals[-1].end - left_at < _SETTLED_S)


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
        return position.depth == len(path) or not source_lines.is_occasional(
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
