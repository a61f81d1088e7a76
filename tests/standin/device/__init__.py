"""Simulated asynchronous GPUs for real PyTorch processes. Nothing here is measured on hardware.

    with SimulatedNode(tmp_path, ranks=2) as node:
        node.start(programs, "device_loop.py")
        found = node.snapshot("--sysfs", node.sysfs, "--pid", ...)

A job calls `on_device.attach()`, and from then on its ops are kernels too: they join a bounded queue and return, as
collectives do, while `.item()`, a blocking `.to()` and a full queue spin in C. The time that each GPU spends on each
kind of kernel drives the stand-in driver and an InfiniBand port. With SIMULATED_BLOCKING_SYNC set, a job sleeps
instead of spinning, as under `cudaDeviceScheduleBlockingSync`.

Unlike CUDA, each GPU has one stream, so collectives never overlap compute; backward runs on the calling thread; and a
kernel's time depends on its kind, not on its size.
"""

import ctypes
import functools
import importlib.util
import mmap
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from tests import needs
from tests.running import JOBS
from tests.standin.driver import GIB, Gpm, Gpu, Proc
from tests.standin.fabric import add_port, write
from tests.standin.node import Node


class Load(NamedTuple):
    """What a GPU shows while it runs one kind of kernel. The figures are invented, in the spirit of an H100."""

    sm: float
    tensor: float
    dram: float
    power_w: float


# In the order of `enum Kind`. Any of them is 100% utilization.
LOADS = {
    "matmul": Load(95, 70, 35, 660),
    "elementwise": Load(60, 0, 70, 380),
    "copy": Load(0, 0, 2, 130),
    "collective": Load(12, 0, 8, 190),
    "waiting": Load(12, 0, 0, 125),
}
IDLE_POWER_W = 110
PORT_BYTES_PER_S = 40e9
_SAMPLE_S, _PUBLISH_S = 1.0, 0.1


class SimulatedNode(Node):
    def __init__(self, folder, ranks=1, *, gpm=True, loads=None, **seconds):
        """`seconds` sets a kernel's time by its kind, and `loads` replaces entries of LOADS."""
        super().__init__(folder, *(Gpu(gpm=Gpm() if gpm else None) for _ in range(ranks)))
        self.sysfs, self.pids, self._file = folder / "sys", [], folder / "node"
        self.ports = [add_port(self.sysfs, f"mlx5_{rank}") for rank in range(ranks)]
        self.memory_bytes, self._loads, self._speeds = [60 * GIB] * ranks, LOADS | (loads or {}), [1] * ranks
        self._seconds = {"matmul": 0.01, "elementwise": 1e-5, "copy": 1e-4, "collective": 0.005} | seconds
        self._engine = ctypes.CDLL(str(_build("engine.c")))
        self._engine.spent.restype = ctypes.c_double
        self._file.write_bytes(bytes(self._engine.node_size()))
        with self._file.open("r+b") as file:
            self._node = ctypes.byref(ctypes.c_char.from_buffer(mmap.mmap(file.fileno(), 0)))
        for rank in range(ranks):
            self.set_times(rank, **self._seconds)
        self._ended = threading.Event()
        self._threads = [
            threading.Thread(target=self._engine.run, args=(self._node, ranks)),
            threading.Thread(target=self._publish),
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._engine.end(self._node)
        for thread in self._threads:
            thread.join()

    def set_times(self, rank, **seconds):
        for kind, takes in seconds.items():
            self._engine.set_time(self._node, rank, list(LOADS).index(kind), ctypes.c_double(takes))

    def set_clock(self, rank, mhz):
        """Compute slows down with the clock, and draws less power."""
        gpu = self.driver.gpus[rank]
        gpu.sm_clock_mhz = gpu.graphics_clock_mhz = mhz
        speed = self._speeds[rank] = mhz / gpu.max_sm_clock_mhz
        self.set_times(rank, **{kind: self._seconds[kind] / speed for kind in ("matmul", "elementwise")})

    def set_remote_step(self, seconds):
        """Ranks on other nodes come to each collective this long after the last one. With infinity, it hangs."""
        self._engine.set_remote_step(self._node, ctypes.c_double(seconds))

    @property
    def job_env(self):
        """What `on_device.attach()` needs, besides RANK."""
        return {"SIMULATED_HOST": str(_build("host.cpp")), "SIMULATED_NODE": str(self._file)}

    def start(self, programs, job, *arguments):
        """A process for each GPU. It returns once each has printed a line, and a sample covers their work."""
        count = len(self.ports)
        env = self.job_env | {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        command = sys.executable, JOBS / job, *arguments
        ranks = [programs.start(*command, env=env | {"RANK": str(rank)}) for rank in range(count)]
        assert all(rank.stdout.readline() for rank in ranks), "a rank ended"
        self.pids = [rank.pid for rank in ranks]
        time.sleep(_SAMPLE_S + _PUBLISH_S)

    def spent(self, rank):
        """The truth: seconds so far by kind of kernel."""
        return {kind: self._engine.spent(self._node, rank, number) for number, kind in enumerate(LOADS)}

    def _publish(self):
        recent = deque([(time.monotonic(), [self.spent(rank) for rank in range(len(self.ports))])])
        while not self._ended.wait(_PUBLISH_S):
            now, spent = time.monotonic(), [self.spent(rank) for rank in range(len(self.ports))]
            recent.append((now, spent))
            while now - recent[1][0] > _SAMPLE_S:
                recent.popleft()
            then, before = recent[0]
            for rank, port in enumerate(self.ports):
                self._show(rank, {kind: (spent[rank][kind] - before[rank][kind]) / (now - then) for kind in LOADS})
                words = round(spent[rank]["collective"] * PORT_BYTES_PER_S / 4)
                write(port, {"counters/port_xmit_data": words, "counters/port_rcv_data": words})
            self.driver.save()

    def _show(self, rank, shares):
        gpu, busy = self.driver.gpus[rank], min(sum(shares.values()), 1)
        load = Load(*(sum(shares[kind] * each[field] for kind, each in self._loads.items()) for field in range(4)))
        speed = self._speeds[rank]
        load = load._replace(dram=load.dram * speed, power_w=load.power_w * speed + IDLE_POWER_W * busy * (1 - speed))
        gpu.util, gpu.memory_util = round(100 * busy), round(load.dram)
        gpu.power_mw = round(1000 * (load.power_w + IDLE_POWER_W * (1 - busy)))
        gpu.gpm = gpu.gpm and Gpm(sm=load.sm, tensor=load.tensor, dram=load.dram, occupancy=load.sm / 3)
        alive = [pid for pid in self.pids[rank : rank + 1] if Path(f"/proc/{pid}/exe").exists()]
        gpu.processes = [Proc(pid, memory=self.memory_bytes[rank], sm_util=gpu.util) for pid in alive]


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="simulated-device-")


@functools.cache
def _build(name):
    library, torch = Path(_folder().name, f"{name}.so"), Path(importlib.util.find_spec("torch").origin).parent
    if name.endswith(".c"):
        compiler, flags = "cc", ["-O2", "-lm"]
    else:
        compiler = "c++"
        flags = ["-std=c++20", "-DNDEBUG", "-isystem", torch / "include", "-L", torch / "lib", "-ltorch_cpu", "-lc10"]
    source = Path(__file__).with_name(name)
    subprocess.run([needs.program(compiler), "-Wall", "-shared", "-fPIC", "-o", library, source, *flags], check=True)
    return library
