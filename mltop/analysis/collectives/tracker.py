"""The entry point of this package: keeps each process's logs, and puts its groups into snapshots."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from mltop.analysis.collectives.arrivals import sample_arrivals
from mltop.analysis.collectives.kinds import NamedOp, name_op, size_bytes
from mltop.analysis.collectives.last_calls import LastCall, choose_last_calls
from mltop.analysis.collectives.log import CollectiveLog
from mltop.analysis.profile.origins import Origins
from mltop.model.collective_words import group_label
from mltop.model.flight_recorder import Arrivals, Entry, RecordedGroup, RecordedOp, RecorderReading, Recorders
from mltop.model.process import Process, ProcessKey
from mltop.model.process_group import (
    MOST_LISTED_RANKS,
    STANDSTILL_S,
    CollectiveCall,
    CollectiveKind,
    CollectiveRate,
    ProcessGroup,
)
from mltop.model.rank_ranges import MOST_RANKS, format_ranks, parse_ranks
from mltop.model.readings import Frame, SourceLines, shown
from mltop.model.snapshot import Snapshot
from mltop.model.step_time import step_time_s

_RATE_S, _SHORTEST_RATE_S = 10, 0.05
_MOST_KINDS, _MOST_GROUPS = 16, 64
_STALE_S = 5  # without a reading, nothing is known of the present
_ARRIVAL_STEPS = 6
_FEWEST_GAPS = 4
_DEFAULT_GROUP = "0"


class CollectiveTracker:
    def __init__(self, origins: Origins) -> None:
        self._name = functools.lru_cache(maxsize=8192)(functools.partial(name_op, origins=origins))
        self._processes: dict[ProcessKey, ProcessCollectives] = {}
        self._unread: Mapping[ProcessKey, str] = {}

    def add(self, recorders: Recorders) -> None:
        self._unread = recorders.unread
        for key, readings in recorders.readings.items():
            for reading in readings:
                self._processes.setdefault(key, ProcessCollectives(self._name)).add(reading)

    def wanted_lines(self) -> dict[ProcessKey, set[Frame]]:
        return {key: each.wanted_lines for key, each in self._processes.items()}

    def attach(self, snapshot: Snapshot, lines: Mapping[ProcessKey, SourceLines]) -> Snapshot:
        if not (self._processes or self._unread):
            return snapshot
        listed, now = {each.key for each in snapshot.processes}, snapshot.time.timestamp()
        self._processes = {key: each for key, each in self._processes.items() if key in listed}

        def attach(process: Process) -> Process:
            if (known := self._processes.get(process.key)) and now - known.read_at < _STALE_S:
                process = known.describe(process, lines.get(process.key, {}))
            return replace(process, groups_detail=detail) if (detail := self._unread.get(process.key)) else process

        return replace(snapshot, processes=tuple(map(attach, snapshot.processes)))

    def arrivals(self, snapshot: Snapshot) -> dict[int, list[Arrivals]]:
        """Return, by PID, when the processes of a snapshot from `attach` arrived at their collectives."""
        found = {}
        for each in snapshot.processes:
            if each.groups and (known := self._processes.get(each.key)):
                seconds = max(_RATE_S, _ARRIVAL_STEPS * (step_time_s(each) or 0))
                found[each.pid] = sample_arrivals(list(known.logs.values()), each.groups, seconds)
        return found


class ProcessCollectives:
    """The logs of one process, which has one for each backend."""

    def __init__(self, name: Callable[[RecordedOp], NamedOp]) -> None:
        self._name = name
        self.logs: dict[str, CollectiveLog] = {}
        self.wanted_lines: set[Frame] = set()
        self._lines: SourceLines = {}
        self._members: dict[tuple[str, str], tuple[object, str]] = {}  # as text, with what that was made from
        self._last_calls: tuple[object, list[LastCall]] = None, []
        self._shared_sites: set[Frame | None] = set()  # the lines that several others lead to

    @property
    def read_at(self) -> float:
        return max(log.read_at for log in self.logs.values())

    def add(self, reading: RecorderReading) -> None:
        if reading.restarted or reading.backend not in self.logs:
            self.logs[reading.backend], self._last_calls = CollectiveLog(reading.backend), (None, [])
        self.logs[reading.backend].add(reading)

    def describe(self, process: Process, lines: SourceLines) -> Process:
        """Return the process with its groups and, if they stand still, its last collectives."""
        self._lines, self.wanted_lines = lines, set()
        groups = {(each.backend, each.name): each for log in self.logs.values() for each in self._groups(log, process)}
        stuck = any(
            min(each.waiting_s, self.logs[backend].read_at - self.logs[backend].ended_at.get(name, 0)) >= STANDSTILL_S
            for (backend, name), each in groups.items()
            if each.waiting_s
        )
        idle = all(each.idle_s is None or each.idle_s >= STANDSTILL_S for each in groups.values())
        calls = tuple(self._describe_last_calls(groups)) if stuck or idle else ()
        return replace(process, groups=tuple(groups.values()), last_collectives=calls)

    def _groups(self, log: CollectiveLog, process: Process) -> Iterator[ProcessGroup]:
        oldest = next(iter(log.entries.values()), None)
        seconds = min(log.read_at - oldest.issued_at, _RATE_S) if oldest else 0
        since, counts = log.read_at - seconds, dict[str, Counter[NamedOp]]()
        latest = max(log.issued_at.values(), default=0)
        # A job that stands still keeps the list of its last collectives, at a rate of 0.
        since, weight = (since, 1) if latest > since else (latest - _RATE_S, 0)
        recent = [each for each in log.entries.values() if each.issued_at > since]
        # Entries share their op, and hashing its stack for each of them would be slow.
        examples = {(each.group, id(each.op)): each.op for each in recent}
        for key, count in Counter((each.group, id(each.op)) for each in recent).items():
            counts.setdefault(key[0], Counter())[self._name(examples[key])._replace(caller=None)] += count
        waiting = {each.group: each for each in reversed(log.pending.values())}
        unended = {each.group: each for each in reversed(log.pending.values()) if not each.p2p}
        names = sorted(
            {*log.groups, *log.issued_at}, key=lambda name: (name not in waiting, -log.issued_at.get(name, 0))
        )
        for name in sorted(names[:_MOST_GROUPS], key=lambda name: (len(name), name)):
            recorded, last = log.groups.get(name) or RecordedGroup(name, "", ()), log.last_collective.get(name)
            members = self._rank_ranges(log.backend, recorded, process.world_size)
            ranks = parse_ranks(members)
            rates = [
                CollectiveRate(**self._kind(op, ranks), size_bytes=size_bytes(op), per_s=_rate(weight * count, seconds))
                for op, count in sorted(counts.get(name, {}).items(), key=_bytes_sent, reverse=True)[:_MOST_KINDS]
            ]
            yield ProcessGroup(
                id=f"{log.backend}:{name}:{ranks[0] if ranks else ''}",  # groups that were split together share a name
                name=name,
                description=None if recorded.description in ("", "undefined") else recorded.description,
                backend=log.backend,
                size=len(ranks) or None,
                ranks=ranks[:MOST_LISTED_RANKS],
                rank_ranges=members,
                issued=last.number if last else None,
                completed=unended[name].number - 1 if name in unended else last.number if last else None,
                idle_s=_age(log, log.issued_at.get(name)),
                waiting_s=(waiting_s := _age(log, waiting[name].issued_at if name in waiting else None, digits=3)),
                longest_gap_s=_longest_gap_s(log, name) if (waiting_s or 0) >= STANDSTILL_S else None,
                collectives=tuple(rates),
            )

    def _rank_ranges(self, backend: str, group: RecordedGroup, world_size: int | None) -> str:
        if not group.ranks:
            everyone = group.name == _DEFAULT_GROUP and world_size and world_size <= MOST_RANKS
            return f"0-{world_size - 1}" if everyone and world_size else ""
        if self._members.get((backend, group.name), (None,))[0] is not group.ranks:
            self._members[backend, group.name] = group.ranks, format_ranks(group.ranks)
        return self._members[backend, group.name][1]

    def _describe_last_calls(self, groups: Mapping[tuple[str, str], ProcessGroup]) -> Iterator[CollectiveCall]:
        revision = [log.revision for log in self.logs.values()], list(groups)
        if self._last_calls[0] != revision:
            # Each backend numbers its entries apart, so only their times order them.
            entries = [
                entry._replace(group=group.id)
                for log in self.logs.values()
                for _, entry in sorted((log.pending | log.entries).items())
                if (group := groups.get((log.backend, entry.group)))
            ]
            self._last_calls = revision, choose_last_calls(sorted(entries, key=lambda each: each.issued_at))
            ways = {(named.site, named.caller) for named in map(self._name, {each.op for each in entries})}
            self._shared_sites = {site for site, count in Counter(site for site, _ in ways).items() if count > 1}
        members = {each.id: parse_ranks(each.rank_ranges) for each in groups.values()}
        labels = {each.id: group_label(each.name, each.description) for each in groups.values()}

        def kind(entry: Entry) -> dict[str, Any]:
            op = self._name(entry.op)
            caller = f"{op.caller.file}:{op.caller.line}" if op.caller and op.site in self._shared_sites else None
            return self._kind(op, members.get(entry.group, ())) | {"caller": caller}

        for entry, usual, new in self._last_calls[1]:
            yield CollectiveCall(
                **kind(entry),
                group=entry.group,
                group_label=labels.get(entry.group, ""),
                number=entry.number,
                pending=entry.pending,
                new=new,
                usual=CollectiveKind(**kind(usual)) if usual else None,
                usual_group=usual.group if usual else None,
            )

    def _kind(self, op: NamedOp, members: Sequence[int]) -> dict[str, Any]:
        """Return the fields of a `CollectiveKind`."""
        if op.site and shown(op.site) not in self._lines:
            self.wanted_lines.add(shown(op.site))
        return op._asdict() | {
            "elements": None if op.name == "barrier" else op.elements,
            "dtype": None if op.name == "barrier" else op.dtype,
            "peer": members[op.peer] if op.peer is not None and op.peer < len(members) else None,
            "caller": None,
            "site": op.site and f"{op.site.file}:{op.site.line}",
            "code": (op.site and self._lines.get(shown(op.site))) or None,
        }


def _bytes_sent(counted: tuple[NamedOp, int]) -> int:
    return (size_bytes(counted[0]) or counted[0].elements) * counted[1]


def _longest_gap_s(log: CollectiveLog, group: str) -> float | None:
    """Return it for the later half of the calls, which leaves out a job's start."""
    times = [each.issued_at for each in log.entries.values() if each.group == group]
    gaps = [later - earlier for earlier, later in pairwise(times[len(times) // 2 :])]
    return round(max(gaps), 3) if len(gaps) >= _FEWEST_GAPS else None


def _rate(count: int, seconds: float) -> float | None:
    return float(f"{count / seconds:.3g}") if seconds >= _SHORTEST_RATE_S else None


def _age(log: CollectiveLog, time: float | None, digits: int = 1) -> float | None:
    return None if time is None else round(max(log.read_at - time, 0), digits)
