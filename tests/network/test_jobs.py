"""Who is credited with a port's traffic, and with a socket's."""

import shutil
import sys
from datetime import datetime, timezone

import pytest
from msgspec.structs import replace

from mltop.analysis.network.links import own_rates
from mltop.analysis.network.traffic import find_jobs
from mltop.model.link import Link, LinkUser
from mltop.model.process import Process
from tests import needs
from tests.running import process, snapshot, until
from tests.standin.fabric import add_port, write

pytestmark = pytest.mark.live

RANKS = [
    Process(pid=10 + rank, start_time=datetime.now(timezone.utc), job="j", rank=rank, rdma_devices=("mlx5_0", "mlx5_1"))
    for rank in range(2)
]


def rail(number, *users, **fields):
    link = Link(name=f"mlx5_{number}:1", kind="infiniband", rdma=True, state="up", users=users, users_complete=True)
    return replace(link, **{"tx_bytes_per_s": 100, "rx_bytes_per_s": 50} | fields)


def test_a_job_gets_the_ports_that_it_has_to_itself():
    ipoib = Link(name="ib0", kind="ipoib", parents=("mlx5_0:1",), within_parents=True, tx_bytes_per_s=30)
    links = rail(0, LinkUser(pid=10)), rail(1, LinkUser(pid=11)), rail(2, LinkUser(pid=99)), ipoib
    (job,) = find_jobs(RANKS, links, own_rates(links))
    assert (job.ports, job.rdma_detail) == (("mlx5_0:1", "mlx5_1:1"), None)
    assert (job.rdma_tx_bytes_per_s, job.rdma_rx_bytes_per_s) == (170, 100)


@pytest.mark.parametrize(
    ("port", "reason"),
    [
        (rail(1, LinkUser(pid=11), LinkUser(pid=99, name="rsync")), "shares mlx5_1:1 with rsync 99"),
        (rail(1, LinkUser(pid=11), LinkUser(name="ko2iblnd", kernel=True)), "the kernel's ko2iblnd"),
        (rail(1, LinkUser()), "not visible here"),
        (rail(1, LinkUser(pid=11), users_complete=False), "Others may use mlx5_1:1"),
        (rail(1, LinkUser(pid=11), tx_bytes_per_s=None, detail="No counters."), "mlx5_1:1: No counters."),
    ],
)
def test_otherwise_the_traffic_stays_the_ports(port, reason):
    links = [rail(0, LinkUser(pid=10)), port]
    (job,) = find_jobs(RANKS, links, own_rates(links))
    assert (job.rdma_tx_bytes_per_s, job.rdma_rx_bytes_per_s) == (None, None)
    assert reason in job.rdma_detail


def test_without_the_kernels_list_descriptors_name_the_holders(programs, tmp_path):
    """The device is a plain file, in a /dev that only the holders see."""
    needs.namespaces()
    add_port(tmp_path)
    write(tmp_path, {"class/infiniband_verbs/uverbs3/ibdev": "mlx5_0"})
    script = 'mount -t tmpfs none /dev && mkdir /dev/infiniband && exec 7>/dev/infiniband/uverbs3 && echo && exec "$0"'
    holders = [programs.ready("unshare", "--mount", "sh", "-c", script, shutil.which("cat")).pid for _ in range(2)]
    found = snapshot("--sysfs", tmp_path, "--pid", holders[0], "--no-stacks", "--duration", 1)
    assert [user["pid"] for user in found["links"][0]["users"]] == sorted(holders)
    assert process(found, holders[0])["rdma_devices"] == ["mlx5_0"]
    assert found["jobs"][0]["rdma_tx_bytes_per_s"] is None
    assert f"cat {holders[1]}" in found["jobs"][0]["rdma_detail"]


TALKER = """
import os, signal, socket, sys
family, address = {"4": (socket.AF_INET, "127.0.0.1"), "6": (socket.AF_INET6, "::1")}[sys.argv[1]]
listener, kept = socket.create_server((address, 0), family=family), []
print(flush=True)
for line in sys.stdin:
    if line == "fork\\n":
        if not (child := os.fork()):
            signal.pause()
        print(child, flush=True)
        continue
    if line == "close\\n":
        kept.clear()
    else:
        kept += [socket.create_connection(listener.getsockname()[:2]), listener.accept()[0]]
        for _ in range(1000):
            kept[-2].sendall(bytes(1000))
            kept[-1].recv(1000, socket.MSG_WAITALL)
    print(flush=True)
"""


def tell(talker, line):
    talker.stdin.write(line + b"\n")
    talker.stdin.flush()
    return talker.stdout.readline()


@pytest.mark.parametrize(("version", "address"), [(4, "127.0.0.1"), (6, "::1")])
def test_sockets_that_open_and_close(programs, version, address):
    needs.namespaces()
    script = f'{needs.program("ip")} link set lo up && exec "$@"'
    talker = programs.ready("unshare", "--net", "sh", "-c", script, "-", sys.executable, "-c", TALKER, version)
    watcher = programs.watcher("--pid", talker.pid, "--no-stacks")

    def wait_for(check):
        return until(watcher, lambda found: check(process(found, talker.pid)))

    wait_for(lambda found: found["tcp_tx_bytes_per_s"] == 0)
    tell(talker, b"send")
    found = wait_for(lambda found: found["tcp_rx_bytes"] == 10**6)
    talking = process(found, talker.pid)
    assert [(peer["address"], peer["local"], peer["connections"]) for peer in talking["tcp_peers"]] == [
        (address, True, 2)
    ]
    assert (talking["remote_tcp_tx_bytes_per_s"], found["jobs"]) == (0, [])
    tell(talker, b"close")
    assert process(wait_for(lambda found: not found["tcp_peers"]), talker.pid)["tcp_tx_bytes_per_s"] == 0


def test_a_forked_child_does_not_get_its_parents_bytes(programs):
    talker = programs.ready(sys.executable, "-c", TALKER, 4)
    tell(talker, b"send")
    child = int(tell(talker, b"fork"))
    found = snapshot("--pid", f"{talker.pid},{child}", "--no-stacks", "--duration", 1)
    assert [process(found, pid)["tcp_rx_bytes"] for pid in (talker.pid, child)] == [10**6, 0]
    assert process(found, talker.pid)["tcp_rx_bytes_per_s"] == 0, "old bytes are no spike"
