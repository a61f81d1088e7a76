"""NCCL's log, its conf file, Inspector's records and RAS reports."""

import contextlib
import json
import os

from hypothesis import given
from hypothesis import strategies as st

from mltop.collectors.job_files import JobFile
from mltop.collectors.nccl.inspector_formats import parse_calls, parse_means
from mltop.collectors.nccl.log import MAX_WARNINGS, DebugLog
from mltop.collectors.nccl.ras_report import parse_report
from mltop.collectors.nccl.settings import parse_conf
from mltop.collectors.nccl.tail import ReadLimits, Tail
from mltop.model.codec import encode
from mltop.model.readings import SourceError
from tests.properties.generators import altered, costly, damaged, pieces

MESSAGES = [
    "NCCL INFO Bootstrap: Using eth0:10.0.0.1<0>",
    "NCCL INFO NCCL version 2.27.3+cuda12.9",
    "NCCL INFO Using network IB",
    "NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0>",
    "NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA",
    "NCCL INFO comm 0x1 rank 0 nRanks 16 nNodes 2 localRanks 8",
    "NCCL INFO NCCL_ALGO set by environment to Ring.",
    *(f"net_ib.cc:{line} NCCL WARN error {line}" for line in range(7)),
]
OWN = "n1:7:9 [0] "
MEAN = b'nccl_bus_bandwidth_gbs{collective="AllReduce",nranks="8",message_size="4-5GB"} 12.5\n'
logs = st.lists(st.sampled_from(MESSAGES), max_size=12)


def learnt(*batches):
    log = DebugLog(7, ["n1.lab"], 0)
    for batch in batches:
        log.parse(batch)
    return log.facts, log.settings


def lines(messages, prefix=OWN, end="\n"):
    return "".join(f"{prefix}{each}{end}" for each in messages).encode()


def call(size, time_us):
    figures = {"coll": "AllReduce", "coll_msg_size_bytes": size, "coll_exec_time_us": time_us, "coll_busbw_gbs": 2.5}
    return {
        "header": {"id": "0x1", "rank": 0, "n_ranks": 8},
        "metadata": {"dump_timestamp_us": 1},
        "coll_perf": figures,
    }


def report(present, missing):
    def ranks(numbers):
        return [
            {"rank": each, "host": "n1", "nvml_dev": 0, "status": {}, "collective_counts": {"A": 1}} for each in numbers
        ]

    members = {"size": len(present) + len(missing), "ranks": ranks(present), "missing_ranks": ranks(missing)}
    return {"nccl_version": "2.29.2", "communicators": [{"hash": "a", "secondary_hash": "b"} | members]}


@given(
    logs, logs, logs, st.sampled_from(["n1:77:9 [0] ", "xn1:7:9 [0] ", "n2:7:9 [0] "]), st.sampled_from(["\n", "\r\n"])
)
def test_a_log_says_the_same_in_any_steps_and_among_the_lines_of_others(first, second, others, other, end):
    foreign = lines(others, other)
    assert learnt(lines(first, end=end) + foreign, foreign + lines(second, end=end)) == learnt(lines(first + second))


@given(st.lists(st.sampled_from(["mlx5_0:1", "mlx5_10:2", "rocep4s0.1:1"]), unique=True), st.sampled_from(["", ":1"]))
def test_the_ports_in_a_log_are_those_it_lists(ports, more):
    listed = " ".join(f"[{at}]{port}{more}/IB" for at, port in enumerate(ports))
    facts, _ = learnt(lines([f"NCCL INFO NET/IB : Using {listed} [RO]; OOB ib0:1/x"]))
    assert facts.rdma_ports == tuple(ports)


@given(damaged(lines(MESSAGES)))
def test_a_damaged_log_gives_facts_that_can_be_sent(content):
    facts, _ = learnt(content)
    encode(facts)  # raises on text that is not valid Unicode
    assert facts is None or len(facts.warnings) <= MAX_WARNINGS


@costly
@given(st.lists(pieces("a", "bc", "\n", most=6), max_size=6))
def test_a_growing_file_is_followed_in_whole_lines_without_loss(folder, writes):
    tail, followed = Tail(ReadLimits(64, 2**20, 2**20), 0), b""
    with (folder / "log").open("wb", buffering=0) as file:
        for text in writes:
            file.write(text.encode())
            followed += tail.read(JobFile(file.fileno(), os.fstat(file.fileno())))[0]
    whole = "".join(writes).encode()
    assert followed == whole[: whole.rfind(b"\n") + 1]


@given(
    st.lists(st.tuples(st.sampled_from(["NCCL_ALGO", "NCCL_NET", "OTHER"]), pieces(*"a1=,^", most=4)), max_size=5),
    st.sampled_from(["{}={}\r", "export {}={}", "{} = {}", '{}="{}"', "{}={} # why", "\ufeff{}={}"]),
)
def test_a_conf_file_is_read_as_nccl_does_and_each_surprise_is_told(entries, surprising):
    values, _ = parse_conf("# ours\n\n".join(f"{name}={value}\n" for name, value in entries).encode())
    assert values == {name: value for name, value in reversed(entries) if name != "OTHER"}
    _, faults = parse_conf("\n".join(surprising.format(*each) for each in entries).encode())
    assert bool(faults) == bool(values)


@given(
    st.lists(st.tuples(st.integers(0, 2**40), st.integers(0, 10**9)), max_size=4),
    damaged(json.dumps(call(1, 1)).encode()),
)
def test_inspectors_records_survive_a_damaged_one_before_them(calls, broken):
    found = parse_calls(b"\n".join([broken, *(json.dumps(call(*each)).encode() for each in calls)]))
    assert [(each.kind.size_bytes, round(each.time_s * 1e6)) for each in found[len(found) - len(calls) :]] == calls


@given(altered(call(1, 1)), damaged(MEAN))
def test_inspector_never_gives_a_negative_or_endless_figure(record, mean):
    found = [
        (each.time_s, each.kind.size_bytes, each.bus_bytes_per_s) for each in parse_calls(json.dumps(record).encode())
    ]
    found += [(each.time_s, each.size_bytes, each.bus_bytes_per_s) for each in parse_means(mean)]
    assert all(0 <= (figure or 0) < 1e30 for figures in found for figure in figures)


@given(st.permutations(range(6)), st.integers(0, 6), st.booleans())
def test_a_ras_report_lists_each_rank_once_and_in_order_even_without_its_comma(ranks, count, comma):
    text = json.dumps(report(ranks[:count], ranks[count:]))
    (found,) = parse_report((text if comma else text.replace('"nvml_dev": 0,', '"nvml_dev": 0')).encode()).communicators
    assert [(each.rank, each.state) for each in found.ranks] == [
        (r, "ok" if r in ranks[:count] else "missing") for r in range(6)
    ]


@given(altered(report([0], [1])).map(encode) | damaged(encode(report([0], [1]))))
def test_a_damaged_ras_report_is_read_or_a_failed_source(reply):
    with contextlib.suppress(SourceError):
        encode(parse_report(reply))
