"""Puts the findings across hosts into a round, in place of those that they explain."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from mltop.analysis.cluster.crew import Crew, seat_ranks
from mltop.analysis.cluster.facts import Facts
from mltop.analysis.cluster.gathering import place_of
from mltop.analysis.cluster.hardware import check_hardware
from mltop.analysis.cluster.stalls import check_standstill, reconsider
from mltop.analysis.cluster.stragglers import check_straggler
from mltop.analysis.findings.ranking import absorb, explains
from mltop.analysis.findings.steadiness import Steadiness
from mltop.analysis.findings.team import Suspect
from mltop.analysis.findings.unchecked import NO_JOB, OF_JOBS
from mltop.model.finding import Finding, Unchecked
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import plural, ranges

_OF_SILENT_HOST = ("gpu_fault", "link_down", "rank_lost", "stalled", "straggler")
_OF_PEERS = ("stalled", "straggler", "communication_bound")
# What a finding across hosts says better than each host's own.
_SUPERSEDES = {"stalled": ("stalled",), "straggler": ("straggler",), "communication_bound": ("straggler",)}


class ClusterDiagnosis:
    def __init__(self, window_s: float, *, steady: bool = True, whole: bool = False) -> None:
        """`whole` says that no job has ranks on any other host."""
        self._window_s, self._whole = window_s, whole
        self._steadiness = Steadiness() if steady else None
        self._seats: dict[tuple[str, int | None], dict[int, str]] = {}
        self._now = 0.0

    def attach(self, snapshots: Round, facts: Sequence[Facts]) -> Round:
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
        if self._steadiness:
            shown = {(team, each.finding.kind) for each in local for team in each.teams}
            replacing = [each.finding.id for each in across if not shown.isdisjoint(_superseded_by(each))]
            across = self._steadiness.follow(across, self._now, replacing)

        findings: defaultdict[str, list[Finding]] = defaultdict(list)
        for finding in _rank([*across, *_still_valid(local, across, crews)]):
            findings[finding.host].append(finding)
        gaps = _find_gaps(snapshots, facts, list(crews.values()))
        return tuple(
            replace(each, findings=tuple(findings[each.host.name]), unchecked=(*each.unchecked, *gaps[each.host.name]))
            for each in snapshots
        )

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


def _superseded_by(suspect: Suspect) -> list[tuple[str, str]]:
    return [(team, kind) for team in suspect.teams for kind in _SUPERSEDES.get(suspect.finding.kind, ())]


def _investigate(crew: Crew) -> list[Suspect]:
    return [*([*check_standstill(crew)] or check_straggler(crew)), *check_hardware(crew)]


def _still_valid(local: Sequence[Suspect], across: Sequence[Suspect], crews: dict[str, Crew]) -> Iterator[Suspect]:
    found = {(team, each.finding.kind) for each in across for team in each.teams}
    superseded = {each for suspect in across for each in _superseded_by(suspect)}
    for suspect in local:
        finding: Finding | None = suspect.finding
        team = next(iter(suspect.teams), "")
        if (team, suspect.finding.kind) in superseded:
            continue
        if suspect.finding.kind == "stalled" and team in crews:
            finding = reconsider(crews[team], suspect.finding)
            if finding is not suspect.finding and (team, "straggler") in found:
                continue  # it waits for that one
        if finding:
            yield suspect._replace(finding=finding)


def _rank(suspects: Sequence[Suspect]) -> list[Finding]:
    """As on one host, but a cause is looked for only among the first of each kind, and those on the same host."""
    kept: list[Suspect] = []
    causes: defaultdict[tuple[str, str | None], dict[str, int]] = defaultdict(dict)
    for suspect in sorted(suspects, key=lambda each: (place_of(each.finding.kind), -each.finding.seriousness)):
        finding = suspect.finding
        keys = [(team, host) for team in suspect.teams for host in (finding.host, None)]
        place = next((each for key in keys for each in causes[key].values() if explains(kept[each], suspect)), None)
        if place is None:
            for key in keys:
                causes[key].setdefault(finding.kind, len(kept))
            kept.append(suspect)
        elif finding.hosts:  # that each host waits, too, is not worth a line
            kept[place] = kept[place]._replace(finding=_absorb_across(kept[place].finding, finding))
    return sorted((each.finding for each in kept), key=lambda each: -each.seriousness)


def _absorb_across(root: Finding, symptom: Finding) -> Finding:
    """Where the ranks of all hosts stand says more than where one host's do."""
    places = tuple(each if symptom.host == root.host else replace(each, pids=()) for each in symptom.places)
    return absorb(replace(root, places=places or root.places), symptom)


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
            gaps[crew.members[0].host] += (Unchecked(kind, reason) for kind in ("rank_lost", "straggler"))
    return gaps
