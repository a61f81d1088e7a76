"""The CPU that the overview and the network screen take on a host with many links: python -m benchmarks.network_screen

The links are a synthetic sysfs tree, like a Kubernetes node's: 8 InfiniBand ports, 6 Ethernet ports and 300 veths.
All their counters grow each second. The GPUs are a stand-in. It needs a quiet machine.
"""

import contextlib
import itertools
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.busy_node import busy_node
from benchmarks.peers import MLTOP, PROCESS_ROW
from benchmarks.pseudo_terminal import InTerminal
from tests.standin.fabric import add_interface, add_port, add_veth, write

PORTS, INTERFACES, VETHS, PROCESSES = 8, 6, 300, 8
WARM_UP_S, MEASURE_S = 10, 30


@contextlib.contextmanager
def busy_links():
    """Yields the tree's folder."""
    ended = threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        sysfs = Path(folder)
        ports = [add_port(sysfs, f"mlx5_{number}") for number in range(PORTS)]
        interfaces = [add_interface(sysfs, f"eth{number}") for number in range(INTERFACES)]
        interfaces += [add_veth(sysfs, f"veth{number}") for number in range(VETHS)]

        def keep_counting():
            for second in itertools.count(1):
                for port in ports:
                    write(port / "counters", dict.fromkeys(("port_xmit_data", "port_rcv_data"), second * 10**9))
                for number, each in enumerate(interfaces, 1):
                    write(each / "statistics", dict.fromkeys(("tx_bytes", "rx_bytes"), second * number * 10**4))
                if ended.wait(1 - time.monotonic() % 1):
                    return

        (counting := threading.Thread(target=keep_counting)).start()
        try:
            yield sysfs
        finally:
            ended.set()
            counting.join()


def main():
    with busy_node(PROCESSES) as driver, busy_links() as sysfs:
        command = [*MLTOP, "--sysfs", sysfs]
        with InTerminal(command, driver.env) as overview, InTerminal(command, driver.env) as network:
            screens = {"Overview": overview, "Network": network}
            for each in screens.values():
                each.wait_for(PROCESS_ROW)
            network.answer_s(b"N", rb"of %d" % (PORTS + INTERFACES + VETHS))
            time.sleep(WARM_UP_S)
            before = {name: each.cpu_s() for name, each in screens.items()}
            time.sleep(MEASURE_S)
            print("| Screen | CPU, % of a core | PSS, MiB |\n|---|---|---|")
            for name, each in screens.items():
                cpu_pct = 100 * (each.cpu_s() - before[name]) / MEASURE_S
                print(f"| {name} | {cpu_pct:.2f} | {each.pss_bytes() / 2**20:.0f} |")


if __name__ == "__main__":
    main()
