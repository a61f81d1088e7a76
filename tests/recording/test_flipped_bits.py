"""Whatever a reader gives of a recording with one flipped bit is what was written, and a loss is stated."""

import contextlib
import random
from datetime import timedelta
from pathlib import Path

import pytest

from mltop.cli.recordings import read_account, read_rounds
from mltop.cli.times import TimeOption
from mltop.feeds.feed import FeedOptions
from mltop.feeds.replay.excerpt import Excerpt
from mltop.model.codec import encode
from mltop.outputs.export.metrics_csv import write_csv
from mltop.recording.limits import RecordingError
from mltop.recording.reader import Recording
from mltop.recording.summary import read_trailer
from mltop.recording.writer import Writer
from mltop.recording.zstd import zstd
from tests.recordings import played, read

FROZEN = Path(__file__).with_name("frozen")


@pytest.fixture(params=["finished", "killed", "of an earlier release"])
def segment(request, tmp_path):
    path = tmp_path / "run" / "00000001.jsonl.zst"
    writer = Writer(path.parent)
    for snapshot in played(count=4, pids=(48214,)):
        writer.add((snapshot,))
    unfinished = path.read_bytes()
    writer.close()
    if request.param == "killed":
        path.write_bytes(unfinished)
    elif request.param != "finished":
        path.write_bytes((FROZEN / "b22d0a0/recording" / path.name).read_bytes())
    return path


def flips(path, count):
    """Flip one bit at a time: `count` anywhere, and as many in the summary at the end."""
    data, chance = path.read_bytes(), random.Random(1)
    with path.open("rb") as file:
        tail = len(read_trailer(file) or b"") + 24
    for bit in (*chance.sample(range(8 * len(data)), count), *chance.sample(range(-8 * tail, 0), count)):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        path.write_bytes(changed)
        yield bit


def figures(snapshot):
    """What a snapshot keeps when the stacks and details in earlier lines are lost."""
    own = [(each.pid, each.cpu_pct, each.profile and each.profile.phases) for each in snapshot.processes]
    return snapshot.time, snapshot.interval_s, snapshot.host, snapshot.gpus, snapshot.findings, own


def check_readers(folder, whole, outline):
    recording, written = Recording(folder), list(map(figures, whole))
    assert {recording.start, recording.end} <= {each.time for each in whole}
    assert Excerpt(recording, FeedOptions()).outline() == outline or len(recording) < len(whole) or recording.losses
    assert recording.levels == outline.levels or len(recording) < len(whole)
    sought = recording.position_at(whole[2].time)
    for _, (snapshot,) in recording.rounds(sought, sought + 1):
        assert figures(snapshot) in written[2:]
        assert snapshot == whole[2] or recording.losses
    found, losses = read(folder)
    assert all(figures(each) in written for each in found)
    assert found == whole or losses


@pytest.mark.slow
def test_replay_seek_and_outline_show_only_what_was_written(segment):
    whole, outline = read(segment.parent)[0], Excerpt(Recording(segment.parent), FeedOptions()).outline()
    refused = 0
    for _ in flips(segment, 60):
        try:
            check_readers(segment.parent, whole, outline)
        except RecordingError:
            refused += 1
    assert refused < 100


def test_why_and_export_show_only_what_was_written(segment):
    def exported():
        """The rows without `elapsed_s`, which counts from the first that is left."""
        pieces = []
        write_csv(read_rounds(Recording(segment.parent), None, None, ()), pieces.append)
        return {tuple(row.split(b",", 2)[::2]) for row in b"".join(pieces).splitlines()}

    def account():
        recording = Recording(segment.parent)
        return read_account(
            recording, TimeOption(timedelta(seconds=2.5), from_end=True), None
        ).result(), recording.losses

    rows, (run, _) = exported(), account()
    for _ in flips(segment, 10):
        with contextlib.suppress(RecordingError):
            assert exported() <= rows
            found, losses = account()
            assert found == run or losses


def test_a_changed_time_costs_only_its_own_snapshot(tmp_path):
    writer = Writer(tmp_path)
    for snapshot in played(count=4, pids=(48214,)):
        writer.add((snapshot,))
    writer.close()
    (path,), whole = tmp_path.iterdir(), read(tmp_path)[0]
    text = zstd.decompress(path.read_bytes()).replace(encode(whole[1].time), encode(whole[1].time.replace(hour=3)))
    path.write_bytes(zstd.ZstdCompressor().compress(text, zstd.ZstdCompressor.FLUSH_BLOCK))
    found, losses = read(tmp_path)
    assert ([each.time for each in found], "damaged" in losses[0]) == ([whole[at].time for at in (0, 2, 3)], True)


def test_an_earlier_releases_cut_off_segment_opens_and_is_called_unchecked(tmp_path):
    (path,) = (FROZEN / "b22d0a0/recording").iterdir()
    data = path.read_bytes()
    (tmp_path / path.name).write_bytes(data[: data.index(b"\x50\x2a\x4d\x18") - 7])  # the last, empty block
    found, losses = read(tmp_path)
    assert (found, "unnoticed" in losses[-1]) == (read(path)[0], True)
