import json
import os
import sys
import threading
import time

import pytest

from tests import needs
from tests.running import MLTOP, snapshot, until
from tests.standin.fabric import add_interface, add_port, write

pytestmark = pytest.mark.live


def link(found, name):
    return next((each for each in found["links"] if each["name"] == name), None)


def test_a_counter_that_grows_at_a_known_rate_shows_that_rate(tmp_path):
    port, bond, member = (
        add_port(tmp_path),
        add_interface(tmp_path, "bond0", {"lower_eth0": ""}),
        add_interface(tmp_path, "eth0"),
    )
    done = threading.Event()

    def count():
        while not done.wait(0.005):
            now = time.monotonic()
            write(port, {"counters/port_xmit_data": round(now * 2.5e9), "counters/port_rcv_data": round(now * 1e6)})
            for interface in (bond, member):
                write(interface, {"statistics/rx_bytes": round(now * 3e8)})

    counter = threading.Thread(target=count)
    counter.start()
    try:
        found = snapshot("--sysfs", tmp_path, "--duration", 5, "--no-stacks")
    finally:
        done.set()
        counter.join()

    port = link(found, "mlx5_0:1")
    assert (port["kind"], port["state"], port["speed_bits_per_s"]) == ("infiniband", "up", 400 * 10**9)
    assert port["tx_bytes_per_s"] == found["host"]["rdma_tx_bytes_per_s"] == pytest.approx(1e10, rel=0.05)
    assert port["rx_bytes_per_s"] == pytest.approx(4e6, rel=0.05)
    assert found["host"]["network_rx_bytes_per_s"] == pytest.approx(3e8, rel=0.05), "the bond is not counted again"


def test_a_reset_is_unknown_and_never_a_negative_rate(programs, tmp_path):
    port = add_port(tmp_path, files={"counters/port_xmit_data": 10**12})
    watcher = programs.watcher("--sysfs", tmp_path, "--no-stacks")
    until(watcher, lambda found: link(found, "mlx5_0:1")["tx_bytes_per_s"] == 0)
    write(port, {"counters/port_xmit_data": 5})
    reset = link(until(watcher, lambda found: link(found, "mlx5_0:1")["tx_bytes"] == 20), "mlx5_0:1")
    assert (reset["tx_bytes_per_s"], reset["rx_bytes_per_s"]) == (None, 0)

    add_port(tmp_path, "mlx5_1", files={"state": "1: DOWN"})
    until(watcher, lambda found: (link(found, "mlx5_1:1") or {}).get("state") == "down")


def test_a_source_that_hangs_costs_only_itself_and_recovers(programs, tmp_path):
    port = add_port(tmp_path, files={"state": None})
    add_interface(tmp_path, "eth0")
    os.mkfifo(port / "state")  # reading it blocks, as a read does when firmware hangs
    watcher = programs.watcher("--sysfs", tmp_path, "--no-stacks")

    stalled = until(watcher, lambda found: link(found, "eth0"))
    assert {each["name"]: each["state"] for each in stalled["sources"]}["rdma"] == "stalled"

    with open(port / "state", "w") as blocked:
        write(port, {"state": "4: ACTIVE"})
        blocked.write("4: ACTIVE")
    until(watcher, lambda found: link(found, "mlx5_0:1"))


SEND = """
import socket, subprocess, sys
watcher = subprocess.Popen([sys.argv[1], "--json", "--count", "99", "--no-stacks", "-i", "0.2"], stdout=subprocess.PIPE)
sys.stdout.buffer.write(watcher.stdout.readline())
sender = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(1000):
    sender.sendto(bytes(958), ("192.0.2.2", 9))
sys.stdout.buffer.write([watcher.stdout.readline() for _ in range(8)][-1])
watcher.kill()
"""


def test_a_real_interface_shows_the_bytes_sent_through_it(programs):
    needs.namespaces()
    needs.program("ip")
    steps = (
        "mount -t sysfs none /sys",
        "ip link add near type veth peer far",
        "ip address add 192.0.2.1/24 dev near",
        "ip link set near up",
        "ip link set far up",
        "ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev near",
        'exec "$@"',
    )
    sender = programs.start(
        "unshare", "--net", "--mount", "sh", "-c", " && ".join(steps), "-", sys.executable, "-c", SEND, MLTOP
    )
    before, after = (json.loads(line) for line in sender.stdout)
    assert {each["name"] for each in after["links"]} >= {"near", "far"}
    assert link(after, "lo") is None
    assert (link(after, "near")["kind"], link(after, "near")["state"]) == ("ethernet", "up")
    assert link(after, "near")["tx_bytes"] - link(before, "near")["tx_bytes"] == pytest.approx(10**6, rel=0.01)
