"""Finds the ranks whose hosts arrive last at the collectives. A slow GPU does not show in these times."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import NamedTuple

from mltop.diagnosis.job import Rank
from mltop.model.flight_recorder import Arrivals

_LEAST_S = 0.002  # times are rounded to milliseconds
_NOTABLE_SHARE = 0.25  # of the group's second longest wait
_LEAST_STEP_SHARE = 0.05  # some rank is always a little later than the others
_FEWEST_TIMES, _LEAST_SHARE = 2, 0.6


class Lateness(NamedTuple):
    times: int  # the sampled collectives at which it was last, or among the last
    out_of: int  # those at which any rank was late
    by_s: float  # the median, against the group's median rank
    per_s: float  # how often that happens, with the collectives that were not sampled
    passed_on: bool = False  # it has itself waited about as long, in another group


def find_late_arrivals(ranks: Sequence[Rank]) -> dict[Rank, Lateness]:
    """Return the ranks that are usually last in one of their groups."""
    groups = defaultdict[str, dict[Rank, Arrivals]](dict)
    for rank in ranks:
        if not (remote := rank.snapshot.remote) or remote.clock_offset_s is not None:
            for each in rank.facts.arrivals:
                groups[each.group][rank] = each
    late: dict[Rank, Lateness] = {}
    waited_s: dict[Rank, float] = {}
    for members in groups.values():
        if found := dict(_late_members(members)):
            longest_s = max(each.by_s for each in found.values())
            waited_s |= {rank: max(longest_s, waited_s.get(rank, 0)) for rank in members if rank not in found}
            late |= {rank: each for rank, each in found.items() if rank not in late or each.by_s > late[rank].by_s}
    return {rank: each._replace(passed_on=waited_s.get(rank, 0) >= each.by_s / 2) for rank, each in late.items()}


def _late_members(members: dict[Rank, Arrivals]) -> Iterator[tuple[Rank, Lateness]]:
    times = defaultdict[int, dict[Rank, float]](dict)  # by the collective's number, on our clock
    errors_s: dict[str, float] = {}
    for rank, each in members.items():
        first_time = each.first_time
        if remote := rank.snapshot.remote:
            first_time, errors_s[rank.host] = first_time - (remote.clock_offset_s or 0), remote.clock_error_s or 0
        for number, ms in zip(each.numbers, each.ms, strict=False):
            times[each.first_number + number][rank] = first_time + ms / 1000
    usual = {number: median_low(each.values()) for number, each in times.items() if len(each) > 1}
    waits_s = {number: max(times[number].values()) - time for number, time in usual.items()}
    if len(waits_s) < _FEWEST_TIMES:
        return
    clocks_s = sum(sorted(errors_s.values())[-2:]) if len(errors_s) > 1 else 0
    least_s = max(_NOTABLE_SHARE * sorted(waits_s.values())[-2], _LEAST_S + clocks_s)
    compared, delays = Counter[Rank](), defaultdict[Rank, list[float]](list)
    for number, wait_s in waits_s.items():
        if wait_s >= least_s:
            compared.update(times[number].keys())
            last_from = usual[number] + wait_s / 2
            for rank, time in times[number].items():
                if time > last_from:
                    delays[rank].append(time - usual[number])
    for rank, delays_s in delays.items():
        own, count, by_s = members[rank], len(delays_s), median_low(delays_s)
        often = count >= max(_FEWEST_TIMES, _LEAST_SHARE * compared[rank])
        if often and by_s >= _LEAST_STEP_SHARE * (rank.facts.step_s or 0) and not own.runs_ahead:
            yield rank, Lateness(count, compared[rank], by_s, own.per_s * count / len(own.numbers))
