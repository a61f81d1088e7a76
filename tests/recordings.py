"""Recordings of the simulated node, made faster than real time."""

import functools
from datetime import datetime, timezone
from unittest import mock

import msgspec

from mltop.feeds.demo.feed import DemoFeed
from mltop.feeds.feed import FeedOptions
from mltop.model.codec import encode
from mltop.model.snapshot import Snapshot
from mltop.recording.reader import Recording
from mltop.recording.writer import Writer

START = datetime(2026, 1, 15, 12, tzinfo=timezone.utc)
decode = msgspec.json.Decoder(Snapshot).decode


@functools.cache
def _demo(scene, pids):
    feed = DemoFeed(FeedOptions(pids=pids, timeline=True), START, scene)
    feed.warm_up()
    return feed, []


def played(scene="straggler", count=20, pids=()):
    """Return the scene's first snapshots. Its warm-up takes two seconds, so all tests share one."""
    feed, snapshots = _demo(scene, pids)
    snapshots += [feed.play(1) for _ in range(count - len(snapshots))]
    return tuple(snapshots[:count])


def record(folder, snapshots, most_bytes=None):
    return record_rounds(folder, zip(snapshots), most_bytes)


def record_rounds(folder, rounds, most_bytes=None):
    writer = Writer(folder, most_bytes)
    for snapshots in rounds:
        writer.add(snapshots)
    writer.close()
    return folder


def record_in_segments(folder, snapshots, rounds_each):
    with mock.patch("mltop.recording.writer._SEGMENT_ROUNDS", rounds_each):
        return record(folder, snapshots)


def save_lines(path, snapshots):
    path.write_bytes(b"".join(encode(each) + b"\n" for each in snapshots))
    return path


def read(path):
    """Its snapshots, and its losses."""
    recording = Recording(path)
    return [each for _, snapshots in recording.rounds() for each in snapshots], recording.losses
