"""The ranks that step together, on all hosts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

from mltop.diagnosis.cluster.facts import Facts, RankFacts
from mltop.diagnosis.peers import Rank
from mltop.diagnosis.stalls import least_stall_s
from mltop.diagnosis.team import Suspect, reaches
from mltop.diagnosis.words import PHASE_WORDS, at, capital, name
from mltop.model.finding import Evidence, Finding
from mltop.model.hosts import host_ranges
from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import said_of

_MOST_RANKS = 10**6  # a process chooses its own WORLD_SIZE


class Seated(NamedTuple):
    process: Process
    facts: RankFacts
    host: str


@dataclass
class Crew:
    key: str
    hosts: Mapping[str, Snapshot]  # all that are watched
    window_s: float
    standing: Collection[str]
    members: list[Seated] = field(default_factory=list)  # on the hosts that answer
    local: list[Finding] = field(default_factory=list)  # what each host has found by itself
    seats: Mapping[int, str] = field(default_factory=dict)  # where each rank was last seen
    whole: bool = False  # no other host can have any of it

    @cached_property
    def by_host(self) -> dict[str, list[Seated]]:
        hosts = defaultdict(list)
        for each in self.members:
            hosts[each.host].append(each)
        return dict(hosts)

    @cached_property
    def silent_hosts(self) -> list[str]:
        """The watched hosts that do not answer, whichever job they have."""
        return [host for host, snapshot in self.hosts.items() if not snapshot.reached]

    @cached_property
    def waiting_hosts(self) -> dict[str, Finding]:
        """The hosts on which every rank waits while the network carries little, each with its finding of that."""
        return {each.host: each for each in self.local if each.kind == "straggler" and not each.pids}

    @cached_property
    def serves(self) -> bool:
        return any(each.facts.serves for each in self.members)

    @cached_property
    def at_work(self) -> str | None:
        """Who is, and mostly where, in a sentence."""
        moving = [each for each in self.members if each.facts.still_s is None and not each.facts.stopped_s]
        if not moving or any(each.facts.watched_s < least_stall_s(self.window_s, 0) for each in moving):
            return None
        op = next(iter(profile.ops), None) if (profile := moving[0].process.profile) else None
        where = f", in {PHASE_WORDS.get(op.phase, op.phase)}{at(op)}" if op else ""
        return f"{subject(moving, 'is', 'are')} still at work{where}."

    @cached_property
    def unseen(self) -> list[int]:
        size = min(self.members[0].process.world_size or 0, _MOST_RANKS)
        if len(self.members) >= size:
            return []
        seen = {each.process.rank for each in self.members}
        return [] if None in seen else [rank for rank in range(size) if rank not in seen]

    @cached_property
    def ranks(self) -> list[Rank]:
        gpus = {host: {gpu.index: gpu for gpu in self.hosts[host].gpus} for host in self.by_host}
        return [
            Rank(
                process,
                process.profile if facts.sampled and process.profile and process.profile.window_s else None,
                facts.device
                and facts.device._replace(gpus=tuple(gpus[host][each] for each in facts.gpus if each in gpus[host])),
                host,
                facts.cpu_pct,
                facts.peer_wait_pct,
                facts.blocked_pct,
                facts.loading,
            )
            for process, facts, host in self.members
        ]

    def finding_id(self, kind: str) -> str:
        return f"{kind}:{self.key}"

    def reaches(self, kind: str, value: float, threshold: float) -> bool:
        return reaches(value, threshold, stands=self.finding_id(kind) in self.standing)

    def suspect(
        self,
        kind: str,
        severity: str,
        summary: str,
        advice: str,
        evidence: Iterable[Evidence],
        causes: Sequence[Seated],
        op: Op | None = None,
        seen_s: float = 0,
    ) -> Suspect:
        """It belongs to the host of the first cause."""
        host = (causes or self.members)[0].host
        here = [each for each in causes if each.host == host]
        owned = (each.facts.gpus for each in here if each.facts.device and not each.facts.device.assumed)
        finding = Finding(
            id=self.finding_id(kind),
            kind=kind,
            severity=severity,
            since=self.hosts[host].time - timedelta(seconds=min(seen_s, 10**8)),
            summary=summary,
            evidence=tuple(evidence),
            advice=said_of(causes, advice),
            host=host,
            hosts=tuple(dict.fromkeys(each.host for each in causes)) or (host,),
            pids=tuple(sorted(each.process.pid for each in here)),
            ranks=tuple(sorted(each.process.rank for each in causes if each.process.rank is not None)),
            gpus=tuple(sorted({index for indices in owned for index in indices})),
            site=op.site if op else None,
            code=op.code if op else None,
        )
        return Suspect(finding, frozenset([self.key]))


def subject(members: Sequence[Seated], one: str, many: str) -> str:
    """`Rank 9 on node2 holds`."""
    who = capital(name([each.process for each in members]))
    return f"{who} on {host_ranges(each.host for each in members)} {many if members[1:] else one}"


def seat_ranks(snapshots: Round, facts: Sequence[Facts]) -> dict[str, list[Seated]]:
    """By team. A machine that is watched under two names counts once."""
    teams: defaultdict[str, list[Seated]] = defaultdict(list)
    seen = set()
    for snapshot, known in zip(snapshots, facts, strict=True):
        if not (snapshot.reached and snapshot.remote):
            continue
        processes, machine = {each.pid: each for each in snapshot.processes}, snapshot.remote.hostname
        for rank in known.ranks:
            process = processes.get(rank.pid)
            if process and process.job and (identity := (machine, rank.team, process.rank, rank.pid)) not in seen:
                seen.add(identity)
                teams[rank.team].append(Seated(process, rank, snapshot.host.name))
    return teams
