"""Parses the JSON and Prometheus files of NCCL's Inspector plugin. Invalid lines are skipped."""

import re
from collections import defaultdict
from itertools import islice
from typing import Annotated, Any

import msgspec

from mltop.collectors.prometheus_text import parse_samples
from mltop.collectors.sysfs import parse_int
from mltop.model.nccl import Call, Collective

_NAME_LIMIT = 80
_MAX_SERIES = 1024
_GBS = 1e9  # the plugin's `gbs` are bytes, not bits

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e17)]
_Name = Annotated[str, msgspec.Meta(max_length=_NAME_LIMIT)]


class _Header(msgspec.Struct, gc=False):
    id: _Name | None = None
    comm_name: str = ""
    rank: _Count | None = None
    n_ranks: _Count | None = None
    nnodes: _Count | None = None


class _Metadata(msgspec.Struct, gc=False):
    dump_timestamp_us: _Count


class _Collective(msgspec.Struct, gc=False, rename=lambda field: "coll" if field == "name" else f"coll_{field}"):
    name: _Name
    msg_size_bytes: _Count
    exec_time_us: _Figure
    busbw_gbs: _Figure


class _PointToPoint(msgspec.Struct, gc=False, rename=lambda field: "p2p" if field == "name" else f"p2p_{field}"):
    name: _Name
    msg_size_bytes: _Count
    exec_time_us: _Figure
    busbw_gbs: _Figure
    peer: int | None = None


class _Line(msgspec.Struct, gc=False):
    header: _Header
    metadata: _Metadata
    coll_perf: _Collective | None = None
    p2p_perf: _PointToPoint | None = None


_DECODER = msgspec.json.Decoder(_Line)
_SERIES = re.compile(
    r"^nccl_(?:(?:p2p_)?bus_bandwidth_gbs|(?:collective|p2p)_exec_time_microseconds)\{.{1,2048}\n", re.M
)
_SIZE = re.compile(r"(\d{1,9}(?:\.\d+)?)(?:-\d+)?([KMGT]?)B", re.ASCII)


def parse_calls(lines: bytes) -> tuple[Call, ...]:
    calls = []
    for text in re.findall(rb"\{.{100,}", lines):
        try:
            line = _DECODER.decode(text)
        except (ValueError, msgspec.DecodeError, RecursionError):
            continue
        if call := line.coll_perf or line.p2p_perf:
            header = line.header
            # Sends and receives of one group run side by side.
            lane = header.id, header.rank, line.p2p_perf and (call.name, line.p2p_perf.peer)
            kind = Collective(
                name=call.name,
                communicator=_communicator(header.comm_name, header.id),
                ranks=header.n_ranks,
                nodes=header.nnodes,
                size_bytes=call.msg_size_bytes,
            )
            written_at, time_s = line.metadata.dump_timestamp_us / 1e6, call.exec_time_us / 1e6
            calls.append(Call(written_at, time_s, kind, call.busbw_gbs * _GBS, lane))
    return tuple(calls)


def parse_means(content: bytes) -> list[Collective]:
    figures: defaultdict[tuple[tuple[str, str], ...], dict[str, Any]] = defaultdict(dict)
    lines = islice(_SERIES.finditer(content.decode(errors="replace")), _MAX_SERIES)
    for sample in parse_samples(line[0] for line in lines):
        if 0 <= sample.value < 1e17:
            timed = sample.name.endswith("microseconds")
            figure = {"time_s": round(sample.value / 1e6, 9)} if timed else {"bus_bytes_per_s": sample.value * _GBS}
            figures[tuple(sorted(sample.labels.items()))] |= figure
    described = ((dict(labels), values) for labels, values in figures.items())
    return [
        Collective(
            name=name[:_NAME_LIMIT],
            communicator=_communicator(labels.get("comm_name", ""), labels.get("comm_id")),
            ranks=parse_int(labels.get("nranks", "")[:9]),
            nodes=parse_int(labels.get("n_nodes", "")[:9]),
            size_bytes=_size_bytes(labels.get("message_size", "")),
            **values,
        )
        for labels, values in described
        if (name := labels.get("collective") or labels.get("p2p_operation"))
    ]


def _communicator(name: str, identity: str | None) -> str | None:
    return ((identity or "") if name in ("", "unknown") else name)[:_NAME_LIMIT] or None


def _size_bytes(label: str) -> int | None:
    """Return the bytes in a range such as `4-5GB`, or in earlier releases' `4.00GB`. Both use powers of 1,024."""
    size = _SIZE.fullmatch(label)
    return round(float(size[1]) * 1024 ** " KMGT".index(size[2] or " ")) if size else None
