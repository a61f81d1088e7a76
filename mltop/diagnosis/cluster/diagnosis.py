"""Puts the findings across hosts into a round, in place of those that they explain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from mltop.analysis.jobs.job_ids import JobJoiner
from mltop.diagnosis.cluster.crew import Crew, seat_ranks
from mltop.diagnosis.cluster.facts import Facts
from mltop.diagnosis.cluster.hardware import check_hardware
from mltop.diagnosis.cluster.ranking import rank_across, superseded_by
from mltop.diagnosis.cluster.stalls import check_standstill
from mltop.diagnosis.cluster.stragglers import check_straggler
from mltop.diagnosis.steadiness import Steadiness
from mltop.diagnosis.team import Suspect
from mltop.diagnosis.unchecked import NO_JOB, OF_JOBS
from mltop.model.finding import Finding, Unchecked
from mltop.model.hosts import host_ranges
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import plural, ranges

_OF_SILENT_HOST = ("gpu_fault", "link_down", "rank_lost", "stalled", "straggler")
_OF_PEERS = ("stalled", "straggler", "communication_bound")
_AFTERMATH = {"rank_lost": _OF_PEERS, "stalled": ("straggler", "communication_bound")}


class ClusterDiagnosis:
    def __init__(self, window_s: float, *, steady: bool = True, whole: bool = False) -> None:
        """`whole` says that no job has ranks on any other host."""
        self._window_s, self._whole = window_s, whole
        self._steadiness = Steadiness() if steady else None
        self._seats: dict[tuple[str, int | None], dict[int, str]] = {}
        self._joiner = JobJoiner()
        self._late_hosts: dict[str, tuple[str, ...]] = {}  # by team, where its last straggler was
        self._now = 0.0
        self._halted_at: dict[tuple[str, str], float] = {}  # by team and kind

    def attach(self, snapshots: Round, facts: Sequence[Facts]) -> Round:
        snapshots, facts = self._joiner.join(snapshots, facts)
        local = [
            Suspect(finding, frozenset(known.teams.get(finding.id.removesuffix(f"@{finding.host}"), ())))
            for snapshot, known in zip(snapshots, facts, strict=True)
            for finding in snapshot.findings
        ]
        crews = self._form_crews(snapshots, facts, local)
        # A job is not judged by a part of it while the rest is still connecting.
        partial = {key for key, crew in crews.items() if crew.unseen} if any(map(_is_connecting, snapshots)) else set()
        local = [each for each in local if each.finding.kind not in _OF_PEERS or partial.isdisjoint(each.teams)]
        across = [found for key, crew in crews.items() if key not in partial for found in _investigate(crew)]
        self._now += min((each.interval_s for each in snapshots if each.reached), default=0)
        self._note_standstills(across)
        local, across = (
            [each for each in found if not (self._is_aftermath(each) or self._is_misplaced(each, crews))]
            for found in (local, across)
        )
        self._note_stragglers(across, crews)
        if self._steadiness:
            shown = {(team, each.finding.kind) for each in local for team in each.teams}
            replacing = [each.finding.id for each in across if not shown.isdisjoint(superseded_by(each))]
            across = self._steadiness.follow(across, self._now, replacing)

        findings: defaultdict[str, list[Finding]] = defaultdict(list)
        for finding in rank_across(local, across, crews):
            findings[finding.host].append(finding)
        gaps = _find_gaps(snapshots, facts, list(crews.values()))
        found = {each.finding.kind for each in across}  # what has been found across hosts was checked
        return tuple(
            replace(
                each,
                findings=tuple(findings[each.host.name]),
                unchecked=tuple(gap for gap in (*each.unchecked, *gaps[each.host.name]) if gap.kind not in found),
            )
            for each in snapshots
        )

    def _note_standstills(self, across: Sequence[Suspect]) -> None:
        recent = {key: time for key, time in self._halted_at.items() if self._now - time < self._window_s}
        halts = (each for each in across if each.finding.kind in _AFTERMATH)
        self._halted_at = recent | {(team, each.finding.kind): self._now for each in halts for team in each.teams}

    def _is_aftermath(self, suspect: Suspect) -> bool:
        """When a job moves again, its samples still show the standstill for a while."""
        kinds = [kind for kind, misreadings in _AFTERMATH.items() if suspect.finding.kind in misreadings]
        return any(self._halted_at.get((team, kind), self._now) < self._now for team in suspect.teams for kind in kinds)

    def _note_stragglers(self, across: Sequence[Suspect], crews: Mapping[str, Crew]) -> None:
        out_of_sight = {key: hosts for key, hosts in self._late_hosts.items() if key in crews and crews[key].unseen}
        stragglers = (each for each in across if each.finding.kind == "straggler")
        self._late_hosts = out_of_sight | {team: each.finding.hosts for each in stragglers for team in each.teams}

    def _is_misplaced(self, suspect: Suspect, crews: Mapping[str, Crew]) -> bool:
        """Returns whether a `straggler` is on a host that itself waits, for ranks on hosts that do not answer."""
        crew = crews.get(next(iter(suspect.teams), ""))
        if suspect.finding.kind != "straggler" or not (crew and crew.unseen and crew.silent_hosts):
            return False
        late = self._late_hosts.get(crew.key, ())
        return suspect.finding.host in crew.waiting_hosts or (bool(late) and set(late) <= set(crew.silent_hosts))

    def _form_crews(self, snapshots: Round, facts: Sequence[Facts], local: Sequence[Suspect]) -> dict[str, Crew]:
        """Only of the jobs that one host cannot judge by itself."""
        hosts = {each.host.name: each for each in snapshots}
        standing = self._steadiness.standing if self._steadiness else ()
        crews, seats = {}, {}
        for key, members in seat_ranks(snapshots, facts).items():
            shape = key, members[0].process.world_size
            seats[shape] = self._seats.get(shape, {})
            seats[shape].update((each.process.rank, each.host) for each in members if each.process.rank is not None)
            crew = Crew(key, hosts, self._window_s, standing, members, seats=seats[shape], whole=self._whole)
            if len(crew.by_host) > 1 or crew.unseen:
                crews[key] = crew
        self._seats = seats
        for suspect in local:
            for key in suspect.teams & crews.keys():
                crews[key].local.append(suspect.finding)
        return crews


def _is_connecting(snapshot: Snapshot) -> bool:
    transport = snapshot.source("transport")
    return transport is not None and transport.state == "stalled" and transport.age_s is None


def _investigate(crew: Crew) -> list[Suspect]:
    return [*([*check_standstill(crew)] or check_straggler(crew)), *check_hardware(crew)]


def _find_gaps(snapshots: Round, facts: Sequence[Facts], crews: Sequence[Crew]) -> defaultdict[str, list[Unchecked]]:
    gaps: defaultdict[str, list[Unchecked]] = defaultdict(list)
    no_job = not any(each.ranks for each in facts)
    for snapshot in snapshots:
        own, transport = gaps[snapshot.host.name], snapshot.source("transport")
        if transport and not snapshot.reached:
            own += (Unchecked(kind, transport.detail or transport.state) for kind in _OF_SILENT_HOST)
        elif no_job:
            known = {each.kind for each in snapshot.unchecked}
            own += (Unchecked(kind, NO_JOB) for kind in OF_JOBS if kind not in known)
    for crew in crews:
        if crew.unseen:
            reason = (
                f"{plural(len(crew.unseen), 'rank')} of its job ({ranges(crew.unseen)}) cannot be seen on these hosts."
            )
            if crew.waiting_hosts and crew.silent_hosts:
                reason += f" Those on {host_ranges(crew.waiting_hosts)} spend much of their time waiting for peers."
            gaps[crew.members[0].host] += (Unchecked(kind, reason) for kind in ("rank_lost", "straggler"))
    return gaps
