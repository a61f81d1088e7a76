"""A job chooses its libraries and all of its memory."""

import contextlib
import os
import struct

from hypothesis import given
from hypothesis import strategies as st

from mltop.collectors.interpreter.flight_recorder import libraries
from mltop.collectors.interpreter.flight_recorder.containers import Copy, map_items, unordered_map_items
from mltop.collectors.interpreter.flight_recorder.entries import EntryDecoder
from mltop.collectors.interpreter.flight_recorder.layout import table
from mltop.collectors.interpreter.flight_recorder.ring import RecorderOff, Ring
from mltop.collectors.interpreter.memory import Memory, Unreadable
from mltop.collectors.job_files import JobFile

GLOO = b"_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance"
NCCL = b"_ZZN4c10d14FlightRecorderIN2at4cuda9CUDAEventEE3getEvE8instance"
_WORDS = st.sampled_from([0, 0, 1, 4, 8, 2**31, 2**63, 2**64 - 1, 17 * 10**17]) | st.integers(0, 256).map(
    lambda n: 8 * n
)


def library(padding=0):
    """Returns an ELF file with a table of symbols, in which the recorders lie at 16 and 32."""
    names = b"\0".join([b"", b"x" * padding, b"_ZGV" + GLOO[2:], GLOO, NCCL, b""])
    symbols = b"".join(
        struct.pack("<I4xQ8x", names.index(b"\0" + name) + 1, at) for name, at in ((GLOO, 16), (NCCL, 32))
    )
    sections = struct.pack("<4xI16xQQI20x", 2, 192, 48, 1) + struct.pack("<4xI16xQQI20x", 3, 240, len(names), 0)
    return struct.pack("<6s34xQ12xH2x", b"\x7fELF\x02\x01", 64, 2) + sections + symbols + names


def search(folder, content):
    (path := folder / "libtorch_cpu.so").write_bytes(content)
    with path.open("rb") as file:
        return libraries.search_library(JobFile(file.fileno(), os.fstat(file.fileno())))


@given(st.integers(0, 200))
def test_a_name_is_found_across_two_chunks(folder, before_the_edge):
    assert search(folder, library(libraries._CHUNK_BYTES - before_the_edge)) == {"gloo": 16, "nccl": 32}


@given(st.dictionaries(st.integers(0, 29), _WORDS, max_size=4), st.integers(0, 1000))
def test_a_damaged_library_raises_nothing(folder, words, length):
    content = bytearray(library())
    for index, word in words.items():
        struct.pack_into("<Q", content, 8 * index, word)
    assert set(search(folder, content[:length]) or ()) <= {"gloo", "nccl"}


@given(st.lists(_WORDS, min_size=8, max_size=64))
def test_any_memory_is_refused_or_read_to_an_end(folder, words):
    """A file stands in for the memory, so that small numbers are addresses, and lead in circles."""
    (path := folder / "memory").write_bytes(data := struct.pack(f"<{len(words)}Q", *words) * 64)
    with contextlib.closing(memory := Memory(os.getpid())), path.open("rb") as file:
        os.dup2(file.fileno(), memory._descriptor)
        decoder = EntryDecoder(memory, table().layouts[-1])
        for read in (
            lambda: Ring.fitting(memory, 0, "gloo", cuda_events=False),
            lambda: decoder.state(Copy(0, data)),
            lambda: decoder.entry(Copy(0, data)),
            lambda: decoder._op(Copy(0, data)),
            lambda: list(map_items(memory, 0, 80)),
            lambda: list(unordered_map_items(memory, 0, 40)),
        ):
            memory.allow(10**6)
            with contextlib.suppress(Unreadable, RecorderOff):
                read()
            assert memory._allowance > 0
