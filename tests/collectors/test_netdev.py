from mltop.collectors.netdev import NetdevCollector
from tests.standin.fabric import add_interface


def read(sysfs):
    return {reading.link.name: reading.link for reading in NetdevCollector(sysfs).read()}


def test_only_hardware_counts_on_a_host(tmp_path):
    add_interface(tmp_path, "eth0", {"statistics/tx_bytes": 9, "statistics/rx_errors": 2})
    add_interface(tmp_path, "ib0", {"type": 32})
    add_interface(tmp_path, "ib0.8001", {"type": 32, "parent": "ib0"})
    add_interface(tmp_path, "eth0.7", {"lower_eth0": ""}, physical=False)
    add_interface(tmp_path, "veth1", physical=False)
    add_interface(tmp_path, "lo", {"type": 772}, physical=False)
    (tmp_path / "class/net/bonding_masters").touch()
    links = read(tmp_path)
    assert {name: link.counted for name, link in links.items()} == {
        "eth0": True,
        "ib0": True,
        "ib0.8001": False,
        "eth0.7": False,
        "veth1": False,
    }
    assert (links["eth0"].tx_bytes, links["eth0"].errors, links["eth0"].speed_bits_per_s) == (9, {"rx_errors": 2}, 25e9)
    assert links["ib0"].kind == "ipoib"


def test_in_a_container_its_veth_counts(tmp_path):
    add_interface(tmp_path, "eth0", {"speed": -1}, physical=False)
    link = read(tmp_path)["eth0"]
    assert (link.counted, link.speed_bits_per_s) == (True, None)
