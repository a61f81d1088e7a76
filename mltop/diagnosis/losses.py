"""Since when a process's loss or gradient norm has not been finite, and how often the job renews them."""

from mltop.diagnosis.steps import StepHistory
from mltop.model.progress import Progress
from mltop.model.record import Record


class NotFinite(Record, frozen=True, kw_only=True):
    """A loss or a gradient norm that has been NaN or infinite at each look, up to now."""

    loss: bool
    norm: bool
    lasted_s: float
    steps: int  # made in that time
    since_step: int | None
    began_in_sight: bool
    good_step: int | None = None  # both were finite after it
    renewal_steps: int | None = None  # the most that one value has been seen to stand for


class LossHistory:
    def __init__(self) -> None:
        self.is_known = False
        self._latest: Progress | None = None
        self._onset: tuple[float, int, int | None] | None = None  # the time, the counter's count and the step
        self._was_finite = False
        self._good_step: int | None = None
        self._renewed_at: dict[str, int] = {}  # by figure, the counter's count
        self._renewal_steps: int | None = None

    def add(self, now: float, progress: Progress, counter: StepHistory) -> None:
        if progress.loss_finite is None and progress.gradient_norm_finite is None:
            return
        before, self._latest, self.is_known = self._latest, progress, True
        finite = False not in (progress.loss_finite, progress.gradient_norm_finite)
        for name in ("loss", "gradient_norm"):
            if not before or getattr(before, name) == getattr(progress, name):
                continue
            if name in self._renewed_at:
                self._renewal_steps = max(self._renewal_steps or 1, counter.count - self._renewed_at[name])
            self._renewed_at[name] = counter.count
            self._good_step = before.step if finite else self._good_step
        if finite:
            self._onset, self._was_finite = None, True
        elif self._onset is None and progress.step != 0:  # before the first step, NaN is only a placeholder
            self._onset = now, counter.count, progress.step

    def not_finite(self, now: float, counter: StepHistory) -> NotFinite | None:
        if not (self._onset and (latest := self._latest)):
            return None
        time, count, step = self._onset
        return NotFinite(
            loss=latest.loss_finite is False,
            norm=latest.gradient_norm_finite is False,
            lasted_s=now - time,
            steps=counter.count - count,
            since_step=step,
            began_in_sight=self._was_finite,
            good_step=self._good_step,
            renewal_steps=self._renewal_steps,
        )
