"""`--hosts` through the real OpenSSH, as a user without privileges."""

import sys
import time
from pathlib import Path

import pytest

from tests import needs
from tests.cluster.machines import Machines
from tests.cluster.sshd import start_sshd
from tests.cluster.watching import Hub, transports
from tests.running import MLTOP, Programs, eventually, timestamp

pytestmark = pytest.mark.live

AHEAD_S = 500
CONFIG = """
Host closed
    HostName node2
    Port 2222
Host refusing
    HostName node2
    User bob
Host stranger
    HostName node2
    HostKeyAlias stranger
Host node2
    RequestTTY force
    RemoteCommand tmux attach
    LocalForward 8888 localhost:8888
    ExitOnForwardFailure yes
    ControlMaster auto
    ControlPath ~/shared
    ControlPersist yes
"""
LOGIN = f"""
case $HOSTNAME in
node3) printf 'Welcome to node3. HF_TOKEN=abc No line end:' ;;
node4) export LD_PRELOAD='/usr/$LIB/faketime/libfaketime.so.1' FAKETIME=+{AHEAD_S} FAKETIME_DONT_FAKE_MONOTONIC=1 ;;
esac
"""


@pytest.fixture(scope="module")
def nodes():
    """node3 prints a banner, node4's clock is off, and node5 lacks mltop."""
    needs.program("faketime")
    with Machines(5) as machines:
        start_sshd(machines)
        (machines.home / ".ssh/config").write_text(CONFIG)
        (machines.home / ".bashrc").write_text(LOGIN)
        machines["node5"].run("mount", "-t", "tmpfs", "none", Path(sys.executable).parent, user="root")
        yield machines


@pytest.fixture(scope="module")
def mixed(nodes):
    """A round in which every host has reported or failed, and the times between which it was taken."""

    def settled(hosts):
        found = transports(hosts).values()
        return all(state != "stalled" and not (detail or "").startswith("It is slow") for state, detail in found)

    with Programs() as programs:
        began = time.time()
        hub = Hub(programs, nodes["node1"], "--no-stacks", "--hosts", "closed,refusing,stranger,unnamed,node[2-5]")
        return hub.until(settled), began, time.time()


@pytest.mark.parametrize(
    ("host", "reason", "quoted"),
    [
        ("closed", "It is down.", "port 2222: Connection refused"),
        ("refusing", "It refuses the login.", "bob@node2: Permission denied"),
        ("stranger", "Its host key is unknown.", "Host key verification failed"),
        ("unnamed", "Its name is unknown.", "Could not resolve hostname unnamed"),
        ("node5", "It lacks mltop.", "mltop: not found"),
    ],
)
def test_a_host_that_cannot_be_reached_says_why(mixed, host, reason, quoted):
    state, detail = transports(mixed[0])[host]
    assert (state, detail[: len(reason)], quoted in detail) == ("failed", reason, True)


def test_the_good_host_reports_though_it_is_set_up_for_logins(mixed, nodes):
    assert transports(mixed[0])["node2"] == ("ok", None)
    assert mixed[0]["node2"]["remote"]["hostname"] == "node2"
    assert not (nodes.home / "shared").exists()


def test_a_banner_is_shown_masked_and_does_no_harm(mixed):
    assert transports(mixed[0])["node3"] == (
        "ok",
        "Its login prints a banner. (Welcome to node3. HF_TOKEN=*** No line end:)",
    )


def test_a_clock_that_is_off_is_corrected(mixed):
    hosts, began, ended = mixed
    for name, ahead_s in (("node2", 0), ("node4", AHEAD_S)):
        remote = hosts[name]["remote"]
        assert remote["clock_offset_s"] == pytest.approx(ahead_s, abs=remote["clock_error_s"] + 0.001)
        assert began < timestamp(hosts[name]) < ended + remote["clock_error_s"]


def sessions(machine):
    """All but the machine's first process and its sshd."""
    found = machine.processes().items()
    return {each: command for each, command in found if each.pid != machine.pid and "[listener]" not in command}


def test_a_dropped_connection_comes_back_and_a_killed_hub_leaves_nothing(nodes, programs):
    eventually(lambda: not sessions(nodes["node2"]))
    hub = Hub(programs, nodes["node1"], "--hosts", "node[1-2]")
    hub.until_all_report()
    (connection,) = (each for each, command in sessions(nodes["node2"]).items() if command == "sshd: alice@notty")
    connection.kill()
    hosts = transports(hub.until(lambda hosts: transports(hosts)["node2"][0] == "failed"))
    assert hosts["node2"][1].startswith("The connection was lost.")
    assert hosts["node1"][0] != "failed"
    hub.until_all_report()

    hub.inside().kill()
    eventually(lambda: not sessions(nodes["node1"]) and not sessions(nodes["node2"]))


STATUS = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("GET", "/")
print(connection.getresponse().status)
"""


def test_serve_answers_its_owner_through_a_tunnel_and_no_other_user(nodes, programs):
    near, far = nodes["node1"], nodes["node3"]
    serve = f"{MLTOP} serve --demo 2>&1 & read end; kill $!"
    tunnel = programs.start(*near.prefix(), "ssh", "-L", "8000:127.0.0.1:6587", "node3", serve)
    assert "Serving on" in tunnel.stdout.readline().decode()
    assert near.run(sys.executable, "-c", STATUS, 8000) == "200"
    statuses = [far.run(sys.executable, "-c", STATUS, 6587, user=user) for user in ("alice", "bob", "root")]
    assert statuses == ["200", "403", "403"]
    tunnel.stdin.close()
    tunnel.wait(30)
