"""The summary and the line for the fault of a hang."""

from collections.abc import Callable, Sequence

from mltop.diagnosis.hangs.blame import Side
from mltop.diagnosis.hangs.ranks import StillRank
from mltop.diagnosis.hangs.report import Kind
from mltop.diagnosis.hangs.roots import Fault
from mltop.diagnosis.words import capital
from mltop.model.collective_words import group_title, sized_operation
from mltop.model.rank_ranges import format_ranks
from mltop.model.units import duration, short_site

Namer = Callable[[Sequence[StillRank]], str]
_MOST_SIDES, _LONGEST_LIST = 3, 60


def name_ranks(ranks: Sequence[StillRank]) -> str:
    return capital(list_ranks([each.number for each in ranks]))


def list_ranks(numbers: Sequence[int]) -> str:
    """Return `rank 3` or `ranks 0-2,5`, and only the count of those that would take a long list."""
    listed = format_ranks(numbers)
    if "/" in listed and len(numbers) <= _LONGEST_LIST / 6:
        listed = ",".join(map(str, sorted(numbers)))
    if len(listed) > _LONGEST_LIST or "/" in listed:
        return f"{len(numbers):,} ranks from {min(numbers)} to {max(numbers)}"
    return f"rank{'s' * (len(numbers) > 1)} {listed}"


def summarize(fault: Fault, name: Namer = name_ranks, stands: str = "") -> str:
    """Return what happened. `stands` is where an absent rank is, such as `in Queue.get (train.py:12)`."""
    if fault.cause in ("transport", "unseen"):
        text = _all_alike(fault)
    elif fault.odd and not fault.odd_side:
        text = _absent(fault, name, stands)
    elif fault.odd and len(fault.sides) == 1 and not fault.sides[0].call.pending:
        text = _departure(fault, name)
    else:
        text = _disagreement(fault, name)
    if fault.left_loop:
        text += f" {name_ranks(fault.left_loop)} left the training loop before the rest."
    involved = {rank for side in fault.sides for rank in side.ranks}.union(fault.odd)
    if not fault.peers and (more := fault.waiting_count - sum(bool(each.calls.waits) for each in involved)) > 0:
        text += f" {more:,} more {'ranks wait' if more > 1 else 'rank waits'} as a result."
    return f"{text} Stuck for {duration(fault.wait.waited_s)}."


def find_line(fault: Fault) -> Kind | None:
    """Return the call whose line is at fault. If the odd call has none, that is the one which the rank left out."""
    if fault.odd and not fault.odd_side:
        return None
    first, *others = (side.call for side in fault.sides)
    if fault.left_loop and fault.left_loop is not fault.odd:
        return first.kind if first.kind.site else None  # it has not come as far as the others' line
    return next((each for each in (first.kind, first.usual, *(o.kind for o in others)) if each and each.site), None)


def _disagreement(fault: Fault, name: Namer) -> str:
    first, *others = fault.sides
    text = f"{name(first.ranks)} called {_call(first, fault)}, as {_position(first)}."
    for side in others[:_MOST_SIDES]:
        is_rest = side is others[-1] and fault.odd and fault.waiting_count <= sum(len(s.ranks) for s in fault.sides)
        same_place = side.group.id == first.group.id and side.call.peer is None and first.call.peer is None
        where = " there" if same_place else f", as {_position(side)}"
        text += f" {_the_others(side.ranks) if is_rest else name(side.ranks)} called {_call(side, fault)}{where}."
    if not others:
        return f"{text} {name_ranks(fault.wait.absent)} did not."
    if not fault.odd:
        return f"{text} Nothing on record tells which is the usual one."
    if len(first.ranks) == len(others[-1].ranks) and first.call.surprise > others[-1].call.surprise:
        text += f" It is {list_ranks([each.number for each in first.ranks])} that broke with the earlier steps."
    also = [each for each in fault.odd if not any(each in side.ranks for side in fault.sides)]
    return text + (f" {name_ranks(also)} did the same in like groups." if also else "")


def _departure(fault: Fault, name: Namer) -> str:
    side = fault.sides[0]
    usual = side._replace(call=side.call._replace(kind=side.call.usual or side.call.kind, peer=None))
    text = f"{name(side.ranks)} called {_call(side, fault)}, as {_position(side)}."
    return f"{text} In earlier steps, {_call(usual, fault)} came there. The ranks have been out of step since."


def _absent(fault: Fault, name: Namer, stands: str) -> str:
    side, many = fault.sides[0], len(fault.odd) > 1
    what = "the other end of a transfer" if fault.wait.p2p else _position(side)
    text = f"{name(fault.odd)} {'have' if many else 'has'} not called {what}"
    text += f", and {'stand' if many else 'stands'} {stands}." if stands else "."
    who = _the_others(side.ranks) if len(side.ranks) == fault.waiting_count else name(side.ranks)
    verb, whom = "wait" if len(side.ranks) > 1 else "waits", "them" if many else "it"
    return f"{text} {who} {verb} for {whom} in {_call(side, fault)}."


def _all_alike(fault: Fault) -> str:
    wait, side = fault.wait, fault.sides[0]
    if fault.cause == "unseen":
        unseen = capital(list_ranks(wait.unseen)) if wait.unseen else "The group's members"
        called = f"{name_ranks(side.ranks)} called {_call(side, fault)}, as {_position(side)}"
        return f"{called}, and it has not ended. {unseen} cannot be seen."
    if wait.p2p:
        return (
            f"{name_ranks(side.ranks[:1])} called {_call(side, fault)} and its peer has answered, yet it has not ended."
        )
    everyone = "Both ranks" if len(side.ranks) == 2 else f"All {len(side.ranks):,} ranks"
    everyone = everyone if len(side.ranks) >= fault.waiting_count else name_ranks(side.ranks)
    where = "" if len(wait.waiting) == len(side.ranks) else f" on {list_ranks([each.number for each in wait.waiting])}"
    return f"{everyone} called {_call(side, fault)}, as {_position(side)}, yet it has not ended{where}."


def _call(side: Side, fault: Fault) -> str:
    call = side.ranks[0].describe(side.call)
    # A framework's call without a line comes from autograd's thread. Of gradients, that goes without saying.
    in_backward = call.issuer and call.carries != "gradients"
    where = f" at {short_site(call.site)}" if call.site else " in backward" if in_backward else ""
    where += f" by way of {short_site(call.caller)}" if call.caller else ""
    return sized_operation(call, dtype=fault.cause == "dtype") + where


def _position(side: Side) -> str:
    noun = "collective" if side.call.peer is None else "transfer"
    return f"{noun} {side.call.number:,} of {group_title(side.group.name, side.group.description)}"


def _the_others(ranks: Sequence[StillRank]) -> str:
    return "The other rank" if len(ranks) == 1 else f"The other {len(ranks):,} ranks"
