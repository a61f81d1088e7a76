import pytest

from mltop.collectors.rdma import RdmaCollector
from mltop.model.readings import SourceError
from tests import needs
from tests.standin.fabric import add_port, write


def read(sysfs):
    return {reading.link.name: reading.link for reading in RdmaCollector(sysfs).read()}


def test_data_counters_count_words_of_four_bytes(tmp_path):
    add_port(tmp_path, files={"counters/port_xmit_data": 10, "counters/port_rcv_data": 3, "counters/link_downed": 2})
    link = read(tmp_path)["mlx5_0:1"]
    assert (link.tx_bytes, link.rx_bytes, link.errors, link.detail) == (40, 12, {"link_downed": 2}, None)


def test_efa_counts_bytes(tmp_path):
    missing = dict.fromkeys(("counters/port_xmit_data", "counters/port_rcv_data", "counters/link_downed"))
    counters = {"hw_counters/tx_bytes": 10, "hw_counters/rx_bytes": 3, "link_layer": "Unknown"}
    device = add_port(tmp_path, "rdmap0s31", files=missing | counters).parents[1] / "device"
    device.mkdir()
    (device / "driver").symlink_to("../../bus/pci/drivers/efa")
    link = read(tmp_path)["rdmap0s31:1"]
    assert (link.kind, link.tx_bytes, link.rx_bytes, link.errors) == ("efa", 10, 3, None)


@pytest.mark.parametrize(
    ("value", "reason"), [("N/A (no PMA)", "no value"), ("", "no value"), (2**32 - 1, "maximum"), (None, "container")]
)
def test_a_counter_without_a_value_is_unknown_with_the_reason(tmp_path, value, reason):
    add_port(tmp_path, files={"counters/port_xmit_data": value})
    add_port(tmp_path, "mlx5_1")
    links = read(tmp_path)
    assert links["mlx5_0:1"].tx_bytes is None
    assert reason in links["mlx5_0:1"].detail
    assert links["mlx5_1:1"].tx_bytes == 0


def test_a_counter_that_fails_is_left_alone(tmp_path):
    port = add_port(tmp_path, files={"counters/port_xmit_data": None})
    (port / "counters/port_xmit_data").mkdir()
    collector = RdmaCollector(tmp_path)
    assert "fails" in collector.read()[0].link.detail
    (port / "counters/port_xmit_data").rmdir()
    write(port, {"counters/port_xmit_data": 7})
    assert collector.read()[0].link.tx_bytes is None


def test_ports_are_in_natural_order(tmp_path):
    for number in (10, 2):
        add_port(tmp_path, f"mlx5_{number}", files={"rate": "2.5 Gb/sec (1X SDR)"})
    assert {name: link.speed_bits_per_s for name, link in read(tmp_path).items()} == {
        "mlx5_2:1": 2.5e9,
        "mlx5_10:1": 2.5e9,
    }
    assert list(read(tmp_path)) == ["mlx5_2:1", "mlx5_10:1"]


def test_no_device_is_a_gap(tmp_path):
    with pytest.raises(SourceError, match="No InfiniBand"):
        read(tmp_path)


def test_a_captured_h100_node():
    links = read(needs.captures("rdma-sysfs/gpud-h100"))
    rails = [link for link in links.values() if link.kind == "infiniband"]
    assert [link.speed_bits_per_s for link in rails] == [400e9] * 8
    assert links["mlx5_bond_0:1"].kind == "roce"
    assert links["mlx5_1:1"].errors["link_downed"] == 255


def test_a_captured_old_kernel_is_read_from_its_64_bit_counters():
    sysfs = needs.captures("rdma-sysfs/node_exporter")
    words = int((sysfs / "class/infiniband/mlx4_0/ports/1/counters_ext/port_xmit_data_64").read_text())
    links = read(sysfs)
    assert links["mlx4_0:1"].tx_bytes == 4 * words
    assert links["i40iw0:1"].tx_bytes is None
