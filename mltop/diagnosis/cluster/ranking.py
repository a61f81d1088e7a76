"""Which of the hosts' own findings stand beside those across hosts, and which are only their symptoms."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from mltop.diagnosis.cluster.crew import Crew
from mltop.diagnosis.cluster.stalls import reconsider
from mltop.diagnosis.gathering import place_of
from mltop.diagnosis.ranking import absorb, explains
from mltop.diagnosis.stragglers import UP_THE_JOB
from mltop.diagnosis.team import Suspect
from mltop.model.finding import Finding

_NEEDED_ROLES = ("ps", "server", "scheduler")
# What a finding across hosts says better than each host's own.
_SUPERSEDES = {
    "rank_lost": ("rank_lost",),
    "stalled": ("stalled",),
    "straggler": ("straggler",),
    "communication_bound": ("straggler",),
}


def rank_across(local: Sequence[Suspect], across: Sequence[Suspect], crews: dict[str, Crew]) -> list[Finding]:
    return _rank(list(_without_starved_workers([*across, *_still_valid(local, across, crews)])))


def superseded_by(suspect: Suspect) -> list[tuple[str, str]]:
    return [(team, kind) for team in suspect.teams for kind in _SUPERSEDES.get(suspect.finding.kind, ())]


def _without_starved_workers(suspects: Sequence[Suspect]) -> Iterator[Suspect]:
    """A server that stands still stalls the workers of its job."""

    def job_served(suspect: Suspect) -> str | None:
        job, _, role = next(iter(suspect.teams), "").partition("/")
        halted = suspect.finding.kind in ("stalled", "rank_lost") and suspect.finding.severity != "info"
        return job if halted and role in _NEEDED_ROLES else None

    stalled = {team for each in suspects if each.finding.kind == "stalled" for team in each.teams}
    starved = stalled.intersection(map(job_served, suspects))
    for suspect in suspects:
        finding = suspect.finding
        if job_served(suspect) in starved:
            summary = f"{finding.summary} The job's workers wait for it."
            yield suspect._replace(finding=replace(finding, severity="critical", summary=summary))
        elif finding.kind != "stalled" or starved.isdisjoint(suspect.teams):
            yield suspect


def _still_valid(local: Sequence[Suspect], across: Sequence[Suspect], crews: dict[str, Crew]) -> Iterator[Suspect]:
    found = {(team, each.finding.kind) for each in across for team in each.teams}
    superseded = {each for suspect in across for each in superseded_by(suspect)}
    for suspect in local:
        finding: Finding | None = suspect.finding
        team = next(iter(suspect.teams), "")
        if (team, suspect.finding.kind) in superseded:
            continue
        if (
            suspect.finding.kind == "straggler"
            and not suspect.finding.pids
            and team in crews
            and not crews[team].unseen
        ):
            continue  # it says to look on the other nodes, which has been done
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
    """What it says of all hosts' ranks takes the place of the same about one host's."""
    places = tuple(each if symptom.host == root.host else replace(each, pids=()) for each in symptom.places)
    symptoms = tuple(each for each in root.symptoms if symptom.kind != "straggler" or UP_THE_JOB not in each)
    return absorb(replace(root, places=places or root.places, symptoms=symptoms), symptom)
