"""Finds the ranks that lag from one NCCL RAS report to the next, and trims large reports."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from mltop.model.nccl import Ras, RasCommunicator, RasRank

_MAX_RANKS = 256
_MAX_HEALTHY_COMMUNICATORS = 16
_FAULTY, _NOTABLE, _HEALTHY = range(3)


class RasHistory:
    def __init__(self) -> None:
        self._behind: dict[tuple[str, int], int] = {}  # by communicator and rank: how many collectives it had launched

    def add(self, report: Sequence[RasCommunicator]) -> Ras:
        compared = [self._compare(each) for each in report]
        self._behind = {
            (each.id, rank.rank): _launched(rank) for each in compared for rank in each.ranks if rank.behind
        }
        kept = _trim(compared)
        listed, entries = (sum(len(each.ranks) for each in group) for group in (kept, compared))
        detail = f"Lists {listed:,} of {entries:,} members, those in trouble first." if listed < entries else None
        if not report:
            detail = "The job has no communicator at present."
        return Ras(state="ok", detail=detail, communicators=kept, communicator_count=len(report))

    def _compare(self, communicator: RasCommunicator) -> RasCommunicator:
        furthest = max(map(_launched, communicator.ranks), default=0)

        def compare(rank: RasRank) -> RasRank:
            if rank.counts is None:
                return rank
            launched = _launched(rank)
            # Counts are gathered rank by rank while the job runs, so a difference alone means nothing.
            stuck = self._behind.get((communicator.id, rank.rank)) == launched < furthest
            return replace(rank, behind=furthest - launched, lagging=stuck and rank.state == "ok")

        ranks = tuple(map(compare, communicator.ranks))
        return replace(communicator, ranks=ranks, lagging_count=sum(rank.lagging for rank in ranks))


def _launched(rank: RasRank) -> int:
    return sum(rank.counts.values()) if rank.counts else 0


def _priority(rank: RasRank) -> int:
    if rank.lagging or rank.state in ("missing", "dead", "error"):
        return _FAULTY
    return _NOTABLE if rank.behind or rank.state != "ok" else _HEALTHY


def _trim(communicators: Sequence[RasCommunicator]) -> tuple[RasCommunicator, ...]:
    """Return the ranks to keep, faulty first. Round-robin keeps a large group from crowding out the others."""
    worst = {each.id: min(map(_priority, each.ranks), default=_HEALTHY) for each in communicators}
    ordered = sorted(communicators, key=lambda each: (worst[each.id] != _FAULTY, -len(each.ranks)))
    ordered = ordered[: sum(worst[each.id] == _FAULTY for each in ordered) + _MAX_HEALTHY_COMMUNICATORS]
    queue = []
    for index, communicator in enumerate(ordered):
        taken: defaultdict[tuple[int, str], int] = defaultdict(int)
        for rank in sorted(communicator.ranks, key=lambda rank: -(rank.behind or 0)):
            kind = _priority(rank), rank.state
            taken[kind] += 1
            if taken[kind] <= _MAX_RANKS:
                queue.append((kind[0], taken[kind], index, rank))
    chosen = defaultdict(list)
    for *_, index, rank in sorted(queue, key=lambda entry: entry[:3])[:_MAX_RANKS]:
        chosen[index].append(rank)
    return tuple(
        replace(ordered[index], ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)))
        for index, ranks in sorted(chosen.items())
    )
