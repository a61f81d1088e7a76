"""Opens a recording: a folder of segments, one segment, or a file of JSON lines."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import chain, islice, pairwise
from pathlib import Path

from msgspec.structs import replace

from mltop.model.rounds import GapDetector, interval_of, time_of, unseen_of
from mltop.model.run import GAP_OPENING
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import duration, plural
from mltop.recording.grouping import Group, group_lines, headers_in
from mltop.recording.limits import RecordingError
from mltop.recording.seating import seat
from mltop.recording.segment import MAGIC, Segment, open_regular
from mltop.recording.summary import Summary
from mltop.recording.text_file import Page, TextFile
from mltop.recording.unpacking import Unpacker

_SEGMENT_NAME = re.compile(r"[0-9]{1,18}\.jsonl\.zst")
_MOST_LOSSES = 10


class Recording:
    """Its rounds have positions, from 0. Every method can raise RecordingError."""

    def __init__(self, path: Path, progress: Callable[[float], None] = lambda _: None) -> None:
        """Without summaries, opening takes a pass over it, of which `progress` is told the share that is done."""
        self.path = path
        self._segments: dict[int, Segment] = {}
        self._text: TextFile | None = None
        self._unreadable: dict[str, str] = {}  # by the name of the part
        self._gaps: dict[datetime, float] = {}  # the length of each, by its start
        with self._explained():
            if not path.is_dir():
                with open_regular(path) as file:
                    if file.read(len(MAGIC)) == MAGIC:
                        self._segments[1] = Segment(path)
                    else:
                        self._text = TextFile(path)
        self.refresh(progress)
        if not self._parts:
            if self._torn and not self.growing:
                raise RecordingError(f"{path} holds no complete round: the lines of some hosts are missing")
            if any(each.damaged for each in self._segments.values()) and path.is_dir():
                raise self.explain_no_round(0, 1)
            if path.is_dir() and self._segments:
                raise RecordingError(f"{path} holds no complete snapshot{' yet' * self.growing}")
            raise RecordingError(
                f"{path} is no recording. That is a folder from `mltop record`, or the lines of `mltop --json --watch`"
            )
        # The first round may lack lines, as after `tail`.
        with self._explained():
            lines = chain.from_iterable(part.lines() for part, _ in self._parts)
            first = max(islice(group_lines(lines), 2), key=len, default={})
        self.is_remote = any(first)
        self.hosts = tuple(each.host.name for each in headers_in(first))

    def __len__(self) -> int:
        return sum(len(summary.levels) for _, summary in self._parts)

    @property
    def start(self) -> datetime:
        return self._parts[0][1].start

    @property
    def end(self) -> datetime:
        return self._parts[-1][1].end

    @property
    def levels(self) -> str:
        """As in a Summary."""
        return "".join(summary.levels for _, summary in self._parts)

    @property
    def alarms(self) -> str:
        """As in a Summary."""
        return "".join(summary.alarms for _, summary in self._parts)

    @property
    def growing(self) -> bool:
        """Whether its recorder is known to run. `refresh` can find more without that."""
        last = next(reversed(self._segments.values()), None)
        return last is not None and not last.finished and last.is_being_written()

    @property
    def losses(self) -> list[str]:
        """Sentences. Gaps, and damage inside a finished segment, are found only once they have been read."""
        found = [*self._folder_losses(), *self._unreadable.values()]
        if self._text and self._text.skipped_count:
            found.append(f"Skipped {plural(self._text.skipped_count, 'line')} without a complete snapshot.")
        if self._text and self._text.cut_off:
            found.append("The last line is cut off, and that snapshot is lost.")
        if self._torn and not found and not self.growing:
            found.append("The last round lacks the lines of some hosts, and is left out.")
        found += (
            f"{GAP_OPENING} for {duration(round(gap_s))} after {start.astimezone():%F %T}: "
            "mltop was suspended or held up."
            for start, gap_s in sorted(self._gaps.items())
        )
        more = [f"And {plural(len(found) - _MOST_LOSSES, 'more such loss')}."] if found[_MOST_LOSSES:] else []
        return found[:_MOST_LOSSES] + more

    def refresh(self, progress: Callable[[float], None] = lambda _: None) -> None:
        """Takes in what has been written since. Positions stay as they are."""
        with self._explained():
            if self._text:
                self._text.refresh(progress)
                return
            newest = max(self._segments, default=-1)
            names = filter(_SEGMENT_NAME.fullmatch, os.listdir(self.path)) if self.path.is_dir() else ()
            numbered = sorted((int(name.partition(".")[0]), name) for name in names)
            # The one before the last is finished only after the last has begun.
            for segment in islice(reversed(self._segments.values()), 2):
                with contextlib.suppress(FileNotFoundError):  # to retention
                    segment.refresh()
            for done, (number, name) in enumerate(numbered):
                progress(done / len(numbered))
                if number > newest:
                    with contextlib.suppress(FileNotFoundError):
                        self._segments[number] = Segment(self.path / name)
                        if number != numbered[-1][0]:
                            self._segments[number].rest()

    def position_at(self, time: datetime) -> int:
        """Of the first round from that time on. After the end, the length."""
        position = 0
        for part, summary in self._parts:
            if summary.end >= time:
                if summary.start >= time:
                    return position
                with self._explained(), contextlib.suppress(FileNotFoundError):
                    rounds = map(headers_in, islice(group_lines(part.lines()), len(summary.levels)))
                    late = (at for at, headers in enumerate(rounds) if any(each.time >= time for each in headers))
                    return position + next(late, len(summary.levels))
            position += len(summary.levels)
        return position

    def position_after(self, time: datetime) -> int:
        return self.position_at(time + timedelta(microseconds=1))

    def explain_no_round(self, first: int, stop: int) -> RecordingError:
        """For positions between which `rounds` gave nothing."""
        if first < stop:
            return RecordingError(" ".join([f"{self.path} has no whole snapshot.", *self.losses]))
        span = f"{self.start.astimezone():%F %T} to {self.end.astimezone():%F %T}"
        return RecordingError(f"{self.path} has no snapshot in that time. It runs from {span}")

    def rounds(self, first: int = 0, stop: int | None = None, hosts: Sequence[str] = ()) -> Iterator[tuple[int, Round]]:
        """With their positions, and only of `hosts` if any are given. Damaged ones are left out."""
        position, seats = 0, (hosts or self.hosts) if self.is_remote else ("",)
        for part, summary in self._parts:
            count = len(summary.levels) if stop is None else min(len(summary.levels), stop - position)
            if count > max(first - position, 0):
                with self._explained():
                    for offset, snapshots in self._read(part, summary, first - position, count, seats):
                        yield position + offset, snapshots
            position += len(summary.levels)

    @property
    def _parts(self) -> list[tuple[Segment | Page, Summary]]:
        parts = self._text.pages if self._text else self._segments.values()
        return [(part, part.summary) for part in parts if part.summary]

    @property
    def _torn(self) -> bool:
        return self._text.torn if self._text else any(each.torn for each in self._segments.values())

    def _read(
        self, part: Segment | Page, summary: Summary, first: int, count: int, seats: Sequence[str]
    ) -> Iterator[tuple[int, Round]]:
        unpackers, offset = defaultdict[str, Unpacker](Unpacker), -1
        gap_detectors = defaultdict[str, GapDetector](lambda: GapDetector(summary.mean_interval_s, fixed=False))
        try:
            for offset, group in enumerate(islice(group_lines(part.lines()), count)):
                self._note_strays(part, group)
                found: dict[str, Snapshot] = {}
                for name in filter(group.__contains__, seats):
                    header, line = group[name]
                    # Where a line does not say what was unseen, its interval does.
                    unseen_s = gap_detectors[name].unseen_in(header.interval_s) if header.unseen_s is None else 0
                    try:
                        if offset < first:
                            unpackers[name].pass_over(line)
                        else:
                            snapshot = unpackers[name].unpack(line)
                            found[name] = replace(snapshot, unseen_s=unseen_s) if unseen_s else snapshot
                    except ValueError as error:
                        self._unreadable[part.name] = f"{part.name} has damaged snapshots, which are left out: {error}."
                if found:
                    self._note_gap(snapshots := seat(found, seats))
                    yield offset, snapshots
        except FileNotFoundError:
            self._unreadable[part.name] = f"{part.name} has been deleted meanwhile."
            return
        if offset + 1 < count:
            lost = plural(count - offset - 1, "round" if self.is_remote else "snapshot")
            self._unreadable[part.name] = f"{part.name} is damaged: {lost} lost."
        elif any(each.lost_stacks for each in unpackers.values()):
            self._unreadable.setdefault(part.name, f"{part.name} lacks lines, and the stacks after them are lost.")

    def _note_gap(self, snapshots: Round) -> None:
        if unseen_s := unseen_of(snapshots):
            start = time_of(snapshots) - timedelta(seconds=interval_of(snapshots))
            self._gaps[start.replace(microsecond=0)] = unseen_s

    def _note_strays(self, part: Segment | Page, group: Group[bytes]) -> None:
        if group.keys() - (self.hosts if self.is_remote else ("",)):
            strays = f"{part.name} has lines of other hosts than the recording begins with, which are left out."
            self._unreadable.setdefault(part.name, strays)

    def _folder_losses(self) -> Iterator[str]:
        for before, later in pairwise(self._segments):
            if later > before + 1:
                yield f"Missing after {self._segments[before].name}: {plural(later - before - 1, 'segment')}."
        last, growing = max(self._segments, default=0), self.growing
        for number, segment in self._segments.items():
            after = f"after {segment.summary.end.astimezone():%Y-%m-%d %H:%M:%S}" if segment.summary else "in it"
            if segment.name in self._unreadable:
                continue
            if segment.damaged:
                yield f"{segment.name} is damaged. Any snapshot in it that fails its checksum is left out."
            elif not segment.finished and number != last:
                yield f"{segment.name} is cut off: its snapshots {after} are lost."
            elif not segment.finished and not growing:
                yield f"{segment.name} is cut off, as by a kill or a full disk: any snapshots {after} are lost."
            if segment.unchecked and not growing:
                yield f"{segment.name} ends before its only checksum, so damage in it would go unnoticed."

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RecordingError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise RecordingError(f"cannot read {self.path}: {cause}") from None
