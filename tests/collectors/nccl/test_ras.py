"""Against simulated RAS ports on loopback, with the waits shortened."""

import asyncio
import os
import socket

import pytest

from mltop.collectors.nccl import ras, ras_rate_limit
from tests import needs
from tests.running import free_port
from tests.standin.nccl import RDMA_START, communicator, info, library, report

QUERY = ["CLIENT PROTOCOL 2", "SET FORMAT json", "STATUS"]


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(ras_rate_limit, "FOLDER", str(tmp_path))
    monkeypatch.setattr(ras, "SETTLE_S", 0)


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(ras, "QUERY_INTERVAL_S", 0.05)


@pytest.fixture
def serve(node):
    def start(*arguments, port=None, env=None, **fields):
        port = port or free_port()
        fields = {"age_s": 600, "job": f"job-{port}", "rank": 0, "world_size": 2} | fields
        rank = node.start(
            "--port", port, *arguments, env={"NCCL_RAS_ADDR": f"localhost:{port}"} | (env or {}), **fields
        )
        rank.reply(report(communicator([rank.pid, 7], [10, 10])))
        return rank

    return start


async def test_nothing_is_sent_unless_asked_for(node, serve):
    rank = serve()
    snapshot = await node.watch(rank).tick()
    assert (snapshot.jobs[0].ras, snapshot.source("nccl_ras"), rank.heard) == (None, None, [])


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_a_job_is_asked_once_for_json_whoever_watches(node, serve, address):
    if address == "::1" and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("needs IPv6")
    port = free_port()
    ranks = [serve("--address", address, port=port, rank=number) for number in range(2)]
    for rank in ranks:
        rank.reply(report(communicator([each.pid for each in ranks], [10, 9])))
    watch = node.watch(*ranks, ras=True)
    (only,) = (await watch.ras()).communicators
    assert [(each.pid, each.behind, each.lagging) for each in only.ranks] == [
        (ranks[0].pid, 0, False),
        (ranks[1].pid, 1, False),
    ]
    assert (await watch.tick()).source("nccl_ras").state == "ok"
    watch.close()
    again = await node.watch(*ranks, ras=True).ras(lambda found: "less than 15 s ago" in found.detail)
    assert (again.state, ranks[0].heard + ranks[1].heard) == ("pending", QUERY)


async def test_watchers_that_start_together_ask_once(node, serve):
    rank = serve()
    watches = [node.watch(rank, ras=True) for _ in range(4)]
    await asyncio.gather(*(each.ras(lambda found: "Waiting" not in (found.detail or "")) for each in watches))
    assert rank.heard == QUERY


async def test_a_rank_is_named_once_it_stays_behind(node, serve, often):
    rank = serve()
    rank.reply(report(communicator([rank.pid, 7, 8], [10, 3, 0], missing=[2])))
    watch = node.watch(rank, ras=True)
    (only,) = (await watch.ras(lambda found: any(each.lagging_count for each in found.communicators))).communicators
    assert [(each.state, each.behind, each.lagging) for each in only.ranks] == [
        ("ok", 0, False),
        ("ok", 7, True),
        ("missing", None, False),
    ]
    assert rank.heard.count("STATUS") >= 2


@pytest.mark.parametrize(
    ("options", "state", "words"),
    [
        ({"text": "NCCL version 2.28.9+cuda12.9"}, "unavailable", "runs NCCL 2.28.9"),
        ({"text": ""}, "unavailable", "version is unknown"),
        ({"age_s": 0}, "pending", "first 60 s"),
        ({"env": {"NCCL_RAS_ENABLE": 0}}, "unavailable", "NCCL_RAS_ENABLE"),
        ({"env": {"NCCL_RAS_ADDR": "nonsense"}}, "unavailable", "does not listen"),
        ({"rank": 8, "env": {"LOCAL_RANK": 0}}, "unavailable", "host of rank 0"),
    ],
)
async def test_a_job_is_left_alone_where_a_query_is_not_safe(node, serve, tmp_path, options, state, words):
    options = dict(options)
    if "text" in options:
        options["libraries"] = [library(tmp_path / "libnccl.so.2", options.pop("text"))]
    rank = serve(**options)
    found = await node.watch(rank, ras=True).ras(lambda found: words in found.detail)
    assert (found.state, rank.heard) == (state, [])


