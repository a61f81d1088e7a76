"""A job's progress, from that of its ranks."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from mltop.model.arithmetic import weighted_mean
from mltop.model.process import Process
from mltop.model.progress import Progress


def job_progress(ranks: Sequence[Process], weights: Sequence[int] = ()) -> Progress | None:
    """Return the progress of the rank that knows most, with the mean loss and gradient norm of all.

    One rank's NaN counts for the job. Samples are not summed, since ranks that split a model share them.
    `weights` says for how many ranks each one stands.
    """
    weighted = zip(ranks, weights or [1] * len(ranks), strict=True)
    known = [(each.progress, weight) for each, weight in weighted if each.progress]
    if len(known) < 2:
        return known[0][0] if known else None
    lead = min((each for each, _ in known), key=lambda each: (each.step is None, each.total_steps is None))
    for name in ("loss", "gradient_norm"):
        if values := [(value, weight) for each, weight in known if (value := figure_or_nan(each, name)) is not None]:
            finite = math.isfinite(value := weighted_mean(values))
            lead = replace(lead, **{name: value if finite else None, f"{name}_finite": finite})
    return lead


def loss_of(progress: Progress | None) -> float | None:
    """Return the loss, which is NaN if it is not finite and None if it is unknown."""
    return figure_or_nan(progress, "loss") if progress else None


def figure_or_nan(progress: Progress, name: str) -> float | None:
    """Return the `loss` or the `gradient_norm`, with NaN for one that is not finite."""
    if getattr(progress, f"{name}_finite") is False:
        return math.nan
    value = getattr(progress, name)
    return value and min(max(value, -1e300), 1e300)  # so that sums stay finite
