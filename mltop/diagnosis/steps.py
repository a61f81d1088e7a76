"""Follows a process's step counter from tick to tick."""

from mltop.model.progress import Progress


class StepHistory:
    """When the counter last moved, and how many steps it has made while watched, through its restarts."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.count = 0
        self.moved_at: float | None = None  # None until it has been seen to move
        self._source: str | None = None

    def add(self, now: float, progress: Progress) -> None:
        if (step := progress.step) is None:
            return
        if self.step is not None and step != self.step and progress.source == self._source:
            self.count += max(step - self.step, 0)
            self.moved_at = now - (progress.unchanged_s or 0)
        self.step, self._source = step, progress.source
