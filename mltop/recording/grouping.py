"""Groups lines into rounds. In a recording of the local host, each line is a round."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from mltop.model.snapshot import Host, Remote, Round, Snapshot, Source
from mltop.recording.header import LineHeader, read_header

T = TypeVar("T")
Group = dict[str, tuple[LineHeader, T]]  # by host key
_MISSING = Source(name="transport", state="failed", detail="The recording lacks its snapshot.")


class Grouper(Generic[T]):
    """Yields each round once it is complete, or once the next begins if it lacks lines."""

    def __init__(self) -> None:
        self.pending: Group[T] = {}
        self._number: int | None = None

    def add(self, header: LineHeader, item: T) -> Iterator[Group[T]]:
        number = header.remote.round if header.remote else None
        if self.pending and (number != self._number or header.host_key in self.pending):
            yield self._take()
        self.pending[header.host_key], self._number = (header, item), number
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


def fill_missing_hosts(snapshots: Mapping[str, Snapshot], host_names: Sequence[str]) -> Round:
    """Return a round of these hosts, in which one without a snapshot counts as not reached."""
    some = next(iter(snapshots.values()))
    if some.remote is None:
        return (some,)
    remote = Remote(round=some.remote.round, host_count=some.remote.host_count)
    missing = partial(Snapshot, time=some.time, interval_s=0, simulated=some.simulated, sources=(_MISSING,))
    return tuple(snapshots.get(name) or missing(host=Host(name=name), remote=remote) for name in host_names)
