"""The last collectives of one host's ranks, in a few hundred bytes a rank. What ranks have in common stands once."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

from mltop.model.process import Process
from mltop.model.process_group import CollectiveCall, CollectiveKind
from mltop.model.record import Record

T = TypeVar("T", bound=Hashable)


class Group(Record, frozen=True, array_like=True):
    id: str
    name: str
    description: str | None
    rank_ranges: str


class Kind(Record, frozen=True, array_like=True):
    """A `CollectiveKind` without its peer."""

    name: str
    elements: int | None
    dtype: str | None
    issuer: str | None
    carries: str | None
    site: str | None
    caller: str | None
    code: str | None


class PackedCall(Record, frozen=True, array_like=True, omit_defaults=True):
    kind: int  # an index into the report's `kinds`
    group: int  # an index into its rank's `groups`
    number: int
    pending: bool = False
    peer: int | None = None  # less the rank's own number, so that the ranks of a pipeline stage are alike
    usual: tuple[int, int | None] | None = None  # a kind and a group
    new: bool = False


class PackedRank(Record, frozen=True, array_like=True):
    pid: int
    calls: int  # an index into the report's `calls`
    groups: tuple[tuple[int, int | None, float | None], ...]  # an index into the report's, `issued` and `waiting_s`
    longest_gap_s: float | None  # in the groups in which it waits


class CallReport(Record, frozen=True, array_like=True):
    groups: tuple[Group, ...]
    kinds: tuple[Kind, ...]
    calls: tuple[tuple[PackedCall, ...], ...]
    ranks: tuple[PackedRank, ...]


def pack_calls(processes: Sequence[Process]) -> CallReport | None:
    """Return the report on those processes whose collectives stand still, or None if there are none."""
    groups, kinds, lists = dict[Group, int](), dict[Kind, int](), dict[tuple[PackedCall, ...], int]()

    def kind_index(kind: CollectiveKind) -> int:
        return _index(kinds, Kind(*(getattr(kind, name) for name in Kind.__struct_fields__)))

    def pack(call: CollectiveCall, rank: int, own: dict[str | None, int]) -> PackedCall:
        usual = (kind_index(call.usual), own.get(call.usual_group)) if call.usual else None
        peer = None if call.peer is None else call.peer - rank
        return PackedCall(kind_index(call), own[call.group], call.number, call.pending, peer, usual, call.new)

    ranks = []
    for process in processes:
        has_issued = any(each.idle_s is not None for each in process.groups or ())
        if process.rank is None or process.groups is None or (has_issued and not process.last_collectives):
            continue
        called = {each.group for each in process.last_collectives}
        used = [each for each in process.groups if each.id in called or each.issued is not None]
        own: dict[str | None, int] = {each.id: number for number, each in enumerate(used)}
        calls = tuple(pack(each, process.rank, own) for each in process.last_collectives if each.group in own)
        states = tuple(
            (_index(groups, Group(each.id, each.name, each.description, each.rank_ranges)), each.issued, each.waiting_s)
            for each in used
        )
        gap_s = max((each.longest_gap_s for each in used if each.longest_gap_s is not None), default=None)
        ranks.append(PackedRank(process.pid, _index(lists, calls), states, gap_s))
    return CallReport(tuple(groups), tuple(kinds), tuple(lists), tuple(ranks)) if ranks else None


def _index(table: dict[T, int], value: T) -> int:
    return table.setdefault(value, len(table))
