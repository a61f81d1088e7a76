"""Sentences agree in number with what they are about, and a job without a GPU hears of none."""

import re

import pytest

from mltop.diagnosis.gathering import gather_transports, gather_unchecked
from mltop.model.link import Link
from mltop.model.process import TcpPeer
from mltop.model.snapshot import Source
from mltop.recording.account.hosts import describe_absences
from mltop.views.gpu_health import describe_unattributed
from mltop.views.link_facts import find_gaps
from mltop.views.notices import find_notices
from tests import made_rounds
from tests.diagnosis import simulated as sim
from tests.outputs import made

PEER = TcpPeer(address="192.0.2.8", local=False, connections=2, tx_bytes_per_s=50e6, rx_bytes_per_s=50e6)
FOREIGN_GPU = sim.IDLE | {"pids": (), "unresolved_pids": (9,)}
BROKEN_DRIVER = (Source(name="nvml", state="failed", detail="Version mismatch."),)


@pytest.mark.parametrize(("hosts", "start"), [(["n1"], "n1: It is down."), (["n1", "n2"], "n[1-2]: Each is down.")])
def test_hosts_that_are_down(hosts, start):
    rounds = made_rounds.rounds(2, **dict.fromkeys(hosts, lambda snapshot, _: made_rounds.down(snapshot)))
    assert gather_transports(rounds[-1])[0].text.startswith(start)
    assert gather_unchecked(rounds[-1])[0].reason.startswith(start)
    assert start.partition(":")[2] in describe_absences(made_rounds.account(rounds).result().hosts)[0]


def test_gpus_links_and_processes_that_share_a_sentence():
    hot = made.snapshot(gpus=tuple(made.gpu(index, throttle=("hw_thermal",)) for index in (0, 1)))
    assert find_notices(hot)[0].message.startswith("GPUs 0-1: Each is too hot")
    links = [Link(name=name, kind="roce", detail="Its counters cannot be read.") for name in "ab"]
    assert find_gaps(links) == ["a, b: Each one's counters cannot be read."]
    assert "PIDs 7,9, which have exited" in describe_unattributed(made.gpu(0, unresolved_pids=(7, 9)))


def test_advice_for_several_ranks():
    stuck = sim.Program(sim.only(sim.DATA), cpu_pct=0)
    assert sim.sole(stuck, stuck).advice.startswith("Each waits for a batch")


@pytest.mark.parametrize(
    ("programs", "options"),
    [
        ([sim.Program(sim.step(), tcp_peers=(PEER,))], {"world_size": 2, "links": (sim.port(0),)}),
        ([sim.Program(sim.only(sim.FORWARD), FOREIGN_GPU, listed=False, cpu_pct=0)], {}),
        (
            [sim.Program(sim.step((each, 0.2))) for each in (sim.ALL_REDUCE, sim.PYTHON)],
            {"sources": BROKEN_DRIVER},
        ),
    ],
    ids=["tcp_fallback", "stalled", "straggler"],
)
def test_a_job_without_a_gpu_is_not_advised_about_one(programs, options):
    assert not re.search("GPU|Xid|nccl", sim.sole(*programs, **options).advice)
