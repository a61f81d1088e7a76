"""What makes a link sick, and what does not. The trees are synthetic."""

import shutil

import pytest

from mltop.views.lines import text_of
from mltop.views.link_facts import link_lines
from mltop.views.link_table import LinkRow, link_columns
from mltop.views.notices import find_notices
from tests.network.watch import Watch, read, troubles
from tests.running import run, snapshot
from tests.standin.fabric import add_function, add_interface, add_port, add_stacked, add_veth, write


@pytest.mark.parametrize(
    ("counter", "growth", "expected"),
    [
        ("counters/symbol_error", 1, {"signal": "info"}),
        ("counters/symbol_error", 500, {"signal": "warning"}),
        ("counters/link_downed", 1, {"link_lost": "warning"}),
        ("counters/link_downed", 3, {"flapping": "critical"}),
        ("counters/port_rcv_remote_physical_errors", 50, {"upstream": "warning"}),
        ("counters/port_xmit_discards", 500, {"drops": "warning"}),
        ("counters/port_xmit_wait", 10**9, {"congestion": "info"}),
        ("hw_counters/packet_seq_err", 50, {"retries": "warning"}),
        ("hw_counters/retrans_pkts", 50, {"retries": "info"}),
        ("hw_counters/out_of_buffer", 5000, {"slow_receiver": "warning"}),
        ("hw_counters/req_cqe_error", 5000, {"connections": "info"}),
        ("hw_counters/unresponsive_remote_events", 1, {"connections": "warning"}),
        ("hw_counters/rp_cnp_ignored", 1, {"misconfiguration": "warning"}),
        ("hw_counters/rx_write_requests", 10**6, {}),
    ],
)
def test_growth_is_explained_and_an_old_total_is_not(tmp_path, counter, growth, expected):
    port, watch = add_port(tmp_path, files={counter: 100}), Watch(tmp_path)
    link = watch.tick()["mlx5_0:1"]
    assert (link.troubles, link.error_growth) == ((), None)
    write(port, {counter: 100 + growth})
    link = watch.tick(5)["mlx5_0:1"]
    assert troubles(link) == expected
    assert len(find_notices(watch.snapshot)) == sum(severity != "info" for severity in expected.values())
    assert all(f"{growth:,}" in trouble.summary for trouble in link.troubles)


def test_growth_survives_a_reset_and_is_forgotten_after_five_minutes(tmp_path):
    port, watch = add_port(tmp_path, files={"counters/symbol_error": 100}), Watch(tmp_path)
    watch.tick()
    for total in (130, 0, 12):
        write(port, {"counters/symbol_error": total})
        link = watch.tick(10)["mlx5_0:1"]
    assert (link.error_growth, link.error_window_s) == ({"symbol_error": 42}, 30)
    link = [watch.tick(10) for _ in range(30)][-1]["mlx5_0:1"]
    assert (link.error_growth, link.error_window_s, link.troubles) == ({}, 300, ())


def test_the_table_shows_new_errors_and_leaves_old_ones_to_the_details(tmp_path):
    port, watch = add_port(tmp_path, files={"counters/link_downed": 7}), Watch(tmp_path)
    (errors,), shown = (column for column in link_columns() if column.title == "ERRORS"), []
    for total in (7, 7, 8):
        write(port, {"counters/link_downed": total})
        link = watch.tick(5)["mlx5_0:1"]
        shown.append(text_of(errors.cell(LinkRow(link=link, branch=""), 10)))
    assert shown == ["-", "0", "+1"]
    assert "Since their last reset: link_downed 8" in "".join(map(text_of, link_lines(link, 200)))


@pytest.mark.slow
def test_a_one_shot_reads_the_health_counters_at_both_ends(tmp_path):
    add_port(tmp_path)
    (link,) = snapshot("--sysfs", tmp_path, "--duration", 2, "--no-stacks")["links"]
    assert link["error_growth"] == {}
    assert link["error_window_s"] >= 0.9


def test_flapping_shows_even_when_its_counter_is_saturated(tmp_path):
    port, watch = add_port(tmp_path, files={"counters/link_downed": 255}), Watch(tmp_path)
    seen = []
    for state in ("4: ACTIVE", "1: DOWN", "4: ACTIVE", "1: DOWN", "4: ACTIVE"):
        write(port, {"state": state})
        seen.append(set(troubles(watch.tick()["mlx5_0:1"])) - {"saturated"})
    assert seen == [set(), {"down"}, set(), {"down", "flapping"}, {"flapping"}]
    assert troubles(watch.tick(301)["mlx5_0:1"]) == {"saturated": "info"}


