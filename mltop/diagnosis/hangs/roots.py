"""Follows who waits for whom, across groups, to the one fault at the root of a hang."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mltop.diagnosis.hangs.blame import Side, find_departure, find_usual_side, has_left_loop, split_sides
from mltop.diagnosis.hangs.ranks import Call, StillRank
from mltop.diagnosis.hangs.waits import Wait, WaitKey, find_waits, key_of

Ranks = Mapping[int, StillRank]
_MOST_JUDGED = 16  # of the groups with a mismatch. A large job can have the same one in a thousand.


@dataclass
class Fault:
    cause: str  # as in `Hang`
    wait: Wait
    odd: list[StillRank]  # none if the sides are even, or all ranks agree
    sides: list[Side] = field(default_factory=list)  # the odd ranks' first, if they have issued a call
    peers: list[StillRank] = field(default_factory=list)  # where the odd call has ended: the rest of its group
    left_loop: list[StillRank] = field(default_factory=list)
    certain: bool = False  # it cannot end, whatever the ranks do next
    waiting_count: int = 0  # all ranks that wait, in any group

    @property
    def is_disagreement(self) -> bool:
        """True if ranks have issued calls that do not fit together."""
        return self.cause not in ("transport", "unseen") and (not self.odd or self.odd_side is not None)

    @property
    def odd_side(self) -> Side | None:
        return self.sides[0] if self.odd and self.sides and self.sides[0].ranks[0] in self.odd else None


def find_fault(ranks: Ranks, is_elsewhere: Callable[[StillRank], bool] = lambda _: False) -> Fault | None:
    """Return the fault, or None if no rank waits. `is_elsewhere` says that a rank's stack is in no wait for peers."""
    if not (waits := find_waits(ranks)):
        return None
    blockers = {key: _blockers(key, wait) for key, wait in waits.items()}
    fault = (
        _find_mismatch(ranks, [each for each in waits.values() if each.mismatched and not each.p2p])
        or _find_absent(waits, is_elsewhere)
        or _find_mismatch(ranks, [each for each in waits.values() if each.mismatched])
        or _find_cycle(ranks, waits, blockers)
        or _find_unexplained([wait for key, wait in waits.items() if not blockers[key]])
    )
    fault = _trace_back(fault, ranks)
    fault.waiting_count = sum(bool(each.calls.waits) for each in ranks.values())
    return _note_left_loop(fault)


def _trace_back(fault: Fault, ranks: Ranks) -> Fault:
    """Return the fault at the earlier call where a rank got out of step, if that explains the hang better."""
    if fault.cause in ("transport", "unseen") or not (side := find_departure(ranks.values())):
        return fault
    departed, wait = set(side.ranks), fault.wait
    if fault.cause == "absent":
        explains = departed >= set(wait.waiting) and len(wait.waiting) < len(wait.absent)  # it has one call too many
    elif fault.odd and fault.sides[0].call.surprise > 2:
        explains = False  # a call that the rank has never made needs no earlier cause
    elif wait.mismatched:
        explains = not fault.odd or not departed.isdisjoint(fault.odd)
    else:
        explains = not departed.isdisjoint(fault.odd) or fault.sides[0].call.surprise < 2
    if not explains:
        return fault
    peers = [each for each in ranks.values() if side.group.id in each.states and each not in departed]
    return Fault("operation", wait, side.ranks, [side], peers=peers, certain=fault.certain)


def _blockers(key: WaitKey, wait: Wait) -> set[WaitKey]:
    """Return the waits that hold this one up: where its absent ranks are, or else what its ranks issued before it."""
    return {key_of(rank, rank.calls.waits[0]) for rank in wait.absent or wait.calls if rank.calls.waits} - {key}


def _find_mismatch(ranks: Ranks, waits: Sequence[Wait]) -> Fault | None:
    if not (faults := [_judge_mismatch(ranks, wait) for wait in waits[:_MOST_JUDGED]]):
        return None
    # A rank that has lost its place disagrees in each of its groups. The first of these calls is the cause.
    first = min(faults, key=lambda each: (not each.odd, each.sides[0].call.position))
    if side := first.odd_side:  # other ranks may do the same in their groups of this kind
        alike = (wait for wait in waits if wait is not first.wait and wait.group.description == side.group.description)
        same = (
            rank
            for wait in alike
            for rank in wait.calls
            if (call := rank.lane(wait.group).by_number.get(side.call.number)) and call.origin == side.call.origin
        )
        first.odd += same
    return first


def _judge_mismatch(ranks: Ranks, wait: Wait) -> Fault:
    sides = split_sides(wait.calls, lambda call: id(call) if wait.p2p else call.signature)
    if len(sides) == 1:  # both ends of a pair made the very same call
        sides = [Side([rank], call) for rank, call in wait.calls.items()]
    odd, sides = _blame(sides, ranks)
    # A rank can post a receive early and send later, so a pair that differs may yet go on.
    return Fault(_difference(sides[0].call, sides[-1].call, p2p=wait.p2p), wait, odd, sides, certain=not wait.p2p)


def _blame(sides: Sequence[Side], ranks: Ranks) -> tuple[list[StillRank], list[Side]]:
    """Return the odd ranks, and the sides with the usual one last."""
    if not (usual := find_usual_side(sides, ranks.values())):
        return [], list(sides)
    others = sorted((each for each in sides if each is not usual), key=lambda each: -each.call.surprise)
    return [rank for side in others for rank in side.ranks], [*others, usual]


