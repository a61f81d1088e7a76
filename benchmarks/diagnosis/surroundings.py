"""What is done to a job from outside: to its processes, its storage, and its simulated GPUs and ports."""

import math
import os
import signal
import sys

import psutil

from benchmarks.diagnosis.stage import ADDRESSES
from tests.running import eventually
from tests.standin.driver import GPU_IS_LOST, Fault
from tests.standin.fabric import add_port, write

# NVML's clock event reasons.
APPLICATION_CLOCKS, POWER_CAP, HARDWARE_SLOWDOWN, HARDWARE_THERMAL = 0x2, 0x4, 0x8, 0x40
STRIKES_AT_S, CHANGES_AT_S = 3, 60
_DRAIN = """
import os, time
pipe = os.open("checkpoint.pt", os.O_RDWR)
while True:
    time.sleep(len(os.read(pipe, 2**16)) / {})
"""
_SERVE = """
import socket
server = socket.create_server(("{}", 9000))
print(flush=True)
client, _ = server.accept()
while True:
    client.sendall(bytes(2**20))
"""


def storage(bytes_per_s):
    """Simulated network storage: the checkpoint file is a pipe that drains at this rate."""

    def mount(stage):
        os.mkfifo(stage.folder / "checkpoint.pt")
        stage.spawn(sys.executable, "-c", _DRAIN.format(bytes_per_s))

    return mount


def pin(hogs):
    """Confines the job to one core, with that many busy processes."""

    def confine(stage):
        core = min(os.sched_getaffinity(0))
        for thread in psutil.Process(stage.pids[0]).threads():
            os.sched_setaffinity(thread.id, {core})
        for _ in range(hogs):
            stage.spawn("taskset", "--cpu-list", core, "sh", "-c", "while :; do :; done")

    return confine


def stop_last_rank(stage):
    os.kill(stage.pids[-1], signal.SIGSTOP)


def kill_last_rank(stage):
    stage.ranks[-1].kill()
    stage.ranks[-1].wait()
    stage.pids.pop()


def orphan_worker(stage):
    """A forked worker keeps its dead parent's context alive. The driver goes on counting that memory."""
    (worker,) = eventually(psutil.Process(stage.pids[0]).children)
    kill_last_rank(stage)
    stage.pids = [worker.pid]


def no_nvml(stage):
    """As in a container that was given CUDA, but not the driver's other libraries."""
    stage.mltop_env = None


def two_hosts(stage):
    stage.add_hosts()


def two_hosts_with_idle_rdma(stage):
    stage.add_hosts()
    stage.sysfs = stage.folder / "sys"
    for number in range(2):
        add_port(stage.sysfs, f"mlx5_{number}")


def dataset_server(stage):
    stage.add_hosts()
    stage.wait_for_line(stage.spawn(*stage.on_host(1), sys.executable, "-c", _SERVE.format(ADDRESSES[1])))


def clock(rank, mhz, reasons, temperature_c=60):
    def slow_down(stage):
        stage.node.set_clock(rank, mhz)
        gpu = stage.node.driver.gpus[rank]
        gpu.clock_reasons, gpu.temperature_c = reasons, temperature_c

    return slow_down


def clock_later(first_mhz, later_mhz):
    """Changes GPU 0's clock halfway through a long watch."""
    return lambda stage, seconds: stage.node.set_clock(0, first_mhz if seconds < CHANGES_AT_S else later_mhz)


def power_cap(stage):
    for rank, gpu in enumerate(stage.node.driver.gpus):
        clock(rank, 1740 - 45 * rank, POWER_CAP, temperature_c=76)(stage)
        gpu.power_limit_mw = 560_000


def remote_step(seconds):
    return lambda stage: stage.node.set_remote_step(seconds)


def long_kernels(stage):
    stage.node.set_times(0, matmul=3)


def lose_gpu(stage, seconds):
    if seconds > STRIKES_AT_S:
        stage.node.driver.gpus[1].faults = {"*": Fault(GPU_IS_LOST)}
        stage.node.set_times(1, matmul=math.inf)


def raise_xid(stage, seconds):
    """Xid 119: the GPU's firmware no longer answers. Nothing ends there, and so no collective does."""
    gpu = stage.node.driver.gpus[1]
    if seconds > STRIKES_AT_S and not gpu.xids:
        gpu.xids.append(119)
        stage.node.set_remote_step(math.inf)


def uncorrected_ecc(stage, seconds):
    gpu = stage.node.driver.gpus[1]
    gpu.ecc_uncorrected = gpu.ecc_uncorrected_aggregate = 2 * (seconds > STRIKES_AT_S)


def old_ecc(stage):
    """From before the last reset, apart from a few that were corrected."""
    gpu = stage.node.driver.gpus[0]
    gpu.ecc_corrected, gpu.ecc_corrected_aggregate, gpu.ecc_uncorrected_aggregate = 14, 3100, 2
    gpu.remapped_uncorrected = 1


def pull_cable(stage, seconds):
    if seconds > STRIKES_AT_S:
        write(stage.node.ports[1], {"state": "1: DOWN", "phys_state": "2: Polling", "counters/link_downed": 1})
        stage.node.set_remote_step(math.inf)


def symbol_errors(stage, seconds):
    errors = {"counters/symbol_error": int(120 * seconds), "counters/port_rcv_errors": int(15 * seconds)}
    write(stage.node.ports[1], errors)


def old_link_errors(stage):
    errors = {"symbol_error": 5200, "port_rcv_errors": 310, "link_downed": 4, "port_xmit_discards": 77}
    write(stage.node.ports[0], {f"counters/{name}": total for name, total in errors.items()})


def slow_port(stage):
    for port in stage.node.ports:
        write(port.parents[1], {"board_id": "MT_0000000838"})
    write(stage.node.ports[1], {"rate": "100 Gb/sec (1X NDR)"})


def uncabled_port(stage):
    add_port(
        stage.sysfs, "mlx5_8", files={"state": "1: DOWN", "phys_state": "3: Disabled", "rate": "10 Gb/sec (4X SDR)"}
    )


def slow_storage_port(stage):
    """Another model of card, for another purpose."""
    for port in stage.node.ports:
        write(port.parents[1], {"board_id": "MT_0000000838"})
    port = add_port(stage.sysfs, "mlx5_8", files={"rate": "100 Gb/sec (4X EDR)"})
    write(port.parents[1], {"board_id": "MT_0000000008"})
