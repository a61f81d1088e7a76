"""Keeps findings from flickering."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from mltop.diagnosis.team import Suspect

_CONFIRM_S, _LINGER_S = 2, 8
# These are events, or have lasted already by the time that they are found. When they end, that is certain too.
_CLEAR_CUT = ("gpu_fault", "link_down", "link_errors", "link_degraded", "rank_lost", "stalled")
_CLEAR_CUT_LINGER_S = 2


class _Followed(NamedTuple):
    suspect: Suspect
    first_at: float
    last_at: float
    shown: bool


class Steadiness:
    def __init__(self) -> None:
        self._followed: dict[str, _Followed] = {}

    @property
    def standing(self) -> Collection[str]:
        return {name for name, each in self._followed.items() if each.shown}

    def follow(self, suspects: Iterable[Suspect], now: float, confirmed: Collection[str] = ()) -> list[Suspect]:
        """Those that have been found for a while or are `confirmed`, and those that were until a moment ago."""
        found = {each.finding.id: self._update(each, now) for each in suspects}
        found |= {name: found[name]._replace(shown=True) for name in confirmed}
        lingering = {
            name: each for name, each in self._followed.items() if each.shown and now - each.last_at < _linger_s(each)
        }
        self._followed = lingering | found
        return [each.suspect for each in self._followed.values() if each.shown]

    def _update(self, suspect: Suspect, now: float) -> _Followed:
        finding = suspect.finding
        if (known := self._followed.get(finding.id)) is None:
            return _Followed(suspect, now, now, shown=finding.kind in _CLEAR_CUT)
        earlier = known.suspect.finding
        milder = finding.seriousness < earlier.seriousness
        if known.shown and milder and now - known.last_at < _linger_s(known):
            return known
        suspect = suspect._replace(finding=replace(finding, since=earlier.since))
        return _Followed(suspect, known.first_at, now, known.shown or now - known.first_at >= _CONFIRM_S - 0.1)


def _linger_s(followed: _Followed) -> float:
    return _CLEAR_CUT_LINGER_S if followed.suspect.finding.kind in _CLEAR_CUT else _LINGER_S
