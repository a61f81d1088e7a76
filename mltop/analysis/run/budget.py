"""A job's wall time by what it went to.

Ranks step together, so the job loses what its most delayed rank does. And on a GPU, the host's time is lost only while
the GPU is idle.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mltop.analysis.rates import mean
from mltop.model.process import Process
from mltop.model.run import BUDGET

# Long enough for the most delayed rank not to be chosen by chance, and short enough for that rank to change.
_BLOCK_S, _LONGEST_BLOCK_S = 60, 600
_STANDING_S = 2
_HIDEABLE = ("data", "checkpoint", "compile", "logging", "other")
_DELAYS = (*_HIDEABLE, "evaluation")


class Contribution(NamedTuple):
    """What a rank adds in one snapshot."""

    key: Hashable
    process: Process
    seconds: Mapping[str, float]  # by phase
    util_pct: float | None  # of its GPUs


@dataclass
class _Rank:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    idle_pcts: list[float] = field(default_factory=list)
    collective_pcts: list[float] = field(default_factory=list)

    def shares(self) -> dict[str, float]:
        sampled_s = sum(self.seconds.values())
        shares = {name: self.seconds.get(name, 0) / sampled_s for name in (*_DELAYS, "communication", "idle")}
        if (idle_pct := mean(self.idle_pcts)) is not None:
            hideable = (*_HIDEABLE, "communication")
            exposed = min(idle_pct / 100 / max(sum(shares[name] for name in hideable), 1e-9), 1)
            shares |= {name: shares[name] * exposed for name in hideable}
        if (collective_pct := mean(self.collective_pcts)) is not None:
            shares["communication"] += min(collective_pct / 100, max(1 - sum(shares.values()), 0))
        return shares | {"productive": max(1 - sum(shares.values()), 0)}


class Budget:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(BUDGET, 0.0)
        self._ranks: defaultdict[Hashable, _Rank] = defaultdict(_Rank)
        self._block_s = 0.0
        self._stalled = self._collectives_hidden = self._collectives_measured = False

    def add(self, ranks: Sequence[Contribution], interval_s: float, stalled_s: float | None) -> None:
        """`stalled_s` is the stall's age."""
        if stalled_s is not None:
            if not self._stalled:
                self._take_back(ranks, stalled_s - interval_s)
            self._seconds["stalled"] += interval_s
        self._stalled = stalled_s is not None
        if self._stalled:
            return
        for key, process, phases, util_pct in ranks:
            rank = self._ranks[key]
            for phase, seconds in phases.items():
                rank.seconds[phase] += seconds
            if util_pct is not None:
                rank.idle_pcts.append(max(100 - util_pct, 0))
            if process.collective_source == "inspector" and process.collective_pct is not None:
                rank.collective_pcts.append(process.collective_pct)
                self._collectives_measured = True
            self._collectives_hidden |= process.on_gpu and (process.world_size or 1) > 1
        self._block_s += interval_s
        # What may turn out to be a stall stays in the block, from which it can be taken back.
        standing = all(process.profile and process.profile.unchanged_s > _STANDING_S for _, process, *_ in ranks)
        if self._block_s >= (_LONGEST_BLOCK_S if standing else _BLOCK_S):
            self._seconds, self._block_s = self._with_block(), 0
            self._ranks.clear()

    def percentages(self) -> dict[str, float | None]:
        seconds = self._with_block()
        wall_s = sum(seconds.values())
        known = {name: round(100 * each / wall_s, 1) if wall_s else None for name, each in seconds.items()}
        if seconds["unknown"] + seconds["stalled"] >= wall_s and seconds["unknown"]:
            return dict.fromkeys(BUDGET) | {"unknown": known["unknown"], "stalled": known["stalled"] or None}
        hidden = self._collectives_hidden and not self._collectives_measured and (known["communication"] or 0) < 1
        if hidden and wall_s:
            productive = round(100 * (seconds["productive"] + seconds["communication"]) / wall_s, 1)
            return known | {"productive": productive, "communication": None}
        return known

    def _take_back(self, ranks: Sequence[Contribution], seconds: float) -> None:
        """A stall is found only after a while."""
        seconds = min(max(seconds, 0), self._block_s)
        self._block_s -= seconds
        self._seconds["stalled"] += seconds
        for key, process, *_ in ranks:
            if process.profile and (op := process.profile.current_op):
                rank = self._ranks[key]
                rank.seconds[op.phase] = max(rank.seconds[op.phase] - seconds, 0)
                del rank.idle_pcts[round(len(rank.idle_pcts) * self._block_s / max(self._block_s + seconds, 1e-9)) :]

    def _with_block(self) -> dict[str, float]:
        ranks = [rank.shares() for rank in self._ranks.values() if any(rank.seconds.values())]
        shares = max(ranks, key=_delay, default={"unknown": 1.0})
        return {name: seconds + self._block_s * shares.get(name, 0) for name, seconds in self._seconds.items()}


def _delay(shares: Mapping[str, float]) -> float:
    """A rank that has more to compute shows by waiting least."""
    return sum(shares[name] for name in _DELAYS) - shares["communication"]
