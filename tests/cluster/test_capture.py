"""`mltop capture` of a real PyTorch job on two nodes, through ssh and through Slurm."""

import asyncio
import contextlib
import gzip
import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

from mltop.feeds.cluster import protocol
from mltop.feeds.cluster.feed import ClusterFeed
from mltop.feeds.cluster.protocol import Armed, Finished, Hello, Ready, Start
from mltop.feeds.cluster.transports import SSH, Transport
from mltop.model import capture as model
from tests.cluster.machines import OTHER_USER, UID, USER
from tests.running import MLTOP, Programs, eventually, run, timestamp
from tests.steering import capture

pytestmark = pytest.mark.live

RANK = """
import os, time, torch, torch.distributed as dist
torch.set_num_threads(1)
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
while True:
    dist.all_reduce(torch.ones(64, 64) @ torch.ones(64, 64))
    with open(f"steps{rank}", "a") as steps:
        steps.write("p" if torch.autograd._profiler_enabled() else ".")
    time.sleep(0.01)
"""
# It passes for an ML process by the name of a file that it has mapped. A signal that it gets stays pending.
BYSTANDER = """
import mmap, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
held = mmap.mmap(os.open("libtorch_python.so", os.O_RDONLY), 0, access=mmap.ACCESS_READ)
print(flush=True)
input()
print(len(signal.sigpending()))
"""
# A host with a file of its name says what is in that, before and after it is told to arm.
GATE = """#!/bin/sh
[ -e "$1.before" ] || exec ssh "$@"
cat "$1.before"; grep -q '"Arm"'; cat "$1.after"; exec cat >/dev/null
"""


class Job:
    def __init__(self, nodes, slurm):
        self._nodes, self._home = nodes, nodes.home
        (self._home / "rank.py").write_text(RANK)
        (spool := self._home / "spool").mkdir()
        spool.chmod(0o777)
        script = f"TMPDIR={spool} GLOO_SOCKET_IFNAME=eth0 srun --job-name=train mltop run -- {sys.executable} rank.py"
        self.id = slurm.start(script, "--nodes=2", "--ntasks-per-node=1")
        eventually(lambda: all(self.steps()), timeout_s=120)

    def steps(self):
        """For each rank, a letter a step: `p` where it was profiled."""
        return [path.read_text() if path.exists() else "" for path in (self._home / f"steps{n}" for n in (0, 1))]

    def target(self, way):
        return {"ssh": ("--hosts", "node[1-2]"), "slurm": ("--slurm", self.id)}[way]

    def files(self):
        sockets = (each for each in Path("/dev/shm").glob("mltop-*") if _owner(each) == UID)
        return [*sockets, *self._home.glob("spool/mltop-*"), *self._home.glob(".mltop-*")]


def _owner(path):
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_uid


@pytest.fixture(scope="module")
def running(nodes, slurm):
    return Job(nodes, slurm)


@pytest.fixture
def job(running, nodes, slurm):
    """Each test must leave it training, without a profiler, and leave no process or file."""
    before = {machine: machine.processes().keys() for machine in nodes.all}
    yield running
    eventually(lambda: all(machine.processes().keys() <= before[machine] for machine in nodes.all))
    taken = list(map(len, running.steps()))
    eventually(lambda: all(steps[since:].endswith("..") for steps, since in zip(running.steps(), taken, strict=True)))
    eventually(lambda: not running.files() and "mltop" not in slurm.steps(running.id))


def feed_through_ssh(nodes):
    transport = Transport([*nodes["node1"].prefix(), *SSH], MLTOP)
    start = Start(interval_s=0.2, stacks=False)
    return ClusterFeed(["node1", "node2"], transport, start, interactive=False, summaries=False, covers_all_hosts=False)


@pytest.mark.parametrize("way", ["ssh", "slurm"])
def test_all_ranks_are_captured_over_one_interval_and_their_traces_come_home(job, nodes, way):
    options = "--duration", 1, "-o", f"{way}.json.gz"
    result = capture(*job.target(way), *options, prefix=nodes["node1"].prefix())
    ranks = result["processes"]
    assert [(each["host"], each["rank"], each["trace"]) for each in ranks] == [
        ("node1", 0, f"{way}.rank0.json.gz"),
        ("node2", 1, f"{way}.rank1.json.gz"),
    ]
    first, last = sorted(map(timestamp, ranks))
    assert last < first + min(each["window_s"] for each in ranks)
    calls = [op["calls"] for each in (result, *ranks) for op in each["ops"] if op["name"] == "aten::mm"]
    assert calls[0] == calls[1] + calls[2]
    for each, count in zip(ranks, calls[1:], strict=True):
        events = json.loads(gzip.decompress((nodes.home / each["trace"]).read_bytes()))["traceEvents"]
        assert sum(event.get("name") == "aten::mm" for event in events) == count


