"""Samples the times at which a rank arrived at its collectives, so that a hub can compare them with its peers'.

A rank may be late at one collective in a hundred, and all members have to pick that one without talking to each other.
So each picks among those beside a long gap: the late rank has the gap before it, and the others after it.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from zlib import crc32

from mltop.analysis.collectives.log import CollectiveLog
from mltop.model.flight_recorder import Arrivals, Entry
from mltop.model.process_group import ProcessGroup

WATCHDOG_S = 0.1  # NCCL's ends are noticed up to this late. Gloo's have no time.
_MOST_SAMPLES, _MOST_GROUPS = 12, 2
_LONG_GAP_SHARE = 0.25  # of the second longest, since the longest may be a single pause


def sample_arrivals(logs: Sequence[CollectiveLog], groups: Sequence[ProcessGroup], seconds: float) -> list[Arrivals]:
    """Return a sample of the last `seconds`, for each of the groups that carry the most."""
    ids = {(each.backend, each.name): each.id for each in groups if each.size != 1}
    calls = defaultdict[str, dict[int, Entry]](dict)
    for log in logs:
        for entry in log.entries.values():
            if entry.issued_at > log.read_at - seconds and not (entry.p2p or entry.pending):
                calls[ids.get((log.backend, entry.group), "")].setdefault(entry.number, entry)
    calls.pop("", None)
    largest = sorted(calls, key=lambda group: -sum(each.op.input_elements for each in calls[group].values()))
    return [each for group in largest for each in _sample(group, list(calls[group].values()))][:_MOST_GROUPS]


def _sample(group: str, calls: Sequence[Entry]) -> Iterator[Arrivals]:
    gaps = {}
    for at, (before, call, after) in enumerate(zip(calls, calls[1:], calls[2:], strict=False), 1):
        # A host that runs ahead has its gaps wherever its queue fills up, but its GPU has them where its peers do.
        on_gpu = call.ended_at - before.ended_at - WATCHDOG_S if call.ended_at and before.ended_at else 0
        gaps[at] = max(call.issued_at - before.issued_at, after.issued_at - call.issued_at, on_gpu)
    if len(gaps) < 2 or (span_s := calls[-1].issued_at - calls[1].issued_at) <= 0:
        return
    least_s = _LONG_GAP_SHARE * heapq.nlargest(2, gaps.values())[1]
    long = [at for at, gap in gaps.items() if gap >= least_s]
    # By a hash of the number, which is the same on each rank and has no period in common with a step.
    chosen = sorted(heapq.nsmallest(_MOST_SAMPLES, long, key=lambda at: crc32(b"%d" % calls[at].number)))
    times, ahead = [], 0
    for at in chosen:
        issued_at, free_at = calls[at].issued_at, calls[at - 1].ended_at or 0
        # What is issued while the one before still runs has to wait for it.
        ahead += (queued := issued_at < free_at - WATCHDOG_S)
        times.append(free_at - WATCHDOG_S / 2 if queued else issued_at)
    number, time = calls[chosen[0]].number, round(times[0], 3)
    numbers, ms = tuple(calls[at].number - number for at in chosen), tuple(round(1000 * (t - time)) for t in times)
    # A late host, too, is ahead at the call before its delay. So only one that is ahead at all of them runs ahead.
    yield Arrivals(group, number, time, numbers, ms, round(len(long) / span_s, 2), ahead == len(chosen))
