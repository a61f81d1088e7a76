"""Trees that were copied from real machines."""

import pytest

from tests import needs
from tests.network.watch import read, troubles
from tests.running import run

GIGABITS = {
    "procfs": {
        "hfi1_0:1": ("omnipath", 100),
        "mlx4_0:1": ("infiniband", 40),
        "mlx4_0:2": ("infiniband", 40),
        "mlx5_0:1": ("infiniband", 25),
    },
    "node_exporter": {"i40iw0:1": ("iwarp", 10), "mlx4_0:1": ("infiniband", 40), "mlx4_0:2": ("infiniband", 40)},
    "gpud-h100": {f"mlx5_{number}:1": ("infiniband", 400) for number in (0, 1, 4, 5, 6, 7, 8, 9)}
    | {"mlx5_bond_0:1": ("roce", 200)},
}


@pytest.mark.slow
@pytest.mark.parametrize("tree", GIGABITS)
def test_each_port_has_its_kind_its_speed_and_four_bytes_to_the_word(tree):
    sysfs = needs.captures(f"rdma-sysfs/{tree}")
    links = read(sysfs)
    assert {name: (link.kind, link.speed_bits_per_s / 1e9) for name, link in links.items()} == GIGABITS[tree]
    for name, link in links.items():
        port = sysfs / "class/infiniband" / name.replace(":", "/ports/")
        for way, found in (("xmit", link.tx_bytes), ("rcv", link.rx_bytes)):
            words = sorted(port.glob(f"counters*/port_{way}_data*"), key=lambda file: file.name)[-1].read_text()
            assert found == (None if "N/A" in words else 4 * int(words))
        assert all(trouble.severity == "info" for trouble in link.troubles), "old errors are no alarm"
    table = run("--once", "--sysfs", sysfs).stdout
    assert all(name in table for name in links)


def test_saturated_counters_are_named():
    link = read(needs.captures("rdma-sysfs/gpud-h100"))["mlx5_1:1"]
    assert link.errors["link_downed"] == 255
    assert troubles(link) == {"saturated": "info"}
    assert set(link.troubles[0].counters) == {"link_downed", "excessive_buffer_overrun_errors"}


def test_a_port_without_values_is_unknown():
    link = read(needs.captures("rdma-sysfs/node_exporter"))["i40iw0:1"]
    assert (link.tx_bytes, link.errors, link.detail) == (None, None, "Its driver gives no value for a byte counter.")
