"""Finds each collective, send or receive in which ranks wait, and what keeps it from ending."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mltop.diagnosis.hangs.ranks import Call, StillRank
from mltop.diagnosis.hangs.report import Group
from mltop.model.rank_ranges import parse_ranks

# A group's id, and for a send or receive, its two ranks.
WaitKey = tuple[str, tuple[int, ...]]
_COUNTERPARTS = {"send": "recv", "recv": "send"}


@dataclass(eq=False)
class Wait:
    """The first call in one group, or between two ranks, that has not ended everywhere."""

    group: Group
    number: int
    p2p: bool
    calls: dict[StillRank, Call] = field(default_factory=dict)  # of the ranks that have issued it
    absent: list[StillRank] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)  # members that are not read, or whose collectives move
    mismatched: bool = False

    @property
    def waiting(self) -> list[StillRank]:
        return [rank for rank, call in self.calls.items() if call.pending]

    @property
    def waited_s(self) -> float:
        """The time since the last of the waiting ranks arrived."""
        return min((rank.waiting_s(call) for rank, call in self.calls.items() if call.pending), default=0)


def key_of(rank: StillRank, call: Call) -> WaitKey:
    pair = () if call.peer is None else tuple(sorted((rank.number, rank.number + call.peer)))
    return rank.groups[call.group].id, pair


def find_waits(ranks: Mapping[int, StillRank]) -> dict[WaitKey, Wait]:
    waits = {}
    for rank in ranks.values():
        for call in rank.calls.waits:
            if (key := key_of(rank, call)) not in waits:
                group = rank.groups[call.group]
                waits[key] = _for_peer(ranks, rank, call) if key[1] else _in_collective(ranks, group, call.number)
    return waits


def _in_collective(ranks: Mapping[int, StillRank], group: Group, number: int) -> Wait:
    members = parse_ranks(group.rank_ranges) or [each.number for each in ranks.values() if group.id in each.states]
    lanes = {rank: rank.lane(group) for each in members if (rank := ranks.get(each))}
    number = min([number, *(lane.first_pending.number for lane in set(lanes.values()) if lane.first_pending)])
    wait = Wait(group, number, p2p=False, unseen=[each for each in members if each not in ranks])
    for rank, lane in lanes.items():
        if call := lane.by_number.get(number):
            wait.calls[rank] = call
        elif not rank.has_issued(group, number):
            wait.absent.append(rank)
    distinct = (lane.by_number.get(number) for lane in set(lanes.values()))
    wait.mismatched = len({call.signature for call in distinct if call}) > 1
    return wait


def _for_peer(ranks: Mapping[int, StillRank], rank: StillRank, call: Call) -> Wait:
    """Return the wait of a send or receive. The two ends number it differently, so they are paired by order."""
    group, number = rank.groups[call.group], rank.number + (call.peer or 0)
    wait = Wait(group, call.number, p2p=True, calls={rank: call})
    if not (peer := ranks.get(number)):
        wait.unseen.append(number)
    elif not (first := (lane := peer.lane(group, rank.number)).first_pending):
        wait.absent.append(peer)
    else:
        batch = (each for each in lane.calls if each.pending and each.number == first.number)
        counterpart = next((each for each in batch if each.kind.name == _COUNTERPARTS.get(call.kind.name)), None)
        wait.calls[peer] = counterpart or first
        wait.mismatched = counterpart is None or counterpart.size != call.size
    return wait
