"""Which ranks stay behind from one RAS report to the next, and which part of a large report is kept."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from mltop.model.nccl import Ras, RasCommunicator, RasRank

MOST_RANKS = 256
MOST_HEALTHY_COMMUNICATORS = 16
_TROUBLED, _NOTABLE, _HEALTHY = range(3)


class RasHistory:
    def __init__(self) -> None:
        self._behind: dict[tuple[str, int], int] = {}  # with what they had launched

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
        foremost = max(map(_launched, communicator.ranks), default=0)

        def compare(rank: RasRank) -> RasRank:
            if rank.counts is None:
                return rank
            launched = _launched(rank)
            # Counts are gathered rank by rank while the job runs, so a difference alone means nothing.
            stuck = self._behind.get((communicator.id, rank.rank)) == launched < foremost
            return replace(rank, behind=foremost - launched, lagging=stuck and rank.state == "ok")

        ranks = tuple(map(compare, communicator.ranks))
        return replace(communicator, ranks=ranks, lagging_count=sum(rank.lagging for rank in ranks))


def _launched(rank: RasRank) -> int:
    return sum(rank.counts.values()) if rank.counts else 0


def _concern(rank: RasRank) -> int:
    if rank.lagging or rank.state in ("missing", "dead", "error"):
        return _TROUBLED
    return _NOTABLE if rank.behind or rank.state != "ok" else _HEALTHY


def _trim(communicators: Sequence[RasCommunicator]) -> tuple[RasCommunicator, ...]:
    """Communicators, and kinds of trouble within one, take turns, so that no large group crowds out the others."""
    worst = {each.id: min(map(_concern, each.ranks), default=_HEALTHY) for each in communicators}
    ordered = sorted(communicators, key=lambda each: (worst[each.id] != _TROUBLED, -len(each.ranks)))
    ordered = ordered[: sum(worst[each.id] == _TROUBLED for each in ordered) + MOST_HEALTHY_COMMUNICATORS]
    queue = []
    for index, communicator in enumerate(ordered):
        turns: defaultdict[tuple[int, str], int] = defaultdict(int)
        for rank in sorted(communicator.ranks, key=lambda rank: -(rank.behind or 0)):
            kind = _concern(rank), rank.state
            turns[kind] += 1
            if turns[kind] <= MOST_RANKS:
                queue.append((kind[0], turns[kind], index, rank))
    chosen = defaultdict(list)
    for *_, index, rank in sorted(queue, key=lambda entry: entry[:3])[:MOST_RANKS]:
        chosen[index].append(rank)
    return tuple(
        replace(ordered[index], ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)))
        for index, ranks in sorted(chosen.items())
    )
