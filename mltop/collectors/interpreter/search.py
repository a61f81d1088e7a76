"""What a search of a job's variables finds, and how the findings of two are joined."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from mltop.collectors.interpreter.memory import Unreadable
from mltop.model.progress import Setting
from mltop.model.readings import JobValues

_TELLING_STEP = 3  # before it, any two counters are alike


class Found(NamedTuple):
    values: JobValues
    read_step: Callable[[], int | None] | None = None  # reads the counter again, cheaply; it may raise `Unreadable`
    was_aside: Callable[[], bool] = lambda: False  # at the latest such read, as in `StepCount`
    read_epoch: Callable[[], dict[str, Setting]] = dict  # reads this one of the values again


def merge(ruled: Found | None, looped: Found | None) -> Found | None:
    """Return what the state rules and the search of the user's loop find together. The rules win."""
    if not ruled or not looped:
        return ruled or looped
    read_epoch = (ruled if "epoch" in ruled.values.values else looped).read_epoch
    if looped.read_step and not ruled.read_step:
        values = looped.values.values | ruled.values.values
        return looped._replace(values=replace(looped.values, values=values), read_epoch=read_epoch)
    values = {name: value for name, value in looped.values.values.items() if name != "total_steps"}
    if "total_steps" not in ruled.values.values and (total := _total_in_step(ruled, looped)):
        values["total_steps"] = total
    joined = replace(ruled.values, values=values | ruled.values.values, in_loop=looped.values.in_loop)
    return Found(joined, ruled.read_step, read_epoch=read_epoch)


def _total_in_step(ruled: Found, looped: Found) -> int | None:
    """Return the loop's total in the steps of the rule, if the two counters keep in step, as under DeepSpeed."""
    total = looped.values.values.get("total_steps")
    with contextlib.suppress(Unreadable):
        if total and ruled.read_step and looped.read_step:
            step, turns = ruled.read_step() or 0, looped.read_step() or 0
            for turns_per_step in (1, int(ruled.values.values.get("gradient_accumulation", 1))):
                # The loop may count a turn from its backward pass on, and the framework only after its update.
                if step >= _TELLING_STEP and step in (turns // turns_per_step, (turns - 1) // turns_per_step):
                    return int(total) // turns_per_step
    return None
