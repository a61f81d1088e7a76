"""Reads one rank's dump, as a pickle or as JSON, in version 2 of the format: PyTorch 2.4 and later."""

import functools
import math
import re
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from mltop.collectors.flight_dumps.plain_pickle import MOST_ITEMS, load_plain
from mltop.model.flight_recorder import Entry, RecordedGroup, RecordedOp, RecorderReading
from mltop.model.rank_ranges import MOST_RANKS
from mltop.model.readings import Frame

_LATE_S = 600  # from a timeout to its dump
_DTYPES = {
    "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "Float": "float32", "Double": "float64",
    "ComplexHalf": "complex32", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip

_T = TypeVar("_T")
_Text = Annotated[str, msgspec.Meta(max_length=4096)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Sizes = tuple[Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)], ...]


class _Frame(msgspec.Struct, frozen=True, gc=False):
    name: str
    filename: _Text
    line: int


class _Entry(msgspec.Struct, gc=False):
    record_id: _Count
    process_group: tuple[_Text, _Text]
    collective_seq_id: _Count
    p2p_seq_id: _Count
    is_p2p: bool
    profiling_name: _Text
    time_created_ns: _Count
    state: str
    retired: bool
    input_sizes: _Sizes
    output_sizes: _Sizes
    input_dtypes: tuple[_Text, ...] = ()
    output_dtypes: tuple[_Text, ...] = ()
    time_discovered_completed_ns: _Count | None = None
    timeout_ms: Annotated[int, msgspec.Meta(ge=0, le=10**13)] = 600_000
    thread_name: _Text = ""
    frames: tuple[_Frame, ...] = ()  # innermost first


class _Group(msgspec.Struct):
    name: _Text
    desc: _Text
    ranks: str


class _Version(msgspec.Struct):
    version: Annotated[str, msgspec.Meta(max_length=16)]


class _Dump(msgspec.Struct):
    pg_config: dict[str, _Group] = {}
    entries: list[_Entry] = []


class Dump(NamedTuple):
    reading: RecorderReading  # with at least one entry
    world_size: int | None
    timeout_s: float
    dated: bool  # `read_at` is known. Otherwise it is the time of the timeout.


def parse_dump(data: bytes, modified_at: float) -> Dump:
    """Raises ValueError with the reason, as a clause."""
    dump = _decode(data)
    if not (recorded := sorted(dump.entries, key=lambda each: each.record_id)):
        raise ValueError(
            "it lists no collectives. Set TORCH_FR_BUFFER_SIZE=2000, or TORCH_NCCL_TRACE_BUFFER_SIZE in PyTorch 2.7"
        )
    # gloo lists no groups, but its entries describe theirs.
    groups = {name: RecordedGroup(name, about, ()) for name, about in (each.process_group for each in recorded)}
    groups |= {each.name: RecordedGroup(each.name, each.desc, _ranks(each.ranks)) for each in dump.pg_config.values()}
    groups.pop("", None)
    world_size = max(
        (max(_ranks(text), default=-1) + 1 for text in {each.ranks for each in dump.pg_config.values()}), default=0
    )

    entries, timeout_s = _convert(recorded), recorded[-1].timeout_ms / 1e3
    last_at = entries[-1].issued_at
    timed_out_at = max(next((each.issued_at for each in entries if each.pending), last_at) + timeout_s, last_at)
    # A dump has no time of its own. But it may be the first to notice an end, and its file has one until it is copied.
    noticed = (ended / 1e9 for each in recorded if not each.retired and (ended := each.time_discovered_completed_ns))
    written_at = max(noticed, default=modified_at if last_at - 1 <= modified_at <= timed_out_at + _LATE_S else None)
    backend = "gloo" if entries[-1].op.name.startswith("gloo:") else "nccl"
    reading = RecorderReading(
        backend=backend, read_at=written_at or timed_out_at, groups=tuple(groups.values()), entries=tuple(entries)
    )
    return Dump(reading, world_size or None, timeout_s, dated=written_at is not None)


def _decode(data: bytes) -> _Dump:
    pickled = data.startswith(b"\x80")
    plain = load_plain(data) if pickled else None
    if not pickled and data.count(b",") + data.count(b"[") > MOST_ITEMS:
        raise ValueError("it holds too many items")

    def decode(form: type[_T]) -> _T:
        return msgspec.convert(plain, form) if pickled else msgspec.json.decode(data, type=form)

    try:
        if not (version := decode(_Version).version).startswith("2."):
            raise ValueError(f"its format is version {version}. mltop reads version 2, of PyTorch 2.4 and later")
        return decode(_Dump)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise ValueError(f"it is damaged, or no flight recorder's dump ({error})") from None


@functools.lru_cache(maxsize=64)
def _ranks(text: str) -> tuple[int, ...]:
    """Return the numbers in `[0, 1]`. All ranks of a job list the same few groups."""
    if text.count(",") >= MOST_RANKS or re.search(r"\d{7}", text):
        raise ValueError(f"it names a rank beyond {MOST_RANKS:,}")
    return tuple(int(each[0]) for each in re.finditer(r"\d+", text))


def _convert(recorded: list[_Entry]) -> list[Entry]:
    # The sends and receives of a batch never change their state. The entry that follows them does.
    batches = {_position(each): each for each in recorded if each.profiling_name.endswith(":coalesced")}
    # After a timeout PyTorch aborts the kernels, which makes them look completed.
    aborted_ns = min((ended for each in recorded if (ended := _overdue_end_ns(each))), default=math.inf)
    entries, describe = [], functools.cache(_describe)
    for each in recorded:
        whole = batches.get(_position(each), each) if each.is_p2p and not each.retired else each
        ended_ns = whole.time_discovered_completed_ns
        ended = whole.retired if each.profiling_name.startswith("gloo:") else whole.state == "completed"
        pending = not ended or (ended_ns or 0) >= aborted_ns
        dtypes = each.input_dtypes[:1] or each.output_dtypes[:1]
        op = describe(each.profiling_name, each.input_sizes, each.output_sizes, dtypes, each.frames, each.thread_name)
        number = each.p2p_seq_id if each.is_p2p else each.collective_seq_id
        ended_at = ended_ns / 1e9 if ended_ns and not pending else None
        issued_at = each.time_created_ns / 1e9
        entries.append(
            Entry(each.record_id, each.process_group[0], number, each.is_p2p, op, issued_at, pending, ended_at)
        )
    return entries


def _position(entry: _Entry) -> tuple[object, int, int]:
    return entry.process_group, entry.collective_seq_id, entry.p2p_seq_id


def _overdue_end_ns(entry: _Entry) -> int | None:
    ended_ns = entry.time_discovered_completed_ns
    return ended_ns if ended_ns and 0 < entry.timeout_ms * 10**6 <= ended_ns - entry.time_created_ns else None


def _describe(
    name: str, inputs: _Sizes, outputs: _Sizes, dtypes: tuple[str, ...], frames: tuple[_Frame, ...], thread: str
) -> RecordedOp:
    if any("::" in each.name[:4096] for each in frames):  # TORCH_FR_CPP_STACK adds native frames
        frames = tuple(each for each in frames if each.filename.endswith((".py", ">")))
    stack = tuple(Frame(each.name[:4096], each.filename, each.line) for each in reversed(frames))
    put_in, put_out = (min(sum(map(math.prod, sizes)), 2**63 - 1) for sizes in (inputs, outputs))
    return RecordedOp(
        name, put_in, put_out, _DTYPES.get(dtypes[0], dtypes[0].lower()) if dtypes else None, stack, thread
    )
