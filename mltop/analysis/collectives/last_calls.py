"""Chooses the few calls of a rank that can show why it hangs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mltop.analysis.collectives.habits import Habits
from mltop.model.flight_recorder import Entry

# In each group, around the first call that has not ended. A host can be hundreds of calls ahead of that.
_BEFORE, _AFTER = 4, 2
# Calls that differ can end all the same if their sizes fit, as in a model of equal layers. The hang then comes later.
_SEARCHED, _MOST_SURPRISES = 256, 2
_MOST_GROUPS = 8


class LastCall(NamedTuple):
    entry: Entry
    usual: Entry | None
    new: bool


def choose_last_calls(entries: Sequence[Entry]) -> list[LastCall]:
    """Return them in the order of `entries`, which is the order of issue."""
    habits, lanes = Habits(entries), defaultdict[object, list[int]](list)
    for index, entry in enumerate(entries):
        # Sends and receives are ordered for each peer, whose number ends the name.
        lanes[entry.group, entry.p2p and entry.op.name.replace("<-", "->").partition("->")[2]].append(index)
    stuck = {
        key: next((at for at, index in enumerate(lane) if entries[index].pending), len(lane))
        for key, lane in lanes.items()
    }

    def importance(key: object) -> tuple[bool, int]:
        lane, at = lanes[key], stuck[key]
        return (False, lane[at]) if at < len(lane) else (True, -lane[-1])

    chosen: set[int] = set()
    for key in sorted(lanes, key=importance)[:_MOST_GROUPS]:
        lane, at = lanes[key], stuck[key]
        chosen.update(lane[max(at - _BEFORE, 0) : at + 1 + _AFTER])
        chosen.update(_surprises(lane[max(at - _SEARCHED, 0) : max(at - _BEFORE, 0)], habits))
    usual = {index: habits.usual(index) for index in sorted(chosen)}
    return [LastCall(entries[at], None if to is None else entries[to], habits.is_new(at)) for at, to in usual.items()]


def _surprises(indices: Sequence[int], habits: Habits) -> Iterator[int]:
    found = (index for index in reversed(indices) if habits.usual(index) is not None)
    return (index for index, _ in zip(found, range(_MOST_SURPRISES), strict=False))
