from mltop.collectors.netdev import NetdevCollector
from tests.standin.fabric import add_interface, add_veth, write


def test_many_veths_are_read_in_rotation_and_the_hardware_in_every_tick(tmp_path):
    folders = [add_interface(tmp_path, "eth0"), *(add_veth(tmp_path, f"veth{number}") for number in range(130))]
    collector = NetdevCollector(tmp_path)

    def fresh(tick, health_age_s=3600):
        for folder in folders:
            write(folder, {"statistics/tx_bytes": tick})
        return {each.link.name for each in collector.read(health_age_s) if each.link.tx_bytes == tick}

    first, second, *turns = map(fresh, range(1, 6))
    assert first == second == set().union(*turns) == {folder.name for folder in folders}
    assert all("eth0" in each and len(each) <= 65 for each in turns)
    assert fresh(6, health_age_s=0) == first  # as at the end of a measurement
