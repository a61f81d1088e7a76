"""A real gloo job, with each rank in a network namespace of its own. It and mltop run without privileges."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs
from tests.running import JOBS, MLTOP, Programs, process, snapshot, until

pytestmark = pytest.mark.live

GRADIENT_BYTES = 4 * 2**20  # with two ranks, an all-reduce sends 2(n-1)/n = 1 times its size
ADDRESSES = ("192.0.2.1", "192.0.2.2")
UNPRIVILEGED = ("setpriv", "--securebits=+noroot", "--inh-caps=-all")


class Hosts:
    def __init__(self, programs):
        script = "mount -t sysfs none /sys && ip link set lo up && echo && read end"
        self._hosts = [programs.ready("unshare", "--net", "--mount", "sh", "-c", script).pid for _ in ADDRESSES]
        self._ip(0, f"link add wire type veth peer name wire netns {self._hosts[1]}")
        self.ranks = []
        for rank, address in enumerate(ADDRESSES):
            self._ip(rank, f"address add {address}/24 dev wire")
            self._ip(rank, "link set wire up")
            env = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
            command = *self.on(rank), *UNPRIVILEGED, sys.executable, JOBS / "all_reduce.py"
            self.ranks.append(programs.start(*command, env=env | {"GLOO_SOCKET_IFNAME": "wire"}, bufsize=0))
        self.wait()

    def on(self, host):
        return "nsenter", "--target", str(self._hosts[host]), "--net", "--mount"

    def start(self, steps):
        for rank in self.ranks:
            rank.stdin.write(b"%d\n" % steps)

    def wait(self):
        assert all(rank.stdout.readline() for rank in self.ranks)

    def wire_bytes(self):
        return int(Path(f"/proc/{self._hosts[0]}/root/sys/class/net/wire/statistics/tx_bytes").read_text())

    def _ip(self, host, arguments):
        subprocess.run([*self.on(host), "ip", *arguments.split()], check=True)


@pytest.fixture(scope="module")
def hosts():
    needs.namespaces()
    needs.program("ip")
    with Programs() as programs:
        yield Hosts(programs)


def test_a_ranks_bytes_match_the_theory_and_the_host_total_its_interface(hosts, programs):
    pid, steps = hosts.ranks[0].pid, 25
    options = "--json", "--watch", "--interval", 0.5, "--no-stacks", "--pid", pid
    watcher = programs.start(*hosts.on(0), *UNPRIVILEGED, MLTOP, *options)
    first = until(watcher, lambda found: process(found, pid)["tcp_tx_bytes_per_s"] is not None)
    wire_before = hosts.wire_bytes()
    hosts.start(steps)
    hosts.wait()
    theory, wire, seen = steps * GRADIENT_BYTES, hosts.wire_bytes() - wire_before, []

    def settled(found):
        seen.append(found)
        return len(seen) > 3 and all(process(each, pid)["tcp_tx_bytes_per_s"] < 1000 for each in seen[-3:]) and moved()

    def moved(way="tx"):
        return process(seen[-1], pid)[f"tcp_{way}_bytes"] - process(first, pid)[f"tcp_{way}_bytes"]

    def integral(rate):
        return sum(rate(each) * each["interval_s"] for each in seen)

    until(watcher, settled)
    assert (moved("tx"), moved("rx")) == pytest.approx((theory, theory), rel=0.02)
    assert seen[-1]["links"][0]["tx_bytes"] - first["links"][0]["tx_bytes"] == pytest.approx(wire, rel=0.001)
    assert seen[-1]["links"][0]["virtual"] == "veth"
    assert all(each["host"]["network_tx_bytes_per_s"] == each["links"][0]["tx_bytes_per_s"] for each in seen)
    # A rate's own interval differs from its snapshot's when the machine is busy.
    assert integral(lambda each: process(each, pid)["tcp_tx_bytes_per_s"]) == pytest.approx(theory, rel=0.1)
    assert integral(lambda each: process(each, pid)["remote_tcp_rx_bytes_per_s"]) == pytest.approx(theory, rel=0.1)
    peers = process(max(seen, key=lambda each: process(each, pid)["tcp_tx_bytes_per_s"]), pid)["tcp_peers"]
    assert [(peer["address"], peer["local"]) for peer in peers] == [(ADDRESSES[1], False), (ADDRESSES[0], True)]


def test_root_sees_into_every_namespace_and_others_are_told_why_they_cannot(hosts):
    pids = [rank.pid for rank in hosts.ranks]
    options = "--no-stacks", "--duration", 1, "--pid", ",".join(map(str, pids))
    found = snapshot(*options)
    remote = [[peer["address"] for peer in process(found, pid)["tcp_peers"] if not peer["local"]] for pid in pids]
    assert remote == [[ADDRESSES[1]], [ADDRESSES[0]]]

    found = snapshot(*options, prefix=(*hosts.on(0), *UNPRIVILEGED))
    assert process(found, pids[0])["tcp_tx_bytes_per_s"] is not None
    assert (process(found, pids[1])["tcp_tx_bytes_per_s"], found["jobs"][0]["remote_tcp_tx_bytes_per_s"]) == (
        None,
        None,
    )
    assert "network namespace of its own" in process(found, pids[1])["tcp_detail"]


def test_bytes_per_step(hosts, programs):
    pid = hosts.ranks[0].pid
    hosts.start(10_000)
    watcher = programs.start(*hosts.on(0), MLTOP, "--json", "--watch", "--pid", pid, "--sample-budget", 50)

    def near_the_truth(found):
        figures = process(found, pid)["tcp_tx_bytes_per_step"], found["jobs"][0]["tx_bytes_per_step"]
        return figures == pytest.approx((GRADIENT_BYTES, 2 * GRADIENT_BYTES), rel=0.1)  # root sees both ranks

    assert until(watcher, near_the_truth, most=90)["jobs"][0]["step_s"]
