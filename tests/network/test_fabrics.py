"""Each fabric's bytes come from the right counter at the right scale. The trees are synthetic."""

import shutil

import pytest

from mltop.collectors.rdma.collector import RdmaCollector
from mltop.model.readings import SourceError
from tests.network.watch import Watch, read
from tests.standin.fabric import add_function, add_interface, add_port, write

SLOT = "pci0000:00/0000:00:01.0/0000:01:00.0"
WORDS = {"counters/port_xmit_data": 10, "counters/port_rcv_data": 3}
OCTETS = {"ip4OutOctets": 30, "ip6OutOctets": 10, "ip4InOctets": 12, "ip6InOctets": 0}
EFA = {"tx_bytes": 40, "rx_bytes": 12, "send_bytes": 1, "rdma_read_resp_bytes": 39, "rdma_read_bytes": 11}


def own(counters, **files):
    return {f"hw_counters/{name}": value for name, value in counters.items()} | files


@pytest.mark.parametrize(
    ("driver", "node_type", "files", "kind"),
    [
        ("mlx5_core", "1: CA", WORDS, "infiniband"),
        ("mlx5_core", "1: CA", WORDS | {"link_layer": "Ethernet"}, "roce"),
        ("hfi1", "1: CA", WORDS, "omnipath"),
        ("efa", "7: unspecified", own(EFA, link_layer="Unknown"), "efa"),
        ("bnxt_en", "1: CA", own({"tx_bytes": 40, "rx_bytes": 12}, link_layer="Ethernet"), "roce"),
        ("ice", "4: RNIC", own(OCTETS, link_layer="Ethernet"), "iwarp"),
        ("ice", "1: CA", own(OCTETS, link_layer="Ethernet"), "roce"),
        ("i40e", "4: RNIC", own(OCTETS) | dict.fromkeys(WORDS, "N/A (no PMA)"), "iwarp"),
        ("erdma", "4: RNIC", own({"tx_bytes_cnt": 40, "rx_bytes_cnt": 12}, link_layer="Ethernet"), "iwarp"),
    ],
)
def test_every_fabric_under_the_name_that_udev_gives_it(tmp_path, driver, node_type, files, kind):
    port = add_port(tmp_path, "rdmap1s0", files=files, function=add_function(tmp_path, SLOT, driver), counters=False)
    write(port.parents[1], {"node_type": node_type})
    link = read(tmp_path)["rdmap1s0:1"]
    assert (link.kind, link.tx_bytes, link.rx_bytes, link.detail) == (kind, 40, 12, None)
    assert (link.driver, link.pci_bus_id) == (driver, "0000:01:00.0")


@pytest.mark.parametrize(
    ("value", "reason"), [("N/A (no PMA)", "no value"), ("", "no value"), (2**32 - 1, "maximum"), (None, "container")]
)
def test_a_counter_without_a_value_is_unknown_with_the_reason(tmp_path, value, reason):
    add_port(tmp_path, files={"counters/port_xmit_data": value})
    other = add_port(tmp_path, "mlx5_1")
    watch = Watch(tmp_path)
    watch.tick()
    write(other, {"counters/port_xmit_data": 5})
    link = watch.tick()["mlx5_0:1"]
    assert (link.tx_bytes, link.tx_bytes_per_s) == (None, None)
    assert reason in link.detail
    assert watch.sent == (20, None)


@pytest.mark.parametrize("value", [5, 2**32 - 9, 10**15], ids=["reset", "wrap", "jump"])
def test_an_interval_with_a_broken_count_has_no_rate_and_no_host_total(tmp_path, value):
    port = add_port(tmp_path, files={"counters/port_xmit_data": 2**32 - 2})
    add_port(tmp_path, "mlx5_1")
    watch = Watch(tmp_path)
    assert watch.tick()["mlx5_0:1"].detail is None
    write(port, {"counters/port_xmit_data": value})
    link = watch.tick()["mlx5_0:1"]
    assert (link.tx_bytes_per_s, link.rx_bytes_per_s, watch.sent[0]) == (None, 0, None)
    assert "reset" in link.detail
    write(port, {"counters/port_xmit_data": value + 2})
    link = watch.tick()["mlx5_0:1"]
    assert (link.tx_bytes_per_s, link.detail, watch.sent[0]) == (8, None, 8)


