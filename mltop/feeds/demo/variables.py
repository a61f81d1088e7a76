"""What the simulated programs hold in their variables: the step counter, the loss and the settings."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate

from mltop.feeds.demo.programs import SCRIPT_FILE, SOURCE_LINES, Activity
from mltop.model.progress import Setting
from mltop.model.readings import JobValues, StepCount, setting_in

_READS_PER_S = 25
FIRST_STEP, _TOTAL_STEPS, _STEPS_PER_EPOCH = 12_346, 50_000, 5000
_SETTINGS: dict[str, Setting] = {
    "batch_size": 8,
    "gradient_accumulation": 1,
    "num_workers": 2,
    "prefetch_factor": 2,
    "persistent_workers": True,
    "pin_memory": True,
    "precision": "bf16",
}
_SETTING_LINES = {"num_workers": 31, "persistent_workers": 32, "pin_memory": 33}
SOURCE_LINES.update({setting_in(SCRIPT_FILE, name, _SETTINGS[name]): str(at) for name, at in _SETTING_LINES.items()})
EMBEDDING = JobValues(source="tqdm", counter="n", values={"total_steps": 9400, "batch_size": 64, "num_workers": 0})


def count_steps(program: Sequence[Activity], step: int, start: float, end: float) -> tuple[StepCount, ...]:
    """Return the reads of a counter that is at `step` at the `start`. It moves in time with the program's stacks."""
    ends = list(accumulate(activity.seconds for activity in program))
    counted = [time for activity, time in zip(program, ends, strict=True) if activity.ends_step]

    def steps_by(time: float) -> int:
        rounds, rest = divmod(time, ends[-1])
        return int(rounds) * len(counted) + sum(each <= rest for each in counted)

    reads, first = math.ceil(_READS_PER_S * (end - start)), step - steps_by(start)
    times = (start + (end - start) * (at + 1) / reads for at in range(reads))
    return tuple(StepCount(time, first + steps_by(time)) for time in times)


def training_values(step: int, save_steps: int) -> JobValues:
    noise = random.Random(step)  # the figures stay while the step does
    figures = {
        "total_steps": _TOTAL_STEPS,
        "epoch": step // _STEPS_PER_EPOCH,
        "loss": round(1.6 + 3 * math.exp((FIRST_STEP - step) / 55) + noise.gauss(0, 0.04), 4),
        "gradient_norm": round(noise.uniform(0.35, 0.5), 3),
        "learning_rate": 1.5e-4 * (1 + math.cos(math.pi * min(step / _TOTAL_STEPS, 1))),
    }
    return JobValues(
        source="loop", counter="step", unit="optimizer", values={**figures, **_SETTINGS, "save_steps": save_steps}
    )
