"""What the hub accepts of a node's capture."""

import io
import os

import msgspec
import pytest
from msgspec.structs import replace

from mltop.feeds.capture import receiver
from mltop.feeds.capture.chunks import Spool, split
from mltop.feeds.capture.receiver import CaptureReceiver
from mltop.feeds.cluster.protocol import CHUNK_BYTES, Armed, Chunk, Finished
from mltop.model.capture import TimedOp
from mltop.recording.zstd import zstd
from tests.capture.synthetic import training_trace

GOOD = training_trace(steps=1, layers=1).summary(pid=7)
TRACE = os.urandom(CHUNK_BYTES + 5)


def replies(*processes, trace=None):
    files = [(index, False, msgspec.json.encode(each)) for index, each in enumerate(processes)]
    files += [(0, True, trace)] if trace else []
    parts = [(index, is_trace, *part) for index, is_trace, data in files for part in split(io.BytesIO(data))]
    pieces = (Chunk(0, serial, *part) for serial, part in enumerate(parts))
    return [Armed(0, len(processes), len(processes)), *pieces, Finished(0)]


def received(sent, spool=None):
    host = CaptureReceiver("a", spool)
    for each in sent:
        host.take(each)
    assert host.ended
    return host


def last_words(sent):
    return [each.detail for each, _ in received(sent).results()][-1]


def test_a_trace_arrives_whole_and_a_node_names_no_host_or_file(tmp_path):
    with Spool(str(tmp_path)) as spool:
        host = received(replies(replace(GOOD, host="b", trace="/etc/passwd"), trace=TRACE), spool)
        ((process, trace),) = host.results()
        assert (process, b"".join(trace), os.listdir(tmp_path)) == (replace(GOOD, host="a"), TRACE, [])


def test_a_trace_that_breaks_off_does_not_cost_the_figures(tmp_path):
    sent = replies(GOOD, trace=TRACE)
    del sent[2]
    with Spool(str(tmp_path)) as spool:
        host = received(sent, spool)
        assert [(each.state, trace) for each, trace in host.results()] == [("ok", None)]
    assert host.problems == ["traces of a are missing. What it sent is of no use: a piece is missing."]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pid": None}, "lacks its PID"),
        ({"state": "<b>", "detail": "bold"}, "the cause of its failure"),
        ({"window_s": 1e300}, "window_s is out of range"),
        ({"window_s": 0}, "is zero"),
        ({"ops": (TimedOp(name="x" * 10**5, kind="op", calls=1),)}, "name is too long"),
        ({"rank": "../x"}, "Expected `int | null`"),
    ],
)
def test_figures_that_cannot_be_drawn_are_refused(changes, words):
    assert words in last_words(replies(replace(GOOD, **changes)))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"no frame", "damaged"),
        (zstd.compress(bytes(8 * CHUNK_BYTES)), "too large"),
        (zstd.compress(b"{}") + bytes(2 * CHUNK_BYTES), "too large"),
    ],
    ids=["garbage", "bomb", "padded"],
)
def test_a_bad_piece_is_refused(data, words):
    assert words in last_words([Armed(0, 1, 1), Chunk(0, 0, 0, False, data, True)])


def test_the_bound_is_on_all_processes_of_a_host_together(monkeypatch):
    monkeypatch.setattr(receiver, "_MOST_SUMMARY_BYTES", 1.5 * len(msgspec.json.encode(GOOD)))
    assert "too many" in last_words(replies(GOOD, replace(GOOD, pid=8)))