def test_only_a_link_that_was_in_use_is_at_fault_for_being_down(tmp_path):
    add_port(tmp_path, "uncabled", files={"state": "1: DOWN"})
    add_port(tmp_path, "used", files={"state": "1: DOWN", "counters/port_rcv_data": 10**6})
    add_port(tmp_path, "only_probed", files={"state": "1: DOWN", "counters/port_rcv_data": 72})
    add_port(tmp_path, "unmanaged", files={"state": "2: INIT"})
    for name in ("spare", "member"):
        add_interface(tmp_path, name, {"operstate": "down"})
    add_stacked(tmp_path, "bond0", "bond", "member")
    veth, watch = add_veth(tmp_path, "veth1"), Watch(tmp_path)
    watch.tick()
    write(veth, {"operstate": "lowerlayerdown"})
    found = {name: troubles(link) for name, link in watch.tick().items() if link.troubles}
    assert found == {"used:1": {"down": "critical"}, "unmanaged:1": {"down": "info"}, "member": {"down": "warning"}}


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([("A", 400)] * 3 + [("A", 200)], {3: "warning"}),
        ([("A", 400), ("A", 100)], {1: "warning"}),
        ([("A", 400)] * 3 + [("B", 200)], {}),
        ([("A", 400)] * 3 + [("A", 200)] * 2, {3: "info", 4: "info"}),
        ([("A", 200)] * 3 + [("A", 400)], {}),
    ],
)
def test_a_port_is_compared_with_those_on_the_same_model_of_card(tmp_path, cards, expected):
    for number, (board, speed) in enumerate(cards):
        write(add_port(tmp_path, f"mlx5_{number}", files={"rate": f"{speed} Gb/sec"}).parents[1], {"board_id": board})
    found = {number: troubles(link)["slow"] for number, link in enumerate(read(tmp_path).values()) if link.troubles}
    assert found == expected


def test_a_used_port_that_vanishes_is_a_fault_for_five_minutes(tmp_path):
    add_port(tmp_path, "mlx5_1")
    port, watch = add_port(tmp_path, files={"counters/port_rcv_data": 10**9}), Watch(tmp_path)
    watch.tick()
    shutil.rmtree(port.parents[1])
    link = watch.tick()["mlx5_0:1"]
    assert (link.state, link.rx_bytes, link.rx_bytes_per_s, troubles(link)) == (
        "gone",
        None,
        None,
        {"down": "critical"},
    )
    assert list(watch.tick(301)) == ["mlx5_1:1"]


@pytest.mark.slow
def test_doctor_and_the_table_give_the_whole_reason_for_missing_bytes(tmp_path):
    add_port(tmp_path, counters=False)
    add_port(tmp_path, "mlx5_1")
    table, doctor = (run(each, "--sysfs", tmp_path, env={"COLUMNS": "120"}).stdout for each in ("--once", "doctor"))
    reason = "mlx5_0:1: It shows no byte counters. In a container, use host networking or --sysfs."
    assert reason in table and "+1 unknown" in table
    assert reason in doctor and "No fault is reported" not in doctor


def test_a_slow_member_of_a_bond(tmp_path):
    add_interface(tmp_path, "eth0")
    add_interface(tmp_path, "eth1", {"speed": 1000})
    add_interface(tmp_path, "eth2", {"speed": 1000})
    add_stacked(tmp_path, "bond0", "bond", "eth0", "eth1")
    assert [name for name, link in read(tmp_path).items() if link.troubles] == ["eth1"]


@pytest.mark.parametrize(("widths", "expected"), [((8, 16), {"narrow_pcie": "info"}), ((16, 16), {}), ((0, 255), {})])
def test_a_narrow_pcie_link(tmp_path, widths, expected):
    files = dict(zip(("current_link_width", "max_link_width"), widths, strict=True))
    add_port(tmp_path, function=add_function(tmp_path, "pci0000:00/0000:00:01.0", files=files))
    assert troubles(read(tmp_path)["mlx5_0:1"]) == expected
