"""Processes that have just exited, which a recording lists once more for the sake of their last samples."""

from collections.abc import Callable, Iterable

from mltop.model.process import Process

EXITED = "exited"
_IDENTITY = "pid ppid start_time user name command framework loaded_frameworks job rank world_size role"


def find_exited(before: Iterable[Process], exists: Callable[[int], bool]) -> tuple[Process, ...]:
    """Return the processes that no longer exist, without their figures. One that a filter dropped still exists."""
    gone = (each for each in before if each.state != EXITED and not exists(each.pid))
    return tuple(Process(state=EXITED, **{name: getattr(each, name) for name in _IDENTITY.split()}) for each in gone)
