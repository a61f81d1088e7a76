"""Which ranks of a job behave unlike the others."""

from collections.abc import Sequence
from statistics import median

from mltop.model.arithmetic import mean
from mltop.model.process import Process
from mltop.model.profile import PHASES

_PHASE_POINTS = 15
_UTIL_POINTS = 25


def gpu_util(process: Process) -> float | None:
    return mean(use.sm_util_pct for use in process.gpus)


def odd_ranks(ranks: Sequence[Process]) -> list[Process]:
    """Those whose phases or GPU use lie far from the median, beyond what sampling error explains."""
    profiles = [rank.profile for rank in ranks if rank.profile]
    usual = {phase: median(each.phases.get(phase, 0) for each in profiles) for phase in PHASES if profiles}
    utils = [util for rank in ranks if (util := gpu_util(rank)) is not None]
    usual_util = median(utils) if utils else 0
    some_run = any(rank.state != "stopped" for rank in ranks)

    def is_odd(rank: Process) -> bool:
        util, profile = gpu_util(rank), rank.profile
        if (some_run and rank.state == "stopped") or (util is not None and abs(util - usual_util) > _UTIL_POINTS):
            return True
        return profile is not None and any(
            abs(profile.phases.get(phase, 0) - share) > max(_PHASE_POINTS, 1.5 * profile.margin_pct)
            for phase, share in usual.items()
        )

    return [rank for rank in ranks if is_odd(rank)]
