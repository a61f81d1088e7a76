"""Snapshots in speedscope's format: a sampled profile for each thread, with phases and ops as the outermost frames."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import IO

from mltop import __version__
from mltop.model.codec import encode
from mltop.model.profile import Profile, StackFrame
from mltop.model.snapshot import Round
from mltop.outputs.export.spool import Spool
from mltop.outputs.export.tracks import WHOLE, Track, Tracks, Window, frame_name, label
from mltop.recording.account.stack_times import time_spent

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_MOST_KNOWN_FRAMES = 100_000
_GAP = b""  # speedscope leaves an empty stack blank, and out of its shares


def write_speedscope(
    rounds: Iterable[Round], write: Callable[[bytes], object], scratch: IO[bytes], window: Window = WHOLE
) -> list[str]:
    """Write the rounds in speedscope's format, and return notes for the user."""
    tracks, spool = Tracks(window), Spool(scratch)
    frames, totals_us = _Frames(spool), Counter[Track]()

    def add(track: Track, stack: bytes, weight_us: int) -> None:
        comma = b"," if track in totals_us else b""
        totals_us[track] += weight_us
        spool.add((track, "samples"), b"%b[%b]" % (comma, stack))
        spool.add((track, "weights"), b"%b%d" % (comma, weight_us))

    for snapshot in itertools.chain.from_iterable(map(tracks.advance, rounds)):
        start_us, end_us = tracks.interval_us
        for group, process, profile in tracks.sampled(snapshot):
            if profile.timeline is None:
                for place, seconds in time_spent(process, (end_us - start_us) / 1e6):
                    stack = frames.stack(place.phase, place.op, map(frames.number, place.frames))
                    add(group.track(profile.thread), stack, round(seconds * 1e6))
            else:
                stack_of = frames.stacks_in(profile)
                for track, from_us, to_us, gap_us, timed in tracks.spans(group, profile.timeline):
                    if gap_us:
                        add(track, _GAP, gap_us)
                    add(track, stack_of(timed.phase, timed.op, timed.frames), to_us - from_us)

    def copy(opening: bytes, stream: object) -> None:
        write(opening)
        for chunk in spool.read(stream):
            write(chunk)

    about = {"$schema": _SCHEMA, "exporter": f"mltop@{__version__}", "name": tracks.title}
    copy(encode(about)[:-1] + b',"shared":{"frames":[', frames)
    write(b']},"profiles":[')
    how = "sampled, in no order" if tracks.lacked_timelines else "sampled"
    filled = [track for group in tracks.groups for track in group.tracks.values() if track in totals_us]
    for number, track in enumerate(filled):
        name = f"{track.group.name}, PID {track.group.pid}, {track.name} ({how})"
        head = {"type": "sampled", "name": name, "unit": "microseconds", "startValue": 0, "endValue": totals_us[track]}
        copy((b",\n" if number else b"\n") + encode(head)[:-1] + b',"samples":[', (track, "samples"))
        copy(b'],"weights":[', (track, "weights"))
        write(b"]}")
    write(b"]}\n")
    no_timelines = (
        "Without timelines, each snapshot's trailing window stands for its interval: the shares hold, but not the "
        "order. Use Left Heavy or Sandwich, or save the lines with --timeline."
    )
    return tracks.notes(no_timelines) + ([] if filled else ["It holds no stacks to show."])


class _Frames:
    """The table of frames: it numbers each one, and writes it to the spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._count = spool, 0
        self.number = functools.lru_cache(_MOST_KNOWN_FRAMES)(self._enter)

    def stack(self, phase: str, op: str, numbers: Iterable[bytes]) -> bytes:
        return b",".join((self.number(f"phase: {phase}"), self.number(f"op: {op}"), *numbers))

    def stacks_in(self, profile: Profile) -> Callable[[str, str, tuple[int, ...]], bytes]:
        number = functools.cache(lambda index: self.number(profile.frames[index]))
        return functools.cache(lambda phase, op, indices: self.stack(phase, op, map(number, indices)))

    def _enter(self, frame: StackFrame | str) -> bytes:
        entry: dict[str, object] = {"name": label(frame) if isinstance(frame, str) else frame_name(frame)}
        if isinstance(frame, StackFrame):
            entry |= {"file": label(frame.file), "line": frame.line}
        self._spool.add(self, (b"," if self._count else b"") + encode(entry))
        self._count += 1
        return b"%d" % (self._count - 1)
