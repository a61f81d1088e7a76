"""Times a run's steps by the job's own counter.

Each snapshot adds the steps that were timed since the one before. These stretches do not overlap, as the windows of
`step_s` do, so their differences are the run's true noise.
"""

from typing import NamedTuple

from mltop.model.process import Process
from mltop.model.shares import share


class StepKind(NamedTuple):
    """What is counted. Steps of different kinds do not add up."""

    source: str
    unit: str


class Stretch(NamedTuple):
    kind: StepKind
    steps: int
    seconds: float


class CountedSteps:
    """Cuts one process's progress into stretches."""

    def __init__(self) -> None:
        self._totals: Stretch | None = None
        self._interrupted = False

    def add(self, process: Process, *, stalled: bool) -> Stretch | None:
        """Return the steps since the previous snapshot, unless a stall or a wait for work lies among them."""
        progress, profile, before = process.progress, process.profile, self._totals
        idle = bool(profile and not profile.step_s and share(profile, "idle") >= 50)
        self._interrupted |= stalled or idle
        if not progress or progress.timed_steps is None or progress.timed_s is None:
            return None
        # A profile has a unit only while it has a step time.
        unit = before.kind.unit if before and before.kind.source == progress.source else "unknown"
        kind = StepKind(progress.source, (profile and profile.step_unit) or unit)
        self._totals = Stretch(kind, progress.timed_steps, progress.timed_s)
        if not before or progress.timed_steps <= before.steps or progress.timed_s <= before.seconds:
            return None
        interrupted, self._interrupted = self._interrupted, False
        return (
            None
            if interrupted
            else Stretch(kind, progress.timed_steps - before.steps, progress.timed_s - before.seconds)
        )
