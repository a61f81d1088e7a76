"""Links form a tree, and each byte counts once. The trees are synthetic."""

import pytest

from mltop.model.gpu import Gpu
from mltop.model.readings import GpuReading
from tests.network.watch import Watch, read
from tests.standin.fabric import add_function, add_interface, add_port, add_stacked, add_veth, write

CARD = "pci0000:00/0000:00:01.0/0000:01:00"
ROCE = {"link_layer": "Ethernet"}


def after_sending(sysfs, sizes):
    watch = Watch(sysfs)
    watch.tick()
    for name, size in sizes.items():
        if ":" in name:
            write(sysfs / "class/infiniband" / name.replace(":", "/ports/"), {"counters/port_xmit_data": size // 4})
        else:
            write(sysfs / "class/net" / name, {"statistics/tx_bytes": size})
    return watch, watch.tick()


def test_a_bond_with_a_vlan_and_roce_on_it(tmp_path):
    for name in ("eth0", "eth1", "eth2"):
        add_interface(tmp_path, name)
    add_interface(tmp_path, "lo", {"type": 772}, physical=False)
    add_stacked(tmp_path, "bond0", "bond", "eth0", "eth2")
    add_stacked(tmp_path, "bond0.7", "vlan", "bond0")
    (tmp_path / "class/net/bonding_masters").touch()
    add_port(tmp_path, "mlx5_bond_0", files=ROCE | {"gid_attrs/ndevs/0": "bond0"})
    watch, links = after_sending(tmp_path, {"eth0": 60, "eth2": 40, "bond0": 100, "bond0.7": 90, "mlx5_bond_0:1": 800})
    assert watch.sent == (800, 100)
    assert watch.tree == ["eth0", "eth2", "└ bond0", "  ├ mlx5_bond_0:1", "  └ bond0.7", "eth1"]
    assert [links[name].virtual for name in ("eth0", "bond0", "bond0.7")] == [None, "bond", "vlan"]


def test_ipoib_is_ip_and_is_taken_out_of_its_port(tmp_path):
    card = add_function(tmp_path, f"{CARD}.0")
    for number in (1, 2):
        add_port(tmp_path, "mlx4_0", number, function=card)
        add_interface(tmp_path, f"ib{number - 1}", {"type": 32, "dev_port": number - 1}, function=card)
    add_interface(tmp_path, "ib1.8001", {"type": 32, "dev_port": 1, "parent": "ib1"}, function=card)
    add_interface(tmp_path, "eth0")
    watch, links = after_sending(tmp_path, {"mlx4_0:1": 400, "mlx4_0:2": 1000, "ib1": 100, "ib1.8001": 200, "eth0": 7})
    assert watch.tree == ["mlx4_0:1", "└ ib0", "mlx4_0:2", "└ ib1", "  └ ib1.8001", "eth0"]
    assert watch.sent == (1100, 307), "a child has counters of its own, apart from its parent's"
    assert (links["ib1.8001"].kind, links["ib1.8001"].virtual, links["mlx4_0:2"].tx_bytes_per_s) == (
        "ipoib",
        "partition",
        1000,
    )


def test_virtual_functions_add_their_bytes_but_not_their_errors(tmp_path):
    physical = add_function(tmp_path, f"{CARD}.0")
    virtual = add_function(tmp_path, f"{CARD}.2", physical=physical)
    for name, function in (("mlx5_0", physical), ("mlx5_2", virtual)):
        add_port(tmp_path, name, files={"counters/symbol_error": 9, "hw_counters/out_of_buffer": 1}, function=function)
    watch, links = after_sending(tmp_path, {"mlx5_0:1": 400, "mlx5_2:1": 40})
    assert (watch.sent[0], watch.tree) == (440, ["mlx5_0:1", "└ mlx5_2:1"])
    assert (links["mlx5_2:1"].virtual, links["mlx5_2:1"].errors) == ("vf", {"out_of_buffer": 1})
    assert links["mlx5_0:1"].errors["symbol_error"] == 9


@pytest.mark.parametrize(("switch", "uplink_bytes"), [(False, 10), (True, 10 + 5 + 400 + 40)])
def test_roce_on_virtual_functions(tmp_path, switch, uplink_bytes):
    physical = add_function(tmp_path, f"{CARD}.0")
    virtual = add_function(tmp_path, f"{CARD}.2", physical=physical)
    for port, interface, function in (("mlx5_0", "eth0", physical), ("mlx5_2", "eth0v0", virtual)):
        add_port(tmp_path, port, files=ROCE, function=function)
        add_interface(tmp_path, interface, {"phys_port_name": "p0"}, function=function)
    sizes = {"eth0": uplink_bytes, "eth0v0": 5, "mlx5_0:1": 400, "mlx5_2:1": 40}
    if switch:
        add_interface(tmp_path, "eth0r0", {"phys_port_name": "pf0vf0"}, function=physical)
        sizes["eth0r0"] = 45
    watch, _ = after_sending(tmp_path, sizes)
    assert watch.sent == (440, 15)
    assert watch.tree == ["eth0", "├ mlx5_0:1", *["├ eth0r0"] * switch, "└ eth0v0", "  └ mlx5_2:1"]


def test_containers_hang_under_their_bridge_and_are_not_counted(tmp_path):
    add_interface(tmp_path, "eth0")
    add_veth(tmp_path, "veth1")
    add_stacked(tmp_path, "docker0", "bridge", "veth1")
    watch, links = after_sending(tmp_path, {"eth0": 50, "docker0": 50, "veth1": 50})
    assert (watch.sent, watch.tree) == ((None, 50), ["eth0", "docker0", "└ veth1"])
    assert (links["veth1"].virtual, links["veth1"].speed_bits_per_s) == ("veth", None)


def test_the_busy_veth_comes_first(tmp_path):
    for number in range(3):
        add_veth(tmp_path, f"veth{number}")
    add_stacked(tmp_path, "docker0", "bridge", "veth0", "veth1", "veth2")
    assert after_sending(tmp_path, {"veth2": 10**8})[0].tree == ["docker0", "├ veth2", "├ veth0", "└ veth1"]


def test_in_a_container_its_veth_counts(tmp_path):
    add_veth(tmp_path, "eth0")
    assert after_sending(tmp_path, {"eth0": 50})[0].sent == (None, 50)


def test_on_azure_the_synthetic_interface_counts_and_not_its_function(tmp_path):
    add_interface(tmp_path, "enP1s1")
    add_interface(tmp_path, "eth0", {"lower_enP1s1": ""}, function=add_function(tmp_path, "vmbus/a", "hv_netvsc"))
    watch, _ = after_sending(tmp_path, {"eth0": 100, "enP1s1": 90})
    assert (watch.sent, watch.tree) == ((None, 100), ["eth0", "└ enP1s1"])


def test_links_that_name_each_other_are_still_listed(tmp_path):
    add_stacked(tmp_path, "a", "vlan", "b")
    add_stacked(tmp_path, "b", "vlan", "a")
    assert after_sending(tmp_path, {})[0].tree == ["a", "b"]


SWITCH = "pci0000:10/0000:10:01.0/0000:11:00.0"


@pytest.mark.parametrize(
    ("path", "numa_node", "nearest"),
    [
        (f"{SWITCH}/0000:12:02.0/0000:1a:00.0", 0, ((0,), "PIX")),
        (f"{SWITCH}/0000:12:03.0/0000:1b:00.0/0000:1c:00.0/0000:1d:00.0", 0, ((0,), "PXB")),
        ("pci0000:10/0000:10:02.0/0000:1e:00.0", 0, ((0,), "PHB")),
        ("pci0000:90/0000:90:01.0/0000:91:00.0", 1, ((1,), "NODE")),
        ("pci0000:a0/0000:a0:01.0/0000:a1:00.0", 2, ((0, 1), "SYS")),
    ],
)
def test_the_nearest_gpu(tmp_path, path, numa_node, nearest):
    places = f"{SWITCH}/0000:12:00.0/0000:18:00.0", "pci0000:80/0000:80:01.0/0000:81:00.0"
    gpus = []
    for index, place in enumerate(places):
        add_function(tmp_path, place, "nvidia", {"class": "0x030200", "numa_node": index})
        gpu = Gpu(index=index, uuid=f"GPU-{index}", vendor="nvidia", pci_bus_id=place.rpartition("/")[2])
        gpus.append(GpuReading(gpu=gpu, read_at=1))
    add_port(tmp_path, function=add_function(tmp_path, path, files={"numa_node": numa_node}))
    link = Watch(tmp_path).tick(gpus=tuple(gpus))["mlx5_0:1"]
    assert (link.nearest_gpus, link.gpu_distance) == nearest
    assert read(tmp_path)["mlx5_0:1"].nearest_gpus == ()
