import os
import socket
import time

import pytest

from mltop.analysis.network.nccl.collectives import CallWindow
from mltop.collectors.nccl.inspector_formats import parse_calls, parse_means
from mltop.model.nccl import Collective, InspectorReading
from tests import needs
from tests.standin.nccl import library, recent_records, record

INTERVAL = "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
ENABLED = {"NCCL_INSPECTOR_ENABLE": 1, INTERVAL: 500}


def summary(*batches, now=None, interval_s=0.0):
    window = CallWindow()
    for batch in batches:
        calls = parse_calls("".join(batch).encode())
        window.add(InspectorReading(calls=calls, dump_interval_s=interval_s))
    return window.summarize(now or calls[-1].written_at)


async def test_a_huge_file_is_read_from_its_end_and_then_followed(node):
    rank = node.start(env=ENABLED | {"SLURM_JOBID": 77}, rank=0)
    path = rank.folder / f"nccl-inspector-77/{socket.gethostname()}-pid{rank.pid}.log"
    path.parent.mkdir()
    path.touch()
    os.truncate(path, 2**40)
    with path.open("a") as file:
        file.write("\n" + recent_records())
    watch = node.watch(rank)
    (process,) = (await watch.tick()).processes
    assert process.nccl.collectives == (
        Collective(
            name="AllReduce",
            communicator="0xa",
            ranks=16,
            nodes=2,
            calls=100,
            size_bytes=2**20,
            time_s=0.025,
            bus_bytes_per_s=12.5e9,
        ),
    )
    assert (process.collective_source, 0 < process.collective_pct < 26) == ("inspector", True)
    with path.open("a") as file:
        file.write(record(time.time(), 0.001, name="Send", peer=3))
    found = await watch.nccl(lambda found: len(found.collectives) == 2)
    assert [(each.name, each.calls) for each in found.collectives] == [("AllReduce", 100), ("Send", 1)]


async def test_the_plugins_open_prometheus_file_is_found_without_settings(node, tmp_path):
    libraries = [library(tmp_path / name) for name in ("libnccl.so.2", "libnccl-profiler-inspector.so")]
    rank = node.start(libraries=libraries, rank=0)
    rank.run("held = open('nccl_inspector_metrics_0a-1b.prom', 'w')")
    labels = '{comm_id="0x9",nranks="8",n_nodes="1",collective="AllGather",message_size="1.50MB"}'
    lines = [f"nccl_bus_bandwidth_gbs{labels} NaN", f"nccl_collective_exec_time_microseconds{labels} 250"]
    (rank.folder / "nccl_inspector_metrics_0a-1b.prom").write_text("\n".join([*lines, f"{lines[0][:-3]}12"]))
    (process,) = (await node.watch(rank).tick()).processes
    expected = Collective(name="AllGather", communicator="0x9", ranks=8, nodes=1, size_bytes=3 * 2**19, time_s=250e-6)
    assert process.nccl.collectives == (expected,)
    assert process.collective_pct is None
    assert "no call counts" in process.collective_detail


@pytest.mark.parametrize(
    ("env", "words"),
    [({}, "NCCL_PROFILER_PLUGIN set to"), ({"NCCL_INSPECTOR_ENABLE": 1}, "only at teardown"), (ENABLED, "no file")],
)
async def test_without_a_file_the_remedy_is_told(node, env, words):
    found = await node.watch(node.start(env=env)).nccl()
    assert found.collectives is None
    assert words in found.collectives_detail


def test_lines_that_make_no_sense_are_passed_over():
    good = record(100, 0.5)
    bad = [good[:-40] + "\n", good.replace("500000", "-1"), good.replace("12.5", "1e999"), '{"a":' * 9000 + "\n"]
    stats = good.replace("coll_perf", "dump_stats")
    assert len(parse_calls(b"\xff\0{" * 99 + b"\n" + "".join([*bad, stats, good]).encode())) == 1


def test_the_share_is_the_time_with_a_call_running():
    def steps(start):
        for second in range(start, start + 10):
            yield record(second + 0.2, 0.2, communicator="0xa")
            yield record(second + 0.3, 0.2, communicator="0xb")  # half of it overlaps
            yield record(second + 1, 0.1, communicator="0xc")

    assert summary(steps(100), steps(110)).share.pct == 40


def test_calls_side_by_side_never_exceed_the_whole():
    lines = [record(100 + second, 1, name="Recv", peer=peer) for second in range(5) for peer in range(8)]
    assert summary(lines).share.pct == 100


def test_rare_dumps_count_the_busiest_communicator_over_the_whole_interval():
    dumps = [[record(at, 0.1, communicator=name) for name in "ab" for _ in range(30)] for at in (100, 110)]
    assert summary(*dumps, interval_s=10).share.pct == pytest.approx(30, abs=0.2)


def test_old_calls_leave_the_window_and_a_hung_job_has_no_share():
    old, new = [record(100, 1, name="Broadcast")], [record(140, 1), record(142, 1)]
    assert [each.name for each in summary(old, new).collectives] == ["AllReduce"]
    hung = summary(old, new, now=242)
    assert (hung.share.pct, len(hung.collectives)) == (None, 1)
    assert "No collective has finished for 100 s" in hung.detail


def test_the_documented_records():
    first, second = parse_calls((needs.captures("nccl") / "inspector-docs.jsonl").read_bytes())
    assert (first.time_s, second.time_s) == (0.061974, 0.041057)
    assert first.kind == Collective(
        name="AllReduce", communicator="0x7f8c496ae9f661", ranks=8, nodes=1, size_bytes=2**34
    )
    assert second.kind == Collective(
        name="ReduceScatter", communicator="0xe62dedaa97644a", ranks=8, nodes=1, size_bytes=2**31
    )
    assert (first.bus_bytes_per_s, second.bus_bytes_per_s) == pytest.approx((485.119099e9, 366.134533e9))


def test_the_documented_prometheus_file():
    means = parse_means((needs.captures("nccl") / "inspector-docs.prom").read_bytes())
    assert [(each.name, each.communicator, each.ranks, each.nodes, each.size_bytes, each.time_s) for each in means] == [
        ("AllReduce", "DP Group 0", 4, 1, 2**32, 0.00949847),
        ("Send", "DP Group 0", 4, 1, 2**29, 0.00115487),
    ]
    assert [each.bus_bytes_per_s for each in means] == pytest.approx([678.263e9, 464.9e9])
