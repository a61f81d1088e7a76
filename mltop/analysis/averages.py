"""The mean of several snapshots, so that one-shot figures cover the whole measuring window."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import TypeVar

from msgspec.structs import replace

from mltop.model.job import Job
from mltop.model.process import Process
from mltop.model.record import Record
from mltop.model.snapshot import Snapshot

R = TypeVar("R", bound=Record)


class Averages:
    """Averages shares, rates and power over time. Levels, such as memory and temperature, stay the latest."""

    def __init__(self) -> None:
        self._sums: defaultdict[Hashable, float] = defaultdict(float)
        self._seconds: defaultdict[Hashable, float] = defaultdict(float)
        self._interval_s = self._unseen_s = 0.0

    def add(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with the means so far in place of its own figures."""
        self._interval_s += snapshot.interval_s
        self._unseen_s += snapshot.unseen_s

        def mean(key: Hashable, record: R) -> R:
            means = {}
            for name in _averaged(record.__struct_fields__):
                if (value := getattr(record, name)) is not None:
                    self._sums[key, name] += value * snapshot.seen_s
                    self._seconds[key, name] += snapshot.seen_s
                if seconds := self._seconds.get((key, name)):
                    means[name] = round(self._sums[key, name] / seconds, 3 if name == "power_w" else 1)
            return replace(record, **means)

        def process_mean(process: Process) -> Process:
            uses = tuple(mean((process.key, use.index, use.instance), use) for use in process.gpus)
            threads = process.threads and tuple(mean((process.key, each.tid), each) for each in process.threads)
            peers = process.tcp_peers and tuple(mean((process.key, each.address), each) for each in process.tcp_peers)
            return replace(
                mean(process.key, process),
                tcp_peers=peers,
                gpus=uses,
                threads=threads,
                workers=tuple(map(process_mean, process.workers)),
            )

        def job_mean(job: Job) -> Job:
            means = mean(("job", job.key), job)
            return replace(means, rdma_tx_bytes_per_s=None, rdma_rx_bytes_per_s=None) if job.rdma_detail else means

        gpus = (
            replace(mean(gpu.key, gpu), instances=tuple(mean((gpu.key, each.id), each) for each in gpu.instances))
            if gpu.state == "ok"
            else gpu
            for gpu in snapshot.gpus
        )
        return replace(
            snapshot,
            interval_s=round(self._interval_s, 3),
            unseen_s=round(self._unseen_s, 3),
            host=mean("host", snapshot.host),
            gpus=tuple(gpus),
            processes=tuple(map(process_mean, snapshot.processes)),
            links=tuple(mean(("link", link.name), link) for link in snapshot.links),
            jobs=tuple(map(job_mean, snapshot.jobs)),
        )


@functools.cache
def _averaged(fields: tuple[str, ...]) -> list[str]:
    return [name for name in fields if name.endswith(("_pct", "_bytes_per_s")) or name == "power_w"]
