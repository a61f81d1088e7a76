"""How often simulated loops get a step time from their stacks alone, and how far off it is.

Usage: python -m benchmarks.step_simulation [SEEDS]
"""

import itertools
import statistics
import sys

from tests.analysis.profile.simulated_loops import LAYOUTS, Job, steady, watch

STEPS_S = (0.1, 0.3, 1, 3)
JITTERS = (0.02, 0.1)
# Seconds and rate.
WATCHES = ((30, 100), (10, 100), (3, 100), (30, 30), (32, 6))


def main(seeds: int) -> None:
    print("| Watch | Loop |", " | ".join(f"{each} s" for each in STEPS_S), "| Median error | Worst | Over 10% |")
    for (seconds, rate_hz), (name, layout) in itertools.product(WATCHES, LAYOUTS.items()):
        found, errors = [], []
        for step_s in STEPS_S:
            before = len(errors)
            for seed, jitter in itertools.product(range(seeds), JITTERS):
                job = Job(steady(layout, step_s, jitter), seconds, f"{seed} {jitter} {step_s} {name}")
                profile = watch(job, seconds, rate_hz, window_s=min(seconds, 30))
                if profile.step_s:
                    errors.append(100 * abs(profile.step_s / job.median_s(0, seconds) - 1))
            found.append(f"{(len(errors) - before) / seeds / len(JITTERS):4.0%}")
        label = f"{seconds} s, {rate_hz} Hz"
        figures = f"{statistics.median(errors or [0]):.1f}% | {max(errors, default=0):.0f}%"
        print(f"| {label} | {name:13} |", " | ".join(found), f"| {figures} | {sum(each > 10 for each in errors)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
