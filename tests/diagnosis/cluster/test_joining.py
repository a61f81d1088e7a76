"""Jobs whose hosts name their master differently, from made-up readings through the real analysis of each host."""

import json

import pytest
from msgspec.structs import replace

from mltop.analysis.assembler import Assembler
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.jobs.job_ids import JobJoiner
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.readings import ConnectionReading, Readings, TcpSocket
from mltop.model.snapshot import Host, Remote, Snapshot, Source
from tests.analysis.jobs.test_tracker import NOW, process

RULEBOOK = load_ruleset()


def rank(number, address, *, size=3, port=29500, **more):
    return {"RANK": number, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": port, **more}


def host(number, *environments, peers=()):
    """Returns the snapshot and the masters of nN, whose processes are connected to the hosts with these numbers."""
    processes = tuple(process(pid, **each) for pid, each in enumerate(environments, 10))
    sockets = {peer: TcpSocket(f"10.0.0.{peer}", False, 1, 1, 0, 0) for peer in peers}
    connections = {each.process.key: ConnectionReading(sockets=sockets) for each in processes}
    assembler, name = Assembler(RULEBOOK, Attachment(())), f"gpu{number}.lab"
    snapshot = assembler.assemble(
        Readings(time=NOW, now=0, hostname=name, processes=processes, connections=connections)
    )
    remote = Remote(
        round=1, host_count=1, hostname=name, addresses=(f"10.0.0.{number}", f"fd00::{number}", "172.17.0.1")
    )
    return replace(snapshot, host=Host(name=f"ada@n{number}"), remote=remote), assembler.masters


def down(number):
    failed = Source(name="transport", state="failed")
    return Snapshot(time=NOW, interval_s=0, host=Host(name=f"ada@n{number}"), sources=(failed,)), {}


def ids(*hosts, joiner=None):
    snapshots, _ = (joiner or JobJoiner()).join(*zip(*hosts, strict=True))
    assert all({job.id for job in each.jobs} == {one.job for one in each.processes} for each in snapshots)
    return [one.job for each in snapshots for one in each.processes]


@pytest.mark.parametrize("first", ["localhost", "127.0.0.1", "0.0.0.0", "::1", "gpu1"])
@pytest.mark.parametrize("other", ["n1", "N1.example.org.", "gpu1.lab", "10.0.0.1", "[fd00::1]"])
def test_any_name_of_the_master_will_do(first, other):
    hosts = host(1, rank(0, first)), host(2, rank(1, other)), host(3, rank(2, other))
    assert ids(*hosts) == ids(hosts[1]) * 3


def test_each_host_may_have_its_own_name_for_it():
    assert len(set(ids(host(1, rank(0, "localhost")), host(2, rank(1, "n1")), host(3, rank(2, "10.0.0.1"))))) == 1


def test_connections_tell_whom_an_alias_stands_for():
    assert len(set(ids(host(1, rank(0, "localhost"), peers=[2]), host(2, rank(1, "job-master.svc"), peers=[1])))) == 1


def tensorflow(kind, chief):
    return {"TF_CONFIG": json.dumps({"cluster": {"chief": [f"{chief}:1"], "ps": ["n2:2"]}, "task": {"type": kind}})}


def mxnet(role, address):
    return {"DMLC_ROLE": role, "DMLC_PS_ROOT_URI": address, "DMLC_PS_ROOT_PORT": 9000}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"JAX_COORDINATOR_ADDRESS": "localhost:1234"}, {"JAX_COORDINATOR_ADDRESS": "10.0.0.1:1234"}),
        (mxnet("scheduler", "127.0.0.1"), mxnet("worker", "n1")),
        (tensorflow("chief", "0.0.0.0"), tensorflow("ps", "n1")),
    ],
)
def test_other_frameworks_masters(first, second):
    assert len(set(ids(host(1, first), host(2, second)))) == 1


@pytest.mark.parametrize(
    ("other", "peers"),
    [
        pytest.param(rank(1, "n1", port=29501), [1], id="another port"),
        pytest.param(rank(1, "n1", TORCHELASTIC_RUN_ID="b"), [1], id="another run"),
        pytest.param(rank(1, "n1", size=4), [1], id="another size"),
        pytest.param(rank(0, "n1"), [1], id="the same rank"),
        pytest.param(rank(1, "localhost"), [1], id="a master of its own"),
        pytest.param(rank(1, "n3"), [1], id="the master on a third host"),
        pytest.param(rank(1, "n9"), [], id="a master that is not watched"),
        pytest.param(rank(1, "n10"), [], id="a name that only starts alike"),
        pytest.param(rank(1, "gpu1.elsewhere"), [], id="another domain"),
        pytest.param(rank(1, "172.17.0.1"), [], id="an address that every host has"),
    ],
)
def test_jobs_that_are_apart_stay_apart(other, peers):
    assert len(set(ids(host(1, rank(0, "localhost"), peers=[2]), host(2, other, peers=peers), host(3)))) == 2


def test_two_jobs_on_the_same_hosts_each_find_their_own_ranks():
    firsts, seconds = ([rank(number, name, port=port) for port in (1, 2)] for number, name in enumerate(["::1", "n1"]))
    a, b, c, d = ids(host(1, *firsts, peers=[2]), host(2, *seconds, peers=[1]))
    assert a == c != b == d


def test_a_job_keeps_its_first_id_while_hosts_come_and_go():
    joiner, first, second = JobJoiner(), host(1, rank(0, "localhost")), host(2, rank(1, "n1"))
    rounds = (first, down(2)), (first, second), (down(1), second), (first, down(2)), (host(1), second)
    assert len({job for hosts in rounds for job in ids(*hosts, joiner=joiner)}) == 1


@pytest.mark.parametrize("pause", [[], [host(1)]])
def test_a_new_job_on_the_first_host_does_not_inherit_the_old_ones_ranks(pause):
    joiner, first, second = JobJoiner(), host(1, rank(0, "localhost")), host(2, rank(1, "n1"))
    for hosts in ((first, down(2)), (first, second), *((each, second) for each in pause)):
        ids(*hosts, joiner=joiner)
    assert len(set(ids(host(1, rank(0, "localhost", size=1)), second, joiner=joiner))) == 2
