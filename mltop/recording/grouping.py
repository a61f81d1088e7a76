"""Lines into rounds. A line of a host that was watched by itself is a round."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from mltop.recording.header import LineHeader, read_header

T = TypeVar("T")
Group = dict[str, tuple[LineHeader, T]]  # by seat


class Grouper(Generic[T]):
    """A round that lacks lines is given only once the next begins, since the rest may still come."""

    def __init__(self) -> None:
        self.pending: Group[T] = {}
        self._number: int | None = None

    def add(self, header: LineHeader, item: T) -> Iterator[Group[T]]:
        number = header.remote.round if header.remote else None
        if self.pending and (number != self._number or header.seat in self.pending):
            yield self._take()
        self.pending[header.seat], self._number = (header, item), number
        if len(self.pending) >= (header.remote.host_count if header.remote else 1):
            yield self._take()

    def _take(self) -> Group[T]:
        group, self.pending = self.pending, {}
        return group


def group_lines(lines: Iterable[bytes]) -> Iterator[Group[bytes]]:
    grouper = Grouper[bytes]()
    for line in lines:
        if header := read_header(line):
            yield from grouper.add(header, line)


def headers_in(group: Group[T]) -> list[LineHeader]:
    return [header for header, _ in group.values()]
