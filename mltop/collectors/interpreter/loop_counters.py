"""What counts a loop's turns, and at which count the loop ends, as far as its code tells."""

import re
from typing import NamedTuple

from mltop.collectors.interpreter.bytecode import COMPARISONS, Expression, last_name, parts
from mltop.collectors.interpreter.outline import ERROR, Event, Loop

STEP_NAME = re.compile(
    r"_?((global|total|num|n|nb|cur|curr|current|completed|train|training|optimizer|optim|opt|update|grad)_?)*"
    r"(step|iter|iteration|it|itr|update|batch|batche)s?(_?(num|count|counter|cnt|idx|id|i|done|so_far|no))?"
)
EPOCH_NAME = re.compile(r"_?((cur|curr|current|i|n)_?)?(e|ep|epoch)(_?(num|idx|index|id|i|no))?")
_MIRRORED = dict(zip(COMPARISONS, (">", ">=", "==", "!=", "<", "<="), strict=True))
_NEGATED = dict(zip(COMPARISONS, (">=", ">", "!=", "==", "<=", "<"), strict=True))
_ONE = ("number", 1)


class Work(NamedTuple):
    """Where the work lies in a loop's turn."""

    after: int  # this many events
    finished: int  # from this offset on


class Counter(NamedTuple):
    """A variable that a loop raises by one, or else a for loop's iterator."""

    loop: Loop
    variable: Expression
    raised: Event | None
    first: int  # the number of the first turn. A loop that starts beyond 1 has been resumed.
    # At these offsets the count needs this added: it was raised before the work, or is yet to be raised after it.
    correction: tuple[range, int]
    restarts: bool = False  # with each pass of the loop
    trusted: bool = False  # more than the loop's iterator
    bar: Expression | None = None  # the progress bar whose count it is
    limits: tuple[tuple[Expression, int], ...] = ()  # the loop ends after as many turns as one of these sums
    leaves_early: bool = False  # the loop can also end on something else, such as a time limit
    defers: bool = False  # the run ends on a count that cannot be worked out


def index_of(loop: Loop, work: Work) -> Counter | None:
    """Return the counter that a for loop's iterator is."""
    if not loop.iterable:
        return None
    calls = ((last_name(part[1]), *part[2:]) for part in parts(loop.iterable) if part[0] == "call")
    match next((call for call in calls if call[0] in ("enumerate", "count", "range", "trange")), None):
        case ("range" | "trange", _):
            first = 0
        case ("enumerate", _, ("number", start)) | ("count" | "range" | "trange", ("number", start), *_):
            first = int(start == 1)
        case ("count", ("+", _, ("number", 1))) | (str(), _, ("+", _, ("number", 1)) | ("+", ("number", 1), _), *_):
            first = 1
        case _:
            first = 0
    return _with_limits(
        Counter(loop, loop.index, None, first, (range(work.finished, loop.place[-1].end), 1)), work, len(loop.events)
    )


def variable_of(loop: Loop, work: Work, fitting_name: re.Pattern[str]) -> Counter | None:
    """Return the loop's best variable: one on which it ends, one with a fitting name, any other, or a bar's count."""
    tested = {part for one in (loop, *loop.around()) for each in _exits(one) for part in parts(each.value)}
    targets, found = [each.target for one in loop.walk() for each in one.events], []
    for number, event in enumerate(loop.events):
        if not (bar := updated_bar(event)) and not (is_increment(event) and targets.count(event.target) == 1):
            continue
        variable = (".", bar, "n") if bar else event.target
        name, is_tested, plain = last_name(variable), variable in tested, not event.guards
        named = bool(fitting_name.fullmatch(name))
        if not (named or bar or plain):
            continue
        outer = (each for one in loop.around()[:2] for each in one.events)
        restarts = any(each.target == bar or (each.target == variable and each.value[0] == "number") for each in outer)
        starts = loop.function.assigned.get(("name", variable[-1]), []) if not bar else []
        first = next((int(value[1]) for value in starts if value in (_ONE, ("number", -1))), 0)
        trusted = not restarts and (is_tested or (named and (bool(loop.parent) or not plain or "global" in name)))
        correction = _correction(loop, number, work) if plain else (range(0), 0)
        counter = Counter(loop, variable, event, first, correction, restarts, trusted, bar)
        found.append(((trusted, is_tested, named, "global" in name, named and not plain, not bar), -number, counter))
    if not found:
        return None
    _, number, counter = max(found, key=lambda each: each[:2])
    return _with_limits(counter, work, -number)


def is_increment(event: Event) -> bool:
    return event.kind == "assign" and event.value in (("+", event.target, _ONE), ("+", _ONE, event.target))


def updated_bar(event: Event) -> Expression | None:
    match event.value:
        case ("call", (".", bar, "update"), *by) if event.kind == "call" and by in ([], [_ONE]):
            return tuple(bar) if re.search("bar|tqdm|prog|^t$", last_name(bar)) else None
    return None


def _correction(loop: Loop, number: int, work: Work) -> tuple[range, int]:
    # In a function that the loop calls, it cannot be told whether the job has passed the increment, unless it is first.
    raised_at = loop.events[number].offset
    calls_before = sum(each.offset == raised_at and each.kind == "call" for each in loop.events[:number])
    if number < work.after:
        return (range(raised_at, loop.place[-1].end), -1) if calls_before <= 1 else (range(0), 0)
    return (range(work.finished, raised_at), 1) if not calls_before else (range(0), 0)


def _exits(loop: Loop, errors: bool = False) -> list[Event]:
    return [each for each in loop.events if each.kind.startswith("exit") and (errors or each.target != ERROR)]


def _with_limits(counter: Counter, work: Work, raised: int) -> Counter:
    loop, variable, limits, leaves_early, defers = counter.loop, counter.variable, [], False, False
    changing = {each.target for one in loop.walk() for each in one.events if last_name(each.target)}
    for event in _exits(loop, errors=True):
        tested, number = set(parts(event.value)), loop.events.index(event)
        if variable in tested and (limit := _limit(event, counter)):
            limits.append((limit[0], limit[1] + (number >= work.after) - (number > raised) - counter.first))
        elif event.target == ERROR:  # it is not meant to happen
            continue
        elif variable in tested:
            leaves_early = defers = True
        elif any(STEP_NAME.fullmatch(last_name(each)) for each in tested & changing):
            defers = True
        else:
            leaves_early |= any(each in changing or each[0] == "call" for each in tested)
    # An outer loop that tests the count stops only after a whole pass.
    outer = (part for one in loop.around() for each in _exits(one) for part in parts(each.value))
    defers |= not limits and bool(counter.raised) and variable in outer
    return counter._replace(limits=tuple(limits), leaves_early=leaves_early, defers=defers)


def _limit(test: Event, counter: Counter) -> tuple[Expression, int] | None:
    """Return the value of the counter's variable at which a test ends the loop, as a sum."""
    if test.value[0] not in COMPARISONS:
        return None
    operator, left, right = test.value
    operator = operator if test.kind == "exit_if" else _NEGATED[operator]
    if counter.variable in parts(right):
        operator, left, right = _MIRRORED[operator], right, left
    others = test.guards - (counter.raised.guards if counter.raised else frozenset())
    if not all(right in parts(each) for each in others):  # another condition may only ask whether there is a limit
        return None
    if operator not in (">", ">=", "==") or left not in (counter.variable, ("+", counter.variable, _ONE)):
        return None
    return right, (operator == ">") - (left != counter.variable)
