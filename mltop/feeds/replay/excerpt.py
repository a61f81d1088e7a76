"""The part of a recording that the options ask for."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec.structs import replace

from mltop.analysis.selection import check_gpus
from mltop.feeds.feed import FeedOptions
from mltop.feeds.replay.filter import SnapshotFilter
from mltop.feeds.replay.outline import Outline
from mltop.model.rounds import interval_of, time_of
from mltop.model.snapshot import Round, Snapshot
from mltop.recording.reader import Recording

_POLL_S = 0.25
_QUIET_S = 2


class Excerpt:
    """Its positions start from 0. Every method can raise RecordingError."""

    def __init__(
        self,
        recording: Recording,
        options: FeedOptions,
        since: datetime | None = None,
        until: datetime | None = None,
        hosts: Sequence[str] = (),
    ) -> None:
        self.hosts = tuple(hosts or recording.hosts)
        self.recording, self.filter = recording, SnapshotFilter(options)
        self._until, self._stop = until, None if until is None else self._find_stop(until)
        self._first = recording.position_at(since) if since else 0
        position, opening = self._find_opening()
        check_gpus(max(opening, key=lambda each: len(each.gpus)), options.selection)
        self._first, self._start = position, time_of(opening)
        self.opening = tuple(map(self._narrow, opening))

    def __len__(self) -> int:
        return (len(self.recording) if self._stop is None else self._stop) - self._first

    @property
    def growing(self) -> bool:
        return self._stop is None and self.recording.growing

    def outline(self) -> Outline:
        recording, part = self.recording, slice(self._first, self._stop)
        end = min(recording.end, self._until or recording.end)
        return Outline(self._start, end, recording.levels[part], recording.alarms[part])

    def refresh(self) -> None:
        if self._stop is None:
            self.recording.refresh()
            self._stop = None if self._until is None else self._find_stop(self._until)

    def position_at(self, moment: datetime) -> int:
        return self.recording.position_at(moment) - self._first

    def rounds(self, first: int = 0, stop: int | None = None, hosts: Sequence[str] = ()) -> Iterator[tuple[int, Round]]:
        stop = len(self) if stop is None else stop
        found = self.recording.rounds(self._first + max(first, 0), self._first + stop, hosts or self.hosts)
        for position, snapshots in found:
            yield position - self._first, tuple(map(self._narrow, snapshots))

    def last(self) -> Round:
        """The last one that is whole."""
        stop, count = len(self), 1
        while stop > 0:
            if found := max(self.rounds(stop - count, stop), key=lambda each: each[0], default=None):
                return found[1]
            stop, count = stop - count, count * 8
        return self.opening

    def follow(self) -> Iterator[Round]:
        """All of them, and then those that are still written."""
        done, interval_s = 0, interval_of(self.opening)
        while True:
            first, done = done, len(self)
            for _, snapshots in self.rounds(first, done):
                interval_s = interval_of(snapshots) or interval_s
                yield snapshots
            # Asked before as well, or what the recorder wrote just before it ended would be missed.
            if awaited := self.growing or self._was_just_written(interval_s):
                time.sleep(_POLL_S)
            self.refresh()
            if not (awaited or self.growing or len(self) > done):
                return

    def _narrow(self, snapshot: Snapshot) -> Snapshot:
        """With the new count of hosts, its printed lines are whole rounds again."""
        remote = snapshot.remote and replace(snapshot.remote, host_count=len(self.hosts))
        return replace(self.filter.apply(snapshot), remote=remote)

    def _was_just_written(self, interval_s: float) -> bool:
        """Nothing else tells whether a plain file still has its writer."""
        path = self.recording.path
        with contextlib.suppress(OSError):
            if self._stop is None and path.is_file():
                return abs(time.time() - path.stat().st_mtime) < _QUIET_S + 2 * min(interval_s, 3600)
        return False

    def _find_stop(self, until: datetime) -> int | None:
        """None while the recording has not got there."""
        return self.recording.position_after(until) if self.recording.end > until else None

    def _find_opening(self) -> tuple[int, Round]:
        recording = self.recording
        if found := next(recording.rounds(self._first, self._stop, self.hosts), None):
            return found
        raise recording.explain_no_round(self._first, self._first + len(self))