def _difference(odd: Call, usual: Call, *, p2p: bool) -> str:
    # An all_reduce of a loss that meets DDP's all_reduce is another operation, and not one of a wrong size.
    same = odd.kind.name != usual.kind.name if p2p else odd.signature[0] == usual.signature[0]
    if not same or odd.kind.issuer != usual.kind.issuer or (not p2p and odd.origin[2] != usual.origin[2]):
        return "operation"
    return "size" if odd.kind.elements != usual.kind.elements else "dtype"


def _find_absent(waits: Mapping[WaitKey, Wait], is_elsewhere: Callable[[StillRank], bool]) -> Fault | None:
    def is_free(rank: StillRank) -> bool:
        own = rank.calls.waits
        return not own or (all(each.peer is not None for each in own) and is_elsewhere(rank))

    def missing(wait: Wait) -> list[StillRank]:
        has_posted = wait.p2p and wait.mismatched  # as with a receive that is posted early
        return list(filter(is_free, wait.calls if has_posted else wait.absent))

    if not (found := {wait: free for wait in waits.values() if (free := missing(wait))}):
        return None
    everyone = list(dict.fromkeys(rank for free in found.values() for rank in free))
    odd = list(filter(is_elsewhere, everyone)) or everyone  # the others may be in a wait that is not recorded
    # Where a rank is missed in several groups, the others came to one of them first.
    wait = max((each for each in found if odd[0] in found[each]), key=lambda each: (_is_first(each), each.waited_s))
    sides = split_sides({rank: call for rank, call in wait.calls.items() if rank not in odd}, lambda _: 0)
    if not sides:
        return None
    # A call that only a few make, and that they never made before, is their own mistake.
    if len(sides[0].ranks) < len(wait.absent) and sides[0].call.surprise > 1 and not wait.unseen:
        return Fault("operation", wait, list(sides[0].ranks), sides)
    return Fault("absent", wait, odd, sides)


def _is_first(wait: Wait) -> bool:
    return any(call is rank.calls.waits[0] for rank, call in wait.calls.items() if call.pending and rank.calls.waits)


def _find_cycle(ranks: Ranks, waits: Mapping[WaitKey, Wait], blockers: Mapping[WaitKey, set[WaitKey]]) -> Fault | None:
    if not (cycle := _a_cycle(blockers)):
        return None
    first_in: defaultdict[WaitKey, dict[StillRank, Call]] = defaultdict(dict)
    for rank in (each for each in ranks.values() if each.calls.waits):
        first_in[key_of(rank, rank.calls.waits[0])][rank] = rank.calls.waits[0]
    sides = [side for key in cycle for side in split_sides(first_in[key], lambda call: call.surprise > 1)]
    surprised = [each for each in sides if each.call.surprise > 1]
    if 0 < 2 * sum(len(each.ranks) for each in surprised) <= sum(len(each.ranks) for each in sides):
        # Such a rank can be in the same wait as most, and have left out the call that the rest wait in.
        keys = {key_of(each.ranks[0], each.call) for each in surprised}
        others = [each for each in sides if key_of(each.ranks[0], each.call) not in keys]
        odd, sides = [rank for each in surprised for rank in each.ranks], [*surprised, *others]
    else:
        odd, sides = _blame([split_sides(first_in[key], lambda _: 0)[0] for key in cycle], ranks)
    rank, call = sides[0].ranks[0], sides[0].call
    wait = waits[key_of(rank, call)]
    # A call that the others have not made, now or in earlier steps, is one too many, and not out of order.
    earlier = (each for each in rank.calls.lanes[call.group, call.peer].calls if each.position < call.position)
    is_known = call.surprise == 2 or any(each.signature == call.signature for each in earlier)
    is_extra = odd and wait.absent and (wait.p2p or call.kind.name == "barrier" or not is_known)
    return Fault("operation" if is_extra else "order", wait, odd, sides)


def _a_cycle(edges: Mapping[WaitKey, set[WaitKey]]) -> list[WaitKey]:
    """Return the keys of one cycle, or none. It drops dead ends until none is left, and then walks."""
    left, sources = {key: set(targets) for key, targets in edges.items()}, defaultdict(list)
    for key, targets in edges.items():
        for target in targets:
            sources[target].append(key)
    dead = [key for key, targets in left.items() if not targets]
    for key in dead:
        del left[key]
        for source in sources[key]:
            left[source].remove(key)
            if not left[source]:
                dead.append(source)
    path: dict[WaitKey, int] = {}
    at = next(iter(left), None)
    while at and at not in path:
        path[at], at = len(path), min(left[at])
    return list(path)[path[at] :] if at else []


def _find_unexplained(waits: Sequence[Wait]) -> Fault:
    """Return the fault where all members have issued the same call, or all that can be seen have."""
    wait = min(waits, key=lambda each: (bool(each.unseen), -each.waited_s))
    cause = "unseen" if wait.unseen or not (wait.p2p or wait.group.rank_ranges) else "transport"
    return Fault(cause, wait, [], split_sides(wait.calls, lambda _: 0))


def _note_left_loop(fault: Fault) -> Fault:
    """Return the fault as `left_loop`, if one of its two sides has ended its pass over the data and one has not."""
    if fault.cause not in ("absent", "operation", "order") or not fault.odd:
        return fault
    odd = set(fault.odd)
    others = (
        [rank for side in fault.sides for rank in side.ranks if rank not in odd] or fault.peers or fault.wait.absent
    )
    for left, inside in ((fault.odd, others), (others, fault.odd)):
        if left and all(has_left_loop(rank, inside[:1]) for rank in left):
            fault.cause, fault.left_loop = "left_loop", left
    return fault
