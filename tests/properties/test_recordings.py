import contextlib
import functools
import json
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mltop.model.codec import encode
from mltop.model.process import Process
from mltop.model.profile import Stack, StackFrame, TimedStack
from mltop.model.snapshot import Host, Snapshot
from mltop.outputs.export.metrics import render_metrics
from mltop.outputs.text.once import draw_once
from mltop.recording.limits import LINE_BYTES, SEGMENT_LINES, RecordingError
from mltop.recording.packing import Packer
from mltop.recording.reader import Recording
from mltop.recording.unpacking import Unpacker
from mltop.recording.zstd import zstd
from mltop.views.lines import text_of, width_of
from tests.properties.generators import altered, costly, damaged, line_ends
from tests.recordings import START, read, record

FROZEN = Path(__file__).parents[1] / "recording/frozen/schema-1/snapshots.jsonl.zst"
FRAMES = [StackFrame(name=name, file="é.py", line=1, library=False) for name in "abc"]
stacks = st.lists(st.sampled_from(FRAMES), max_size=3).map(tuple)
timelines = st.lists(st.tuples(stacks, st.integers(1, 200)), max_size=4)


def snapshot_of(second, timeline=()):
    frames = tuple(dict.fromkeys(frame for stack, _ in timeline for frame in stack))
    spans, shares, start_ms = [], [], -1000
    for stack, ms in timeline:
        place = {"frames": tuple(map(frames.index, stack)), "phase": "data", "op": "x"}
        spans.append(TimedStack(thread="main", start_s=start_ms / 1000, duration_s=ms / 1000, **place))
        shares.append(Stack(pct=ms / 10, **place))
        start_ms += ms
    profile = replace(sample().processes[0].profile, frames=frames, stacks=tuple(shares), timeline=tuple(spans))
    processes = (Process(pid=7, start_time=START, user="ada", name="é", command=(), profile=profile),)
    return Snapshot(time=START + timedelta(seconds=second), interval_s=1, host=Host(name="n1"), processes=processes)


@functools.cache
def sample():
    """A little of everything."""
    whole = next(Recording(FROZEN).rounds())[1][0]
    rank = next(each for each in whole.processes if each.profile and each.gpus)
    profile = replace(rank.profile, ops=rank.profile.ops[:2], threads=(), frames=(), stacks=(), timeline=None)
    rank = replace(rank, profile=profile, workers=(), threads=())
    return replace(whole, processes=(rank,), gpus=whole.gpus[:1], links=whole.links[:1], sources=whole.sources[:1])


def each_millisecond(profile):
    return [
        (round(span.start_s * 1000) + ms, [profile.frames[index] for index in span.frames])
        for span in profile.timeline
        for ms in range(round(span.duration_s * 1000))
    ]


def shares(profile):
    return [(stack.pct, [profile.frames[index] for index in stack.frames]) for stack in profile.stacks]


@costly
@given(st.lists(timelines, min_size=1, max_size=4), st.integers(0, 3))
def test_packed_stacks_come_back_from_any_place_that_is_sought(ticks, first):
    packer, unpacker = Packer(), Unpacker()
    for second, timeline in enumerate(ticks):
        line = packer.pack(snapshot := snapshot_of(second, timeline), 30)
        if second < first:
            unpacker.skip(line)
            continue
        found, written = unpacker.unpack(line).processes[0].profile, snapshot.processes[0].profile
        assert (each_millisecond(found), shares(found)) == (each_millisecond(written), shares(written))


@costly
@given(
    line_ends, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["", "\n", "\n \n", "\nloss 0.3\n"])
)
def test_saved_lines_give_the_same_snapshots_however_they_were_saved(folder, end, encoding, between):
    snapshots = [snapshot_of(second) for second in range(3)]
    text = f"\n{between}".join(encode(each).decode() for each in snapshots)
    (folder / "saved").write_bytes(text.replace("\n", end).encode(encoding))
    found, losses = read(folder / "saved")
    assert (found, bool(losses)) == (snapshots, "loss" in between)


@pytest.fixture(scope="module")
def segment(folder):
    (file,) = record(folder / "whole", [snapshot_of(second, [(FRAMES[second:], 5)]) for second in range(3)]).iterdir()
    return file.read_bytes(), read(file)[0]


@given(st.data())
def test_a_segment_cut_anywhere_gives_its_first_snapshots_and_tells_of_the_rest(folder, segment, data):
    content, snapshots = segment
    (folder / "cut").write_bytes(content[: data.draw(st.integers(0, len(content)))])
    with contextlib.suppress(RecordingError):
        found, losses = read(folder / "cut")
        assert found == snapshots[: len(found)] and (losses or found == snapshots)


@given(st.data())
def test_a_damaged_segment_raises_only_its_own_error(folder, segment, data):
    (folder / "damaged").write_bytes(data.draw(damaged(segment[0])))
    with contextlib.suppress(RecordingError):
        read(folder / "damaged")


@given(st.data(), st.sampled_from([40, 80, 200]))
def test_an_edited_line_is_refused_or_can_be_shown(data, width):
    whole = data.draw(st.sampled_from([0, 1]).map([sample(), snapshot_of(0, [(FRAMES, 5)])].__getitem__))
    line = encode(data.draw(altered(json.loads(Packer().pack(whole, 30)))))
    try:
        snapshot = Unpacker().unpack(line)
    except ValueError:
        return
    for drawn in draw_once(snapshot, width, attached=True):
        assert width_of(drawn) <= width and text_of(drawn).isprintable()
    assert render_metrics((snapshot,))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"{" * (LINE_BYTES + 1), "line of over 32 MiB"),
        (lambda: zstd.compress(b"{" * (LINE_BYTES + 1)), "line of over 32 MiB"),
        (lambda: zstd.compress(b"\n" * SEGMENT_LINES), "100,000 lines"),
    ],
)
def test_refusals(tmp_path, make, message):
    (tmp_path / "large").write_bytes(make())
    with pytest.raises(RecordingError, match=message):
        read(tmp_path / "large")
