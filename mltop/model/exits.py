"""Processes that have just exited, which a recording lists once more for the sake of their last samples."""

from collections.abc import Callable, Iterable

from mltop.model.process import Process

EXITED = "exited"
_KEPT = "pid ppid start_time user name command framework loaded_frameworks job rank world_size role".split()  # noqa: SIM905


def find_exited(before: Iterable[Process], exists: Callable[[int], bool]) -> tuple[Process, ...]:
    """Without figures. A process can also leave the list because a filter drops it."""
    return tuple(_remains(each) for each in before if each.state != EXITED and not exists(each.pid))


def _remains(process: Process) -> Process:
    return Process(state=EXITED, **{name: getattr(process, name) for name in _KEPT})
