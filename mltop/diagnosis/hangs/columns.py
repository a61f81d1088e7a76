"""Lays the ranks' last calls side by side."""

from collections.abc import Callable, Sequence

from mltop.diagnosis.hangs.ranks import Call, StillRank
from mltop.diagnosis.hangs.roots import Fault
from mltop.model.process_group import CollectiveColumn, Hang
from mltop.model.rank_ranges import format_ranks

_BEFORE, _AFTER, _MOST_COLUMNS = 3, 2, 6
_Rows = Callable[[StillRank], Sequence[Call | None]]


def describe_hang(fault: Fault) -> Hang:
    first = fault.sides[0]
    in_one_group = all(each.group.id == first.group.id and each.call.peer is None for each in fault.sides)
    ranks = [*fault.odd, *(rank for side in fault.sides for rank in side.ranks), *fault.peers, *fault.wait.absent]
    if in_one_group:
        absent = set(fault.wait.absent if fault.wait.group.id == first.group.id else ())
        ranks = [each for each in ranks if first.group.id in each.states or each in absent]
    rows = _by_number(fault) if in_one_group else _by_order
    columns: dict[object, list[StillRank]] = {}
    by_calls: dict[object, list[StillRank]] = {}  # alike ranks share their calls
    for rank in dict.fromkeys(ranks):
        if rank.calls not in by_calls:
            shown = tuple(call and (call.origin, call.number, call.pending, call.peer) for call in rows(rank))
            by_calls[rank.calls] = columns.setdefault(shown, [])
        by_calls[rank.calls].append(rank)
    table = [[call and each[0].describe(call) for call in rows(each[0])] for each in columns.values()][:_MOST_COLUMNS]
    kept = [index for index, row in enumerate(zip(*table, strict=True)) if any(row)]
    return Hang(
        cause=fault.cause,
        group=first.group.name,
        description=first.group.description,
        number=first.call.number,
        columns=tuple(
            CollectiveColumn(rank_ranges=format_ranks(r.number for r in each), calls=tuple(calls[at] for at in kept))
            for each, calls in zip(columns.values(), table, strict=False)
        ),
        first_difference=kept.index(_BEFORE)
        if _BEFORE in kept and fault.cause not in ("transport", "unseen")
        else None,
    )


def _by_number(fault: Fault) -> _Rows:
    """Return a rank's calls around the first difference, and those in which the ranks wait if they come later."""
    group, number = fault.sides[0].group, fault.sides[0].call.number
    last = fault.wait.number if fault.wait.group.id == group.id and not fault.wait.p2p else 0
    numbers = sorted({*range(number - _BEFORE, number + _AFTER + 1), *([last] if last > number else [])})
    return lambda rank: [rank.lane(group).by_number.get(each) for each in numbers]


def _by_order(rank: StillRank) -> list[Call | None]:
    """Return a rank's calls in all groups, around the first that has not ended."""
    calls = rank.calls.all
    at = rank.calls.waits[0].position if rank.calls.waits else len(calls)
    return [calls[index] if 0 <= index < len(calls) else None for index in range(at - _BEFORE, at + _AFTER + 1)]
