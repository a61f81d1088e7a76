"""Lines into rounds. A line of a host that was watched by itself is a round."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from mltop.recording.glance import Glance, glance_at

T = TypeVar("T")
Group = dict[str, tuple[Glance, T]]  # by seat


class Grouper(Generic[T]):
    """A round that lacks lines is given only once the next begins, since the rest may still come."""

    def __init__(self) -> None:
        self.pending: Group[T] = {}
        self._number: int | None = None

    def add(self, glance: Glance, item: T) -> Iterator[Group[T]]:
        number = glance.remote.round if glance.remote else None
        if self.pending and (number != self._number or glance.seat in self.pending):
            yield self._take()
        self.pending[glance.seat], self._number = (glance, item), number
        if len(self.pending) >= (glance.remote.host_count if glance.remote else 1):
            yield self._take()

    def _take(self) -> Group[T]:
        group, self.pending = self.pending, {}
        return group


def group_lines(lines: Iterable[bytes]) -> Iterator[Group[bytes]]:
    grouper = Grouper[bytes]()
    for line in lines:
        if glance := glance_at(line):
            yield from grouper.add(glance, line)


def glances_in(group: Group[T]) -> list[Glance]:
    return [glance for glance, _ in group.values()]
