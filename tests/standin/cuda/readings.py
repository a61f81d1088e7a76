"""Turns what a simulated GPU did into what NVML shows of it. The figures are invented, in the spirit of an H100."""

from typing import NamedTuple

from tests.standin.driver import MIB, Gpm


class Load(NamedTuple):
    """What a GPU shows while it runs one kind of kernel."""

    sm: float
    tensor: float
    dram: float
    power_w: float


# In the order of `enum Kind`. All but a copy are 100% utilization.
LOADS = {
    "matmul": Load(95, 70, 35, 660),
    "elementwise": Load(60, 0, 70, 380),
    "copy": Load(0, 0, 2, 130),
    "collective": Load(12, 0, 8, 190),
    "waiting": Load(12, 0, 0, 125),
}
# A GPU's timers: one for each kind, and the time with any kernel, and in collectives that leave the node.
TIMERS = (*LOADS, "busy", "network")
IDLE_POWER_W = 110
LINK_BYTES_PER_S = 40e9


def show(gpu, loads, shares, spent_s):
    """Sets a stand-in GPU's figures from its timers' shares of the last sample, and its counters from their totals."""
    speed = gpu.sm_clock_mhz / gpu.max_sm_clock_mhz
    sm, tensor, dram = (min(sum(shares[kind] * load[i] for kind, load in loads.items()), 100) for i in range(3))
    extra_w = sum(shares[kind] * (load.power_w - IDLE_POWER_W) for kind, load in loads.items())
    gpu.util, gpu.memory_util = round(100 * min(shares["busy"], 1)), round(dram * speed)
    gpu.power_mw = min(round(1000 * (IDLE_POWER_W + extra_w * speed)), gpu.power_limit_mw)
    gpu.nvlink_tx_kib = gpu.nvlink_rx_kib = round(_nvlink_bytes(spent_s) / 1024)
    mib_s = _nvlink_bytes(shares) / MIB
    gpu.gpm = gpu.gpm and Gpm(
        sm=sm, tensor=tensor, dram=dram * speed, occupancy=sm / 3, nvlink_tx_mib_s=mib_s, nvlink_rx_mib_s=mib_s
    )


def _nvlink_bytes(timers):
    return max(timers["collective"] - timers["network"], 0) * LINK_BYTES_PER_S