async def test_another_rank_beside_rank_0_stands_for_the_job(node, serve):
    assert (await node.watch(serve(rank=1, env={"LOCAL_RANK": 1}), ras=True).ras()).state == "ok"


async def test_a_job_is_left_alone_while_its_log_shows_set_up(node, serve, tmp_path):
    rank = serve(env={"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": tmp_path / "log"})
    (tmp_path / "log").write_text(info(rank.pid, *RDMA_START[:-1]))
    await node.watch(rank, ras=True).ras(lambda found: "sets up communicators" in found.detail)
    assert rank.heard == []


async def test_a_job_is_left_alone_while_it_opens_listening_sockets(node, serve, monkeypatch):
    rank, look = serve(), ras.listeners
    monkeypatch.setattr(
        ras, "listeners", lambda pids: rank.run("loaded.append(socket.create_server(('127.0.0.1', 0)))") or look(pids)
    )
    await node.watch(rank, ras=True).ras(lambda found: "sets up communicators" in found.detail)
    assert rank.heard == []


async def test_settings_cannot_lead_to_a_port_of_another_program(node, serve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        rank = serve(env={"NCCL_RAS_ADDR": f"127.0.0.1:{other.getsockname()[1]}"})
        assert "does not listen" in (await node.watch(rank, ras=True).ras()).detail
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


async def test_the_host_in_the_settings_is_not_used(node, serve):
    port = free_port()
    rank = serve(port=port, env={"NCCL_RAS_ADDR": f"127.0.0.9:{port}"})
    assert (await node.watch(rank, ras=True).ras()).state == "ok"


async def test_another_job_on_the_same_port_hears_nothing(node, serve, often, monkeypatch):
    monkeypatch.setattr(ras, "BACK_OFF_S", 0.05)
    port = free_port()
    ours, other = serve(port=port), serve(port=port, job="another")
    await node.watch(ours, ras=True).ras(lambda found: found.state == "ok" and ours.heard.count("STATUS") >= 6)
    assert other.heard == []


async def test_a_job_in_another_network_namespace_gets_a_reason(node):
    needs.namespaces()
    rank = node.start(prefix=["unshare", "--net"], age_s=600, job="job")
    assert "another network namespace" in (await node.watch(rank, ras=True).ras()).detail


@pytest.mark.parametrize(
    ("fault", "limits", "state", "words"),
    [
        ("silent", {"REPLY_S": 0.2}, "stalled", "No whole reply"),
        ("deaf", {"CONNECT_S": 0.2}, "stalled", "No rank took"),
        ("endless", {}, "failed", "64 MiB"),
        ("text-only", {}, "failed", "none was asked for"),
    ],
)
async def test_a_faulty_service_costs_only_its_source(node, serve, monkeypatch, fault, limits, state, words):
    for name, value in limits.items():
        monkeypatch.setattr(ras, name, value)
    rank = serve("--fault", fault)
    watch = node.watch(rank, ras=True)
    assert words in (await watch.ras()).detail
    snapshot = await watch.tick()
    assert [each.state for each in snapshot.sources] == ["ok", state]
    assert snapshot.processes[0].nccl.version == "2.29.7"
    assert fault != "text-only" or "STATUS" not in rank.heard


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (report(communicator([6, 7], [1, 1]))[:-30], "cut short"),
        (b"", "cut short"),
        (b"\xff\x00" * 99, "not a JSON status report"),
        (report(communicator([6, 7], [1, 1])), "none of this job's PIDs"),
    ],
    ids=["truncated", "empty", "binary", "foreign"],
)
async def test_a_bad_reply_gives_no_figures(node, serve, reply, words):
    rank = serve()
    rank.reply(reply)
    found = await node.watch(rank, ras=True).ras()
    assert (found.state, found.communicators, words in found.detail) == ("failed", (), True)


async def test_a_reply_from_an_old_release_is_the_last(node, serve, often, monkeypatch):
    monkeypatch.setattr(ras, "BACK_OFF_S", 0.05)
    rank = serve()
    rank.reply(report(communicator([rank.pid], [1]), version="2.28.9"))
    await node.watch(rank, ras=True).ras(lambda found: "Not asked again" in (found.detail or ""))
    assert rank.heard == QUERY
