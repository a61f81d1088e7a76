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
    """A recording cut to a time, hosts and processes. Positions start from 0. Methods can raise RecordingError."""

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
        position, first_round = self._find_first_round()
        check_gpus(max(first_round, key=lambda each: len(each.gpus)), options.selection)
        self._first, self._start = position, time_of(first_round)
        self.first_round = tuple(map(self._apply_filter, first_round))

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
            yield position - self._first, tuple(map(self._apply_filter, snapshots))

    def last(self) -> Round:
        """Return the last round that is not damaged."""
        stop, count = len(self), 1
        while stop > 0:
            if found := max(self.rounds(stop - count, stop), key=lambda each: each[0], default=None):
                return found[1]
            stop, count = stop - count, count * 8
        return self.first_round

    def follow(self) -> Iterator[Round]:
        """Yield all rounds, and then new ones while the recording is still being written."""
        done, interval_s = 0, interval_of(self.first_round)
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

    def _apply_filter(self, snapshot: Snapshot) -> Snapshot:
        """Return the filtered snapshot. It gets the new count of hosts, so that printed lines form whole rounds."""
        remote = snapshot.remote and replace(snapshot.remote, host_count=len(self.hosts))
        return replace(self.filter.apply(snapshot), remote=remote)

    def _was_just_written(self, interval_s: float) -> bool:
        """Return whether the file has just changed. Nothing else tells whether a plain file still has its writer."""
        path = self.recording.path
        with contextlib.suppress(OSError):
            if self._stop is None and path.is_file():
                return abs(time.time() - path.stat().st_mtime) < _QUIET_S + 2 * min(interval_s, 3600)
        return False

    def _find_stop(self, until: datetime) -> int | None:
        """Return the position after `until`, or None while the recording has not got there."""
        return self.recording.position_after(until) if self.recording.end > until else None

    def _find_first_round(self) -> tuple[int, Round]:
        recording = self.recording
        if found := next(recording.rounds(self._first, self._stop, self.hosts), None):
            return found
        raise recording.explain_no_round(self._first, self._first + len(self))
