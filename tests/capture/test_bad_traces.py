"""What is no whole trace gets a message that is true of it."""

import contextlib
import copy
import gzip
import json
import os
import random

import msgspec
import pytest

from mltop.analysis.capture.summary import merge_captures
from mltop.feeds.capture.local import read_file
from mltop.model.spans import TraceError
from tests.capture.synthetic import SyntheticTrace, summary_of, training_trace
from tests.capture.xspace import jax_space

FOREIGN = "is not a trace from PyTorch's profiler"
OPENING = b'{"deviceProperties": [], "traceEvents": ['
ODD_VALUES = [None, True, -1, 0, 1.5, 2**62 // 1000 - 1, 2**63, 10**30, 1e308, "", "x", [], [[]], [[0, "a"]], {"a": 1}]


def small_trace():
    trace = SyntheticTrace(100.25, rank=1)
    trace.kernel('caf\u00e9 "}"', 20, 5.5, trace.launch(trace.op("aten::mm", 0, 10, (2, 3), (3, 4)), 1))
    trace.op("aten::convolution", 30, 5, (1, 2, 5), (3, 2, 2), "", "[1]", "[0]", "[1]", "False", "[0]", "1")
    return trace


def refusal(content):
    with pytest.raises(TraceError) as raised:
        summary_of(content)
    return str(raised.value)


def read_or_refuse(content):
    with contextlib.suppress(TraceError):
        summary = summary_of(content)
        msgspec.json.encode(merge_captures([summary, summary]))
        for device in summary.devices:
            assert min(device.compute_s, device.nccl_s, device.copy_s, device.idle_s) >= 0


@pytest.mark.parametrize("content", [b"", b" \n", gzip.compress(b"", mtime=0)])
def test_an_empty_file(content):
    assert refusal(content) == "is empty."


@pytest.mark.parametrize(
    ("content", "recognizable_from"),
    [(small_trace().encode(), 1), (gzip.compress(small_trace().encode(), mtime=0), 2), (jax_space(), 4)],
    ids=["plain", "gzip", "xplane"],
)
def test_a_trace_that_ends_at_any_byte(content, recognizable_from):
    ends = range(recognizable_from, len(content))
    assert [end for end in ends if not refusal(content[:end]).startswith("is truncated")] == []


@pytest.mark.slow
def test_a_long_trace_that_is_truncated_or_damaged_far_from_its_start():
    content = training_trace(steps=8).encode()
    assert refusal(content[:-30_000]).startswith("is truncated")
    place = content.index(b'"ts"', 300_000)
    assert refusal(content[:place] + b"\0" + content[place:]) == "is damaged: part of it is not valid JSON."
    for more in (b"{}", content * 30):
        assert refusal(content + more) == "is damaged: something follows its end."


@pytest.mark.parametrize("ending", [b'"a\\"b', b'"a\\\\', b'"\\u00', b'"\\ud83d', b"tru", b"-", b"1.5e+", b"[1,\n "])
def test_a_trace_that_ends_within_a_value_is_truncated(ending):
    assert refusal(OPENING + b'{"name": ' + ending).startswith("is truncated")


@pytest.mark.parametrize("ending", [b'1 "a\\\\"', b'"\\ud83d"}]}', b"tru}]}", b"1},]}"])
def test_a_fault_near_the_end_is_damage(ending):
    assert refusal(OPENING + b'{"name": ' + ending) == "is damaged: part of it is not valid JSON."


def test_a_gzip_file_with_a_wrong_checksum():
    assert refusal(gzip.compress(small_trace().encode())[:-8] + bytes(8)) == "is damaged: it cannot be unpacked."


@pytest.mark.parametrize(
    "content",
    [
        b"{}",
        b"[1, 2]",
        b"{not JSON",
        b'{"name": "mltop"}\n{"name": "mltop"}\n',
        b'{"traceEvents": 3}',
        b'{"traceEvents": [1]}',
        b'{"inner": {"traceEvents": []}}',
        b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 2}]}',
        b"step,loss\n1,0.5\n",
        random.Random(0).randbytes(5000),
        gzip.compress(bytes(5000), mtime=0),
        b'{"a":' * 200_000,
    ],
    ids=range(12),
)
def test_a_foreign_file(content):
    assert refusal(content).startswith(FOREIGN)


def test_deep_nesting_in_an_event():
    assert "not as PyTorch writes it" in refusal(OPENING + b'{"deep":' + b"[" * 200_000)


def test_a_folder_and_a_missing_file(tmp_path):
    assert read_file(tmp_path).detail == "It cannot be read: Is a directory."
    assert read_file(tmp_path / "none").detail == "It cannot be read: No such file or directory."


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("content", [small_trace().encode(), jax_space()], ids=["kineto", "xplane"])
def test_a_pipe_is_read_like_a_file(tmp_path, content, pack):
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb") as pipe:
        pipe.write(pack(content))
        pipe.close()
        (path := tmp_path / "pipe").symlink_to(f"/dev/fd/{reader}")
        assert read_file(path) == summary_of(content, trace=str(path))


@pytest.mark.parametrize(("key", "value"), [("ts", "1"), ("ts", 10**30), ("dur", None), ("name", ["aten::mm"])])
def test_an_event_without_a_time_or_a_name_is_named(key, value):
    trace = small_trace()
    trace.events[1][key] = value
    assert refusal(trace.encode()) == "is damaged: event 2 is not as PyTorch writes it."


def places(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(inner, (*path, key))


@pytest.mark.slow
def test_any_value_in_any_field():
    document = small_trace().document()
    for *path, key in places(document):
        holder = changed = copy.deepcopy(document)
        for step in path:
            holder = holder[step]
        for holder[key] in ODD_VALUES:
            read_or_refuse(json.dumps(changed).encode())


@pytest.mark.parametrize("content", [small_trace().encode(), jax_space()], ids=["kineto", "xplane"])
def test_random_damage(content):
    chance = random.Random(0)
    for _ in range(1000):
        damaged = bytearray(content)
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(len(damaged))
            damaged[place : place + chance.choice((0, 1, 1, 1, 9))] = [
                chance.choice([chance.randrange(256), *b'09e-"'])
            ]
        read_or_refuse(bytes(damaged))


def test_a_gzip_bomb():
    member = gzip.compress(b'{"ph": "i", "padding": "%b"},' % (b"x" * 10**5) * 10)
    assert refusal(gzip.compress(OPENING) + member * 5000).startswith("unpacks to over 200 times its size")


@pytest.mark.slow
def test_an_endless_event():
    assert refusal(OPENING + b'{"name": "' + b"x" * 17 * 10**6) == "is damaged: it has an event of more than 16 MB."


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("collectors.traces.reader.LARGEST_BYTES", 1000, "holds more than"),
        ("analysis.capture.timeline.MAX_SPANS", 4, "has more than 4 events"),
        ("analysis.capture.timeline.MAX_NAMES", 3, "has more than 3 different names"),
    ],
)
def test_the_limits_on_size(monkeypatch, limit, value, message):
    monkeypatch.setattr(f"mltop.{limit}", value)
    assert refusal(small_trace().encode()).startswith(message)


def test_kernels_that_add_up_to_centuries():
    trace = SyntheticTrace()
    launch = trace.launch(trace.op("aten::mm", 0, 10), 1)
    for _ in range(3):
        trace.kernel("gemm", 0, 4 * 10**15, launch)
    assert refusal(trace.encode()) == "is damaged: its events last for centuries."


def test_a_long_name_is_cut():
    trace = SyntheticTrace()
    trace.kernel("k" * 5000, 0, 1)
    assert trace.summary().kernels[0].name == "k" * 4096
