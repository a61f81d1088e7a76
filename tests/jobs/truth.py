"""Compares a profile with what the job itself knows."""

import math

from tests.jobs.timers import true_shares
from tests.running import JOBS, timestamp

# Chance alone exceeds this about once in a million comparisons.
_SIGMAS = 5
# Time between the job's timers, and torn stacks that pass for whole ones.
_BIAS_POINTS = 2


def marked_site(job, mark):
    """The line of a job that ends in `# mark: NAME`."""
    lines = (JOBS / job).read_text().splitlines()
    return f"{JOBS / job}:{next(number for number, line in enumerate(lines, 1) if line.endswith(f'# mark: {mark}'))}"


def shares_during(timers, snapshot, profile):
    end = timestamp(snapshot) - profile["age_s"]
    return true_shares(timers, end - profile["window_s"], end)


def tolerance(true_pct, samples):
    """Each sample stands for an exponentially distributed time, which doubles the binomial variance."""
    share = min(max(true_pct / 100, 0.02), 0.98)
    return _SIGMAS * 100 * math.sqrt(2 * share * (1 - share) / samples) + _BIAS_POINTS
