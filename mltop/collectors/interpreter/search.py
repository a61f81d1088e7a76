"""What the searches of a job's variables have in common."""

from collections.abc import Callable
from typing import NamedTuple

from mltop.model.readings import JobValues


class Found(NamedTuple):
    values: JobValues
    read_step: Callable[[], int | None] | None = None  # reads the counter again, cheaply; it may raise `Unreadable`
