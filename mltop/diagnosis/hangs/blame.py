"""Decides which ranks are the odd ones, where ranks have issued different calls."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from mltop.diagnosis.hangs.ranks import Call, Calls, StillRank
from mltop.diagnosis.hangs.report import Group


class Side(NamedTuple):
    """Ranks that have issued the same call."""

    ranks: list[StillRank]
    call: Call  # the first rank's

    @property
    def group(self) -> Group:
        return self.ranks[0].groups[self.call.group]


def split_sides(calls: Mapping[StillRank, Call], key: Callable[[Call], Hashable]) -> list[Side]:
    sides: dict[Hashable, Side] = {}
    by_call: dict[int, Side] = {}  # alike ranks share their calls
    for rank, call in calls.items():
        if id(call) not in by_call:
            by_call[id(call)] = sides.setdefault(key(call), Side([], call))
        by_call[id(call)].ranks.append(rank)
    return list(sides.values())


def find_usual_side(sides: Sequence[Side], everyone: Collection[StillRank]) -> Side | None:
    """Return the side that does what the program should: by the majority, by its earlier steps, or by like groups."""
    scores: tuple[Callable[[Side], float], ...] = (
        lambda side: len(side.ranks),
        lambda side: -side.call.surprise,
        lambda side: _votes_of_like_groups(side, everyone),
        lambda side: not has_left_loop(side.ranks[0], [each.ranks[0] for each in sides if each is not side]),
    )
    for score in scores:
        scored = [score(each) for each in sides]
        sides = [side for side, value in zip(sides, scored, strict=True) if value == max(scored)]
        if len(sides) == 1:
            return sides[0]
    return None


def find_departure(everyone: Collection[StillRank]) -> Side | None:
    """Return the few ranks that alone broke with their earlier steps, in a call that ended because its size fit."""
    alike: dict[Calls, list[StillRank]] = {}
    for rank in everyone:
        alike.setdefault(rank.calls, []).append(rank)
    sides: dict[object, Side] = {}
    for calls, ranks in alike.items():
        surprises = {
            (each.origin, each.usual): each for each in reversed(calls.all) if each.usual and each.surprise > 1
        }
        for (origin, usual), call in reversed(surprises.items()):
            sides.setdefault((origin, usual.name, usual.elements), Side([], call)).ranks.extend(ranks)
    few = sorted((each for each in sides.values() if not each.call.pending), key=lambda each: len(each.ranks))
    if not few or 2 * len(few[0].ranks) > len(everyone):
        return None
    fewest = [each for each in few if len(each.ranks) == len(few[0].ranks)]
    if any(each.ranks != few[0].ranks for each in fewest):
        return None
    return min(fewest, key=lambda each: each.call.position)


def _votes_of_like_groups(side: Side, everyone: Collection[StillRank]) -> int:
    """Return how many ranks issued that call under that number in a group of the same description."""
    group, call = side.group, side.call
    counts, examples = Counter(each.calls for each in everyone), {each.calls: each for each in everyone}
    return sum(
        counts[calls]
        for calls, rank in examples.items()
        for each in calls.all
        if (each.number, each.signature) == (call.number, call.signature)
        and rank.groups[each.group].description == (group.description or "")
    )


def has_left_loop(rank: StillRank, peers: Sequence[StillRank]) -> bool:
    """Return whether the rank has ended a pass of the training loop that these peers are still in."""
    own, inside = rank.process.progress, [each.process.progress for each in peers]
    if not inside or not all(each and each.in_loop for each in inside):
        return False
    if own is None or own.in_loop is None:  # no loop is found, by the same search that finds its peers'
        return rank.process.progress_detail is None and rank.process.profile is not None
    # Peers in a later epoch have ended that pass too.
    epochs = {None if not each or each.epoch is None else int(each.epoch) for each in (own, *inside)}
    return not own.in_loop and len(epochs) == 1 and None not in epochs
