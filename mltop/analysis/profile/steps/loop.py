"""Finds the loop in the stacks, and the ways to cut it into two halves that each run once a step."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from mltop.analysis.profile.breakdown import Attribute
from mltop.analysis.profile.steps import source
from mltop.analysis.profile.steps.trail import Place, Visit
from mltop.model.profile import PAUSES
from mltop.model.readings import Frame, SourceLines

MODEL_FRAMES = 12
_CALLEE = Frame("", "<callee>", 0)
# For code that no rule knows, where an epoch of steps looks just like a step of layers.
_RUNS_STEPS = re.compile(r"(?i)^(?!.*(?:step|batch|iter)).*(?:epoch|loop)|^_?(?:fit|train)$")
_RUNS_LAYERS = re.compile(r"(?i)^_*(?:forward\w*|call|apply|\w*model|\w*layer|\w*block|net|network)_*$")
_SETTLED_S = 8
# Less than this in another function, called from the same line, is taken for stacks that lost frames.
_TORN_SHARE = 0.02

Times = Mapping[Place, float]


class Turn(NamedTuple):
    """Where a stack leaves the loop's path. `line` is None if it is in another function there."""

    depth: int
    line: int | None


class Loop(NamedTuple):
    path: tuple[Frame, ...]  # down to the line that does a step's main work
    training: bool  # the path ends where backward parts from forward
    known: bool  # rules found the model, so the path cannot end among its layers
    turns: dict[Place, Turn]  # without the places that say nothing of the order
    paused: frozenset[Place]
    halves: tuple[frozenset[Turn], ...]


def find_loop(
    visits: Sequence[Visit], attribute: Attribute, lines: SourceLines, pauses: Sequence[str] = PAUSES
) -> Loop | None:
    times: dict[Place, float] = {}
    for start, end, place, _, _ in visits:
        times[place] = times.get(place, 0) + end - start
    phases = {place: attribute(place.stack).phase for place in times}

    def within(*names: str) -> dict[Place, float]:
        return {place: time for place, time in times.items() if phases[place] in names}

    forward, backward, compute = within("forward"), within("backward"), within("compute")
    only_evaluates = not (backward or compute) and _total(within("evaluation")) > 0.9 * _total(times)
    paused = frozenset(() if only_evaluates else within(*pauses))
    work = {place: time for place, time in times.items() if place not in paused and place.stack}
    if not work:
        return None
    path = _where_passes_part(forward, backward) if forward and backward else None
    training = path is not None
    if not path and (model := max(forward, backward, compute, key=_total)):
        path = _where_model_starts(model, work, attribute, lines)
    known = path is not None
    path = path or _outermost_loop(work, visits, phases)
    turns = _find_turns(path, work, lines)
    apart = {turns[place] for place in forward if place in turns} if training else set()
    return Loop(path, training, known, turns, paused, tuple(_halves(path, turns, times, apart)))


def model_depth(stack: Sequence[Frame], phase: str, attribute: Attribute) -> int | None:
    """The outermost frame that is in `phase` on any of its lines. None if only the innermost line is."""
    for depth in range(1, len(stack)):
        if attribute((*stack[:depth], stack[depth]._replace(line=0), _CALLEE)).phase == phase:
            return depth
    return None


def _total(times: Times) -> float:
    return sum(times.values())


def _heaviest_path(times: Times) -> Iterator[tuple[Frame, Times]]:
    """Each frame, with the places below it."""
    depth = 0
    while True:
        children: dict[Frame, dict[Place, float]] = {}
        for place, time in times.items():
            if depth < len(place.stack):
                children.setdefault(place.stack[depth], {})[place] = time
        if 2 * sum(map(_total, children.values())) <= _total(times):
            return
        frame, times = max(children.items(), key=lambda child: _total(child[1]))
        yield frame, times
        depth += 1


def _where_passes_part(forward: Times, backward: Times) -> tuple[Frame, ...] | None:
    path, whole = [], _total(forward)
    for depth, (frame, _) in enumerate(_heaviest_path(backward)):
        path.append(frame)
        forward = {place: time for place, time in forward.items() if place.stack[depth : depth + 1] == (frame,)}
        if _total(forward) < 0.1 * whole:
            return tuple(path)
    return None


