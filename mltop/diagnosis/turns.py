"""On a host with very many jobs, those in which there is little to find take turns."""

import math
from collections.abc import Collection, Sequence

from mltop.diagnosis.team import Team

_ALL_AT_ONCE, _MOST_TICKS = 8, 5


class Turns:
    def __init__(self) -> None:
        self._waits: dict[str, int] = {}  # the ticks that each has yet to sit out

    def choose(self, teams: Sequence[Team], suspected: Collection[str]) -> list[Team]:
        """One that is new, suspected, distributed or sampled never waits."""
        period = min(math.ceil(len(teams) / _ALL_AT_ONCE), _MOST_TICKS)
        before, self._waits, chosen = self._waits, {}, []
        for place, team in enumerate(teams):
            wait = before.get(team.key)
            self._waits[team.key] = place % period if wait is None else (wait - 1) % period
            if not wait or team.key in suspected or team.distributed or (team.members[0].profile and team.sampled):
                chosen.append(team)
        return chosen
