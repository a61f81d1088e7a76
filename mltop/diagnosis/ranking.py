"""Causes above their symptoms, and in place of them."""

from collections.abc import Iterable

from msgspec.structs import replace

from mltop.diagnosis.team import Suspect
from mltop.model.finding import KINDS, SEVERITIES, Finding

_WAITS = {"straggler", "communication_bound", "low_sm_activity"}
_SLOWNESS = {*_WAITS, "input_bound", "logging_bound", "host_bound"}
_STANDSTILL = {*_SLOWNESS, "recompiling", "checkpoint_bound", "cpu_starved", "tcp_fallback", "idle_allocation"}
_EXPLAINS = {
    "gpu_fault": {*_WAITS, "rank_lost", "stalled"},
    "link_down": {*_WAITS, "stalled", "tcp_fallback"},
    "rank_lost": {*_STANDSTILL, "stalled"},
    "stalled": _STANDSTILL,
    "gpu_throttled": _WAITS,
    "gpu_differs": _WAITS,
    "cpu_starved": {*_WAITS, "host_bound"},
    "tcp_fallback": _WAITS,
    "recompiling": {*_WAITS, "host_bound"},
    "checkpoint_bound": {*_WAITS, "host_bound"},
    "straggler": _SLOWNESS,
    "input_bound": {*_WAITS, "host_bound"},
    "logging_bound": {*_WAITS, "host_bound"},
    "link_degraded": _WAITS,
    "communication_bound": {"low_sm_activity", "host_bound"},
}
# These stay the cause of what they bring about, even where they are no alarm themselves.
_EXPLAIN_AS_INFO = ("stalled", "straggler")


def rank_findings(suspects: Iterable[Suspect]) -> tuple[Finding, ...]:
    kept: list[Suspect] = []
    for suspect in sorted(suspects, key=lambda each: KINDS.index(each.finding.kind)):
        place = next((number for number, cause in enumerate(kept) if explains(cause, suspect)), None)
        if place is None:
            kept.append(suspect)
        else:
            kept[place] = kept[place]._replace(finding=absorb(kept[place].finding, suspect.finding))
    return tuple(sorted((each.finding for each in kept), key=lambda each: -each.seriousness))


def explains(cause: Suspect, symptom: Suspect) -> bool:
    root, other = cause.finding, symptom.finding
    if other.kind not in _EXPLAINS.get(root.kind, ()) or cause.teams.isdisjoint(symptom.teams):
        return False
    if root.severity == "info" and root.kind not in _EXPLAIN_AS_INFO:
        return False
    # A hot GPU does not explain why some other rank is late, and a link does not explain a stall in plain Python.
    if other.kind == "straggler" and other.pids and root.kind not in ("stalled", "rank_lost"):
        return root.host == other.host and not set(other.pids).isdisjoint(root.pids)
    return not (root.kind == "link_down" and len(other.places) > 1)


def absorb(root: Finding, symptom: Finding) -> Finding:
    severity = root.severity if root.severity == "info" else max(root.severity, symptom.severity, key=SEVERITIES.index)
    # What else a job that stands still seems to suffer from is a misreading, or no longer matters.
    symptoms = () if root.kind in ("stalled", "rank_lost") else (*root.symptoms, symptom.summary)
    return replace(root, severity=severity, places=root.places or symptom.places, symptoms=symptoms)
