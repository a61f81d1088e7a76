"""Real kernel RDMA devices, in one boot of a guest. Soft-RoCE is no hardware: it has no byte counter or PCI parent."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs
from tests.rdma_vm.scenario import MESSAGE_BYTES, MESSAGES, port
from tests.running import process, source

HERE = Path(__file__).parent
PAYLOAD = MESSAGE_BYTES * MESSAGES
pytestmark = [pytest.mark.slow, pytest.mark.timeout(700)]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    needs.root()
    for name in ("qemu-system-x86_64", "busybox", "cpio", "apt-get", "ib_write_bw"):
        needs.program(name)
    out = tmp_path_factory.mktemp("guest")
    done = subprocess.run(
        [HERE / "rxe-vm", sys.executable, HERE / "scenario.py"],
        env=os.environ | {"RXE_VM_OUT": str(out), "RXE_VM_TIMEOUT": "600"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((out / "seen.json").read_text())


def kinds(link):
    return {trouble["kind"]: trouble["severity"] for trouble in link["troubles"]}


def test_traffic_is_reported_within_five_percent(seen):
    first, *_, last = seen["traffic"]
    for name, counter in (("rxe0:1", "tx_bytes"), ("rxe1:1", "rx_bytes")):
        assert port(last, name)[counter] - port(first, name)[counter] == pytest.approx(PAYLOAD, rel=0.05)


@pytest.mark.parametrize("way", ["tx", "rx"])
def test_it_is_counted_once_and_as_rdma(seen, way):
    """Each rate is weighed by the time between the port's own readings, which its totals give away."""
    name, rdma, ip = {"tx": "rxe0:1", "rx": "rxe1:1"}[way], 0, 0
    for before, after in zip(seen["traffic"], seen["traffic"][1:], strict=False):
        if moved := port(after, name)[f"{way}_bytes"] - port(before, name)[f"{way}_bytes"]:
            seconds = moved / port(after, name)[f"{way}_bytes_per_s"]
            rdma += after["host"][f"rdma_{way}_bytes_per_s"] * seconds
            ip += after["host"][f"network_{way}_bytes_per_s"] * seconds
    assert rdma == pytest.approx(PAYLOAD, rel=0.05)
    assert ip < 0.05 * PAYLOAD


def test_its_processes_are_named_and_the_sole_user_is_credited(seen):
    busy = next(each for each in seen["traffic"] if each["jobs"] and each["jobs"][0]["rdma_rx_bytes_per_s"])
    for name, pid in (("rxe0:1", seen["client"]), ("rxe1:1", seen["server"])):
        user = {"pid": pid, "name": "ib_write_bw", "kernel": False}
        assert any(port(each, name)["users"] == [user] for each in seen["traffic"])
    (job,) = busy["jobs"]
    assert (job["pids"], job["ports"]) == ([seen["server"]], ["rxe1:1"])
    assert job["rdma_rx_bytes_per_s"] == port(busy, "rxe1:1")["rx_bytes_per_s"]
    assert process(busy, seen["server"])["rdma_devices"] == ["rxe1"]


def test_a_kernel_without_sock_diag_says_so(seen):
    """The guest cannot load that module by itself."""
    server = process(seen["traffic"][0], seen["server"])
    assert (server["tcp_tx_bytes"], "modprobe tcp_diag" in server["tcp_detail"]) == (None, True)
    assert any(source(each, "tcp")["state"] == "unavailable" for each in seen["traffic"])


def test_a_holder_is_named_by_its_process_and_not_by_its_thread(seen):
    assert [user["pid"] for user in port(seen["held"], "rxe1:1")["users"]] == [seen["holder"]]


def test_packet_loss_shows(seen):
    link = port(seen["loss"], "rxe1:1")
    assert link["error_growth"]["out_of_seq_request"] > 0
    assert "retries" in kinds(link)


def test_link_down_shows(seen):
    link = port(seen["down"], "rxe1:1")
    assert (link["state"], kinds(link)["down"], link["error_growth"]["link_downed"]) == ("down", "critical", 1)


def test_an_unprivileged_user_is_told_about_yama(seen):
    found = seen["unprivileged"]
    assert source(found, "stacks")["state"] == "denied"
    assert "Yama forbids attaching (kernel.yama.ptrace_scope=1)" in process(found, seen["holder"])["profile_detail"]


def test_a_container_has_no_bytes_and_says_why_but_has_health_and_users(seen):
    link = port(seen["unprivileged"], "rxe1:1")
    assert (link["tx_bytes"], link["tx_bytes_per_s"], seen["unprivileged"]["host"]["rdma_tx_bytes_per_s"]) == (
        None,
    ) * 3
    assert "container" in link["detail"]
    assert link["errors"]["out_of_seq_request"] > 0
    assert ([user["pid"] for user in link["users"]], link["users_complete"]) == ([seen["holder"]], True)


def test_devices_come_and_go_and_stack_on_real_bonds(seen):
    links = {link["name"]: (link["virtual"], link["parents"], link["counted"]) for link in seen["changed"]["links"]}
    assert "rxe0:1" not in links
    assert links["rxe7:1"] == ("software", ["bond7"], True)
    assert links["bond7"] == ("bond", ["member7", "member8"], False)
    assert links["bond7.120"] == ("vlan", ["bond7"], False)