def test_bad_hosts_and_bystanders_get_a_line_and_no_signal(job, nodes):
    hello = Hello(protocol.PROTOCOL, "0.1.0")
    scripts = {
        "older": ([Hello(protocol.PROTOCOL - 1, "0.0.9"), Ready()], []),
        "lying": ([hello, Ready()], [Armed(0, 1, 1), Finished(0)]),
        "rude": ([hello, Ready()], [Finished(0, "failed", "\x1b]0;title\x07" + "!" * 10**6)]),
    }
    for host, parts in scripts.items():
        for ending, messages in zip(("before", "after"), parts, strict=True):
            (nodes.home / f"{host}.{ending}").write_bytes(b"".join(map(protocol.to_hub, messages)))
    (gate := nodes.home / "gate").write_text(GATE)
    gate.chmod(0o755)
    (nodes.home / "libtorch_python.so").write_text("a framework")
    with Programs() as programs:
        bystanders = [
            programs.ready(*nodes["node2"].prefix(user), *through, sys.executable, "-c", BYSTANDER)
            for user, through in ((USER, ()), (OTHER_USER, (MLTOP, "run", "--")))
        ]
        hosts = "--hosts", "node[1-2],unnamed,older,lying,rude", "--via", f"{gate} {{host}}"
        done = run("capture", *hosts, "--duration", 0.2, prefix=nodes["node1"].prefix())
        assert [each.communicate(b"\n")[0] for each in bystanders] == [b"0\n", b"0\n"]
    text = " ".join(done.stdout.split())
    assert (done.returncode, text[:12], text.count("node2 PID")) == (1, "2 processes:", 1)
    assert done.stderr == "mltop: the result is incomplete: 1 process and 4 hosts could not be captured\n"
    for line in (
        "It was not started through `mltop run`.",
        "unnamed: Its name is unknown.",
        "older: It runs another version, mltop 0.0.9",
        "lying: What it sent is of no use: a piece is missing.",
        "rude: \ufffd]0;title\ufffd",
    ):
        assert line in text
    assert len(text) < 20_000


@pytest.mark.parametrize(
    ("fate", "words"), [(signal.SIGKILL, "mltop ended there"), (signal.SIGSTOP, "It has stopped answering.")]
)
def test_a_host_that_dies_or_hangs_once_armed_costs_only_its_own_part(job, nodes, monkeypatch, fate, words):
    monkeypatch.setattr(protocol, "PING_S", 1)
    feed = feed_through_ssh(nodes)
    with contextlib.ExitStack() as cleanup:

        def strike(ready):
            assert ready == 2
            (node,) = (each for each, command in nodes["node2"].processes().items() if command.endswith("mltop node"))
            node.send_signal(fate)
            if fate == signal.SIGSTOP:
                cleanup.callback(node.resume)
                feed._hosts[1].missed_pings = 100  # as if it had been silent for long

        hosts = asyncio.run(feed.capture(0.2, None, strike))
    good, lost = (each for host in hosts for each, _ in host.results())
    assert (good.host, good.rank, good.state) == ("node1", 0, "ok")
    assert (lost.host, lost.state, words in lost.detail) == ("node2", "failed", True)


@pytest.mark.parametrize(("way", "fate"), [("ssh", signal.SIGKILL), ("slurm", signal.SIGTERM)])
def test_a_hub_that_is_ended_leaves_the_job_training_and_nothing_else(job, nodes, programs, way, fate):
    options = "--duration", 30, "-o", "unfinished.json"
    hub = programs.start(*nodes["node1"].prefix(), MLTOP, "capture", *job.target(way), *options)
    eventually(lambda: all(steps.endswith("p") for steps in job.steps()))
    psutil.Process(hub.pid).children()[0].send_signal(fate)
    eventually(lambda: all(steps.endswith(".") for steps in job.steps()), timeout_s=20)
    assert (hub.stdout.read(), list(nodes.home.glob("unfinished*"))) == (b"", [])


def test_the_screen_captures_one_process_of_one_host(job, nodes, monkeypatch):
    monkeypatch.setattr(model, "CAPTURE_DEFAULT_S", 0.2)
    feed, before = feed_through_ssh(nodes), job.steps()[0].count("p")

    async def watch():
        async with contextlib.aclosing(feed.rounds()) as rounds:
            while not (ranks := [each for each in (await anext(rounds))[1].processes if "rank.py" in each.command]):
                pass
            return await asyncio.to_thread(feed.commands("node2").capture_ops, ranks[0].key)

    (captured,) = asyncio.run(asyncio.wait_for(watch(), 90)).processes
    assert (captured.host, captured.rank, captured.state) == ("node2", 1, "ok")
    assert job.steps()[0].count("p") == before