def _where_model_starts(
    model: Times, work: Times, attribute: Attribute, lines: SourceLines
) -> tuple[Frame, ...] | None:
    levels = list(_heaviest_path(model))
    path = tuple(frame for frame, _ in levels)
    start = model_depth(path, attribute(next(iter(model)).stack).phase, attribute)
    if start is None:
        return None
    # A function that also loads the input holds the loop, whatever its name suggests.
    loading = [place.stack for place in work if attribute(place.stack).phase == "data"]
    start = max([start, *(turn.depth + 1 for stack in loading if (turn := _turn(path, stack)).line)])
    # A loop may do next to nothing but call the model. Its own lines then mark the step, up to its first loop.
    for depth in range(start, min(start + MODEL_FRAMES, len(path))):
        if (
            _total(levels[depth - 1][1]) < 0.9 * _total(work)
            or source.calls_several_layers(path[depth - 1], lines)
            or not source.runs_once(path[depth], lines)
        ):
            return path[:depth]
    return path[: start + MODEL_FRAMES]


def _outermost_loop(work: Times, visits: Sequence[Visit], phases: Mapping[Place, str]) -> tuple[Frame, ...]:
    levels = list(_heaviest_path(work))
    path = tuple(frame for frame, _ in levels)
    for depth, (_, inside) in enumerate(levels[:-1]):
        callee = path[depth + 1].name.rpartition(".")[2]
        if _RUNS_LAYERS.match(callee) and len(inside) < len(work):
            return path[: depth + 1]
        elsewhere = {
            place
            for place in (levels[depth - 1][1] if depth else work)
            if place not in inside and _turn(path, place.stack).line
        }
        fetches = any(phases[place] == "data" for place in inside) and len({phases[place] for place in inside}) > 1
        holds_steps = _RUNS_STEPS.match(callee) or (fetches and not any(phases[each] == "data" for each in elsewhere))
        if _RUNS_LAYERS.match(callee) or (not holds_steps and _keeps_returning(visits, elsewhere, inside)):
            return path[: depth + 1]
    return path


def _keeps_returning(visits: Sequence[Visit], elsewhere: Collection[Place], inside: Collection[Place]) -> bool:
    """As a loop does. A single stay that is long past was the program's start."""
    stays, away, left_at = 0, False, 0.0
    for visit in visits if elsewhere else ():
        if visit.place in elsewhere:
            stays, away, left_at = stays + (not away), True, visit.end
        elif visit.place in inside:
            away = False
    return stays > 1 or (stays == 1 and visits[-1].end - left_at < _SETTLED_S)


def _turn(path: Sequence[Frame], stack: Sequence[Frame]) -> Turn:
    for depth, (frame, other) in enumerate(zip(path, stack, strict=False)):
        if frame != other:
            return Turn(depth, other.line or None if frame[:2] == other[:2] else None)
    return Turn(len(path), 0) if len(stack) >= len(path) else Turn(len(stack), None)


def _find_turns(path: tuple[Frame, ...], work: Times, lines: SourceLines) -> dict[Place, Turn]:
    turns = {place: _turn(path, place.stack) for place in work}
    times: Counter[Turn] = Counter()
    for place, turn in turns.items():
        times[turn] += round(work[place] * 1e6)

    def tells_order(turn: Turn) -> bool:
        if turn.line is None:
            return times[turn] > _TORN_SHARE * times.total()
        return turn.depth == len(path) or not source.is_occasional(path[turn.depth]._replace(line=turn.line), lines)

    telling = set(filter(tells_order, times))
    return {place: turn for place, turn in turns.items() if turn in telling}


def _halves(
    path: tuple[Frame, ...], turns: Mapping[Place, Turn], times: Times, apart: Collection[Turn]
) -> Iterator[frozenset[Turn]]:
    """In each frame of the path: its line alone, and with its neighbours on either side, up to half of the time."""
    seconds: dict[Turn, float] = {}
    for place, turn in turns.items():
        seconds[turn] = seconds.get(turn, 0) + times[place]
    middle, found = sum(seconds.values()) / 2, {frozenset(seconds), frozenset[Turn]()}
    for depth, frame in enumerate(path):
        below = [turn for turn in seconds if turn.depth > depth]
        beside = sorted((turn.line, turn) for turn in seconds if turn.depth == depth and turn.line)
        after = [turn for line, turn in beside if line > frame.line]
        before = [turn for line, turn in beside[::-1] if line < frame.line]
        for neighbours in ([], after, before):
            half, time = set(below), sum(seconds[turn] for turn in below)
            for turn in neighbours:
                if time + seconds[turn] / 2 > middle or (turn in apart and depth == len(path) - 1):
                    break
                half.add(turn)
                time += seconds[turn]
            if below and half not in found:
                found.add(frozenset(half))
                yield frozenset(half)
