"""Readings of a made-up node: eight GPUs run one job, and now and then rank 3's loader falls behind."""

import random
from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta

from msgspec.structs import replace

from mltop.feeds.demo import programs
from mltop.feeds.demo.network import DemoNetwork, read_nccl
from mltop.model.gpu import Gpu
from mltop.model.nccl import NcclReading
from mltop.model.process import OsThread, Owner, Process, ProcessKey
from mltop.model.readings import (
    GpuClient,
    GpuReading,
    HostReading,
    ProcessReading,
    Readings,
    StackReading,
    ThreadReading,
)
from mltop.model.snapshot import Source

GIB = 2**30
LAUNCHER_PID, FIRST_RANK_PID, NEIGHBOUR_PID = 48190, 48211, 51002
RANKS, SLOW_RANK = 8, 3
# Simulated time starts in a healthy stretch, and the slow one begins well before the first snapshot is shown.
WARM_UP_S = 120
_CYCLE_S, _HEALTHY_S = 240, 104
_SEED = 7
_SOURCES = ("nvml", "host", "processes", "rdma", "rdma_users", "netdev", "tcp", "nccl", "stacks")


class DemoNode:
    def __init__(self, first_shown: datetime) -> None:
        self._epoch = first_shown - timedelta(seconds=WARM_UP_S)
        self._chance = random.Random(_SEED)
        self._totals: defaultdict[object, float] = defaultdict(float)
        self._previous = self.now = 0.0
        self._network = DemoNetwork(self._count, random.Random(_SEED))

    @property
    def _slow(self) -> bool:
        return self.now % _CYCLE_S > _HEALTHY_S

    def advance(self, seconds: float) -> Readings:
        self._previous, self.now = self.now, self.now + seconds
        pace = (0.44 if self._slow else 1) * self._chance.uniform(0.93, 1.03)
        host = HostReading(
            cpu_busy_s=self._count("cpu", 17 + 8 * pace),
            cpu_total_s=self.now * 112,
            cpu_count=112,
            memory_used_bytes=412 * GIB,
            memory_total_bytes=2015 * GIB,
        )
        gpus, processes = tuple(self._gpu(index, pace) for index in range(RANKS)), self.processes()
        ranks = [each.process for each in processes if each.ancestors == (LAUNCHER_PID,)]
        loaders = [each.process for each in processes if each.ancestors[1:]]
        return Readings(
            time=self._epoch + timedelta(seconds=self.now),
            now=self.now,
            hostname="demo-node",
            simulated=True,
            host=host,
            gpus=gpus,
            processes=processes,
            links=self._network.links([each.gpu for each in gpus], pace, self.now),
            rdma_holders=self._network.holders(ranks),
            connections=self._network.connections(ranks, loaders, pace, self.now),
            sources=tuple(Source(name=name, state="ok", age_s=0, detail=None) for name in _SOURCES),
        )

    def stacks(self, processes: Collection[Process], rate_hz: float) -> StackReading:
        windows = []
        for process in processes:
            if process.role == "loader":
                step = programs.loading_step(slow=self._slow and process.ppid == FIRST_RANK_PID + SLOW_RANK)
            elif process.rank is None:
                step = programs.embedding_step()
            elif process.rank == SLOW_RANK:
                step = programs.training_step(1.06 if self._slow else 0.02, 0)
            else:
                step = programs.training_step(0.02, 1.04 if self._slow else 0)
            windows.append(programs.sample(process.key, step, self._previous, self.now, rate_hz, self._chance))
        return StackReading(tuple(windows), dict.fromkeys(process.key for process in processes))

    def nccl(self, processes: Collection[Process]) -> dict[ProcessKey, NcclReading]:
        time = (self._epoch + timedelta(seconds=self.now)).timestamp()
        return {
            each.key: read_nccl(each.rank, time, self.now - self._previous, 1.04 * self._slow, each.rank == SLOW_RANK)
            for each in processes
            if each.rank is not None
        }

    def processes(self) -> tuple[ProcessReading, ...]:
        script = ("train.py", "--config", "8b.yaml")
        launcher = ("/opt/venv/bin/python", "/opt/venv/bin/torchrun", "--nnodes=2", "--nproc-per-node=8", *script)
        found = [self._process(LAUNCHER_PID, (), launcher, cores=0.01, rss_gib=0.4)]
        for rank in range(RANKS):
            pid, command = FIRST_RANK_PID + rank, ("/opt/venv/bin/python", "-u", *script)
            variables = {"RANK": str(rank), "WORLD_SIZE": "16", "MASTER_ADDR": "demo-node", "MASTER_PORT": "29500"}
            starved = self._slow and rank == SLOW_RANK
            family = [self._process(pid, (LAUNCHER_PID,), command, cores=0.49 if starved else 1.04, rss_gib=9.1)]
            for worker in range(48400 + 2 * rank, 48402 + 2 * rank):
                reading = self._process(worker, (pid, LAUNCHER_PID), command, cores=1 if starved else 0.3, rss_gib=2.2)
                family.append(replace(reading, process=replace(reading.process, name="pt_data_worker")))
            found += [replace(each, environment=variables) for each in family]
        neighbour = self._process(NEIGHBOUR_PID, (), ("python", "embed.py", "/data/photos"), cores=3.9, rss_gib=5.3)
        started = self._epoch - timedelta(minutes=21)
        return *found, replace(
            neighbour, process=replace(neighbour.process, user="lin", owner=Owner(), start_time=started)
        )

    def _process(
        self, pid: int, ancestors: tuple[int, ...], command: tuple[str, ...], *, cores: float, rss_gib: float
    ) -> ProcessReading:
        process = Process(
            pid=pid,
            ppid=ancestors[0] if ancestors else 1,
            start_time=self._epoch - timedelta(hours=3, minutes=10),
            user="ada",
            name="python",
            command=command,
            state="running",
            rss_bytes=round(rss_gib * GIB),
            thread_count=148,
            owner=Owner(slurm_job="81234"),
            framework="pytorch",
            loaded_frameworks=("pytorch",),
        )
        cpu_s = self._count(pid, cores * self._chance.uniform(0.96, 1.04))
        read_bytes = round(self._count((pid, "read"), 11e6 * bool(ancestors[1:])))
        return ProcessReading(
            process=process,
            read_at=self.now,
            cpu_s=cpu_s,
            disk_read_bytes=read_bytes,
            read_bytes=read_bytes,
            threads=(ThreadReading(OsThread(tid=pid, name=process.name or "", state="running"), cpu_s),),
            ancestors=ancestors,
            python=True,
        )

    def _gpu(self, index: int, pace: float) -> GpuReading:
        def near(value: float) -> float:
            return round(value * self._chance.uniform(0.96, 1.04), 1)

        # NCCL's kernels spin, so the ranks that wait still read as fully utilized.
        starved = self._slow and index == SLOW_RANK
        util = round(near(43)) if starved else self._chance.choice((98, 99, 99, 100))
        gpu = Gpu(
            index=index,
            uuid=f"GPU-00000000-0000-0000-0000-demo0000000{index}",
            name="NVIDIA H100 80GB HBM3",
            vendor="nvidia",
            pci_bus_id=f"0000:{0x18 + 0x1C * index:02x}:00.0",
            driver_version="580.95.05",
            util_pct=util,
            memory_util_pct=round(near(41 * pace)),
            encoder_util_pct=0,
            decoder_util_pct=0,
            activity_source="gpm",
            sm_active_pct=near(82 * pace + (5 if self._slow and not starved else 0)),
            sm_occupancy_pct=near(27 * pace),
            tensor_active_pct=near(54 * pace),
            dram_active_pct=near(33 * pace),
            memory_used_bytes=round(71.2 * GIB),
            memory_total_bytes=81559 * 2**20,
            memory_reserved_bytes=479 * 2**20,
            temperature_c=round(44 + 24 * pace + index % 4),
            memory_temperature_c=round(51 + 22 * pace + index % 3),
            power_w=near(85 + 560 * pace - 40 * starved),
            power_limit_w=700,
            sm_clock_mhz=1980 if self._slow else 1755,
            sm_clock_max_mhz=1980,
            memory_clock_mhz=2619,
            memory_clock_max_mhz=2619,
            performance_state=0,
            throttle=() if self._slow else ("sw_power_cap",),
            pcie_tx_bytes_per_s=near(19e9 * pace),
            pcie_rx_bytes_per_s=near(20e9 * pace),
            pcie_generation=5,
            pcie_generation_max=5,
            pcie_width=16,
            pcie_width_max=16,
            pcie_replays=0,
            nvlink_tx_bytes_per_s=near(160e9 * pace),
            nvlink_rx_bytes_per_s=near(160e9 * pace),
            ecc_corrected_errors=0,
            ecc_uncorrected_errors=0,
            remapped_rows_corrected=0,
            remapped_rows_uncorrected=0,
            remap_pending=False,
            remap_failed=False,
            xids=(),
            mig_enabled=False,
        )
        client = GpuClient(pid=FIRST_RANK_PID + index, memory_bytes=round(71.1 * GIB), sm_util_pct=util)
        return GpuReading(gpu=gpu, read_at=self.now, clients=(client,))

    def _count(self, counter: object, rate: float) -> float:
        self._totals[counter] += rate * (self.now - self._previous)
        return self._totals[counter]