def test_a_port_may_carry_more_than_the_speed_that_it_states(tmp_path):
    port = add_port(tmp_path, files=own(EFA, link_layer="Unknown", rate="100 Gb/sec (4X EDR)"), counters=False)
    watch = Watch(tmp_path)
    watch.tick()
    write(port, own({"tx_bytes": 40 + 95 * 10**9}))
    link = watch.tick()["mlx5_0:1"]
    assert (link.kind, link.tx_bytes_per_s) == ("efa", 95e9)


def test_a_device_that_vanishes_and_returns_shows_no_spike(tmp_path):
    add_port(tmp_path, "mlx5_1")
    port, watch = add_port(tmp_path), Watch(tmp_path)
    watch.tick()
    shutil.rmtree(port.parents[1])
    assert list(watch.tick()) == ["mlx5_1:1"]
    add_port(tmp_path, files={"counters/port_xmit_data": 10**9})
    assert [watch.tick()["mlx5_0:1"].tx_bytes_per_s for _ in range(2)] == [None, 0]


def test_counters_that_appear_after_their_port_are_found(tmp_path):
    add_port(tmp_path, counters=False)
    watch = Watch(tmp_path)
    assert watch.tick()["mlx5_0:1"].tx_bytes is None
    add_port(tmp_path, files=WORDS)
    assert watch.tick()["mlx5_0:1"].tx_bytes == 40


def test_a_group_that_fails_is_left_alone(tmp_path):
    port = add_port(tmp_path, files={"counters/port_xmit_data": None, "hw_counters/out_of_buffer": 3})
    (port / "counters/port_xmit_data").mkdir()
    watch = Watch(tmp_path)
    assert "fails" in watch.tick()["mlx5_0:1"].detail
    (port / "counters/port_xmit_data").rmdir()
    write(port, {"counters/port_xmit_data": 7})
    link = watch.tick()["mlx5_0:1"]
    assert (link.tx_bytes, link.errors) == (None, {"out_of_buffer": 3})


@pytest.mark.parametrize(("broken", "errors"), [(1, {"link_downed": 0}), (2, None)])
def test_failing_health_counters_are_left_alone_and_cost_no_bytes(tmp_path, broken, errors):
    files = [
        add_port(tmp_path, files=WORDS) / "counters" / name for name in ("symbol_error", "port_xmit_wait")[:broken]
    ]
    for file in files:
        file.mkdir()
    watch = Watch(tmp_path)
    watch.tick()
    for file in files:
        file.rmdir()
        file.write_text("4")
    link = watch.tick()["mlx5_0:1"]
    assert (link.tx_bytes, link.errors) == (40, errors)


def test_health_counters_are_read_seldom_but_at_once_when_the_state_changes(tmp_path):
    port, collector = add_port(tmp_path), RdmaCollector(tmp_path)
    collector.read()
    write(port, {"counters/link_downed": 1})
    assert collector.read(health_age_s=3600)[0].link.errors == {"link_downed": 0}
    write(port, {"state": "1: DOWN"})
    assert collector.read(health_age_s=3600)[0].link.errors == {"link_downed": 1}


def test_soft_roce_takes_its_share_of_its_interface(tmp_path):
    port = add_port(tmp_path, "rxe0", files=own({"sent_pkts": 0, "rcvd_pkts": 0}), counters=False)
    write(port.parents[1], {"parent": "eth0"})
    interface = add_interface(tmp_path, "eth0", {"statistics/tx_packets": 0, "statistics/rx_packets": 0})
    watch = Watch(tmp_path)
    watch.tick()
    write(interface, {"statistics/tx_packets": 10, "statistics/tx_bytes": 9000})
    watch.tick()
    assert watch.sent == (0, 9000)
    write(port, own({"sent_pkts": 30}))
    write(interface, {"statistics/tx_packets": 50, "statistics/tx_bytes": 49_000})
    assert watch.tick()["rxe0:1"].estimated
    assert watch.sent == (30_000, 10_000)


def test_ports_are_in_natural_order(tmp_path):
    for number in (10, 2):
        add_port(tmp_path, f"mlx5_{number}", files={"rate": "2.5 Gb/sec (1X SDR)"})
    speeds = [(name, link.speed_bits_per_s) for name, link in read(tmp_path).items()]
    assert speeds == [("mlx5_2:1", 2.5e9), ("mlx5_10:1", 2.5e9)]


def test_no_device_is_a_gap(tmp_path):
    with pytest.raises(SourceError, match="No InfiniBand"):
        RdmaCollector(tmp_path).read()
