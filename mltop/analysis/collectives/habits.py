"""Compares a rank's calls with what it called at the same point of its earlier steps.

No step boundaries are needed. The point is found by the longest run of calls before it that has occurred earlier, which
also fits a program that logs or evaluates at every nth step.
"""

from collections.abc import Hashable, Iterable, Sequence

from mltop.model.flight_recorder import Entry

_FEWEST_CALLS = 4  # before a call, for it to count as new
_SIZED_CONTEXT = 2  # a shorter run of equal sizes is chance


class Habits:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._places = _as_text((each.group, each.op.name, each.op.stack) for each in entries)
        self._sizes = _as_text((each.group, each.op) for each in entries)

    def usual(self, index: int) -> int | None:
        """Return the index of the call that would be expected in place of this one, or None if it is no surprise."""
        sized, context = _predict(self._sizes, index)
        if context and self._sizes[sized] == self._sizes[index]:
            return None
        if context >= _SIZED_CONTEXT and self._places[sized] == self._places[index]:
            return sized
        placed, place_context = _predict(self._places, index)
        if place_context and self._places[placed] != self._places[index]:
            return sized if context == place_context else placed
        return None

    def is_new(self, index: int) -> bool:
        """Return whether no earlier call on record has its operation, group and stack."""
        return index >= _FEWEST_CALLS and self._places.find(self._places[index]) == index


def _as_text(keys: Iterable[Hashable]) -> str:
    """Return a character for each key, so that runs can be searched as substrings."""
    numbers: dict[Hashable, int] = {}
    return "".join(chr(numbers.setdefault(key, len(numbers))) for key in keys)


def _predict(text: str, index: int) -> tuple[int, int]:
    """Return what last followed the longest repeated run that ends before `index`, and the length of that run."""
    shortest, longest, follower = 0, index - 1, 0
    while shortest < longest:
        length = (shortest + longest + 1) // 2
        if (found := text.rfind(text[index - length : index], 0, index - 1)) < 0:
            longest = length - 1
        else:
            shortest, follower = length, found + length
    return follower, shortest
