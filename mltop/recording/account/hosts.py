"""The account of each remote host."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from mltop.model.arithmetic import mean, to_digits
from mltop.model.hosts import host_ranges
from mltop.model.rounds import interval_of, time_of
from mltop.model.run import HostRun
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import duration, said_of
from mltop.recording.account.buckets import Bucket

HOST_FIGURES = (
    "cpu_pct",
    "memory_used_bytes",
    "network_rx_bytes_per_s",
    "network_tx_bytes_per_s",
    "rdma_rx_bytes_per_s",
    "rdma_tx_bytes_per_s",
)
GPU_FIGURES = ("util_pct", "sm_active_pct", "tensor_active_pct", "dram_active_pct", "memory_used_bytes", "power_w")
_RESULT_FIGURES = {
    "util_pct": "gpus.util_pct",
    "sm_active_pct": "gpus.sm_active_pct",
    "cpu_pct": "cpu_pct",
    "network_tx_bytes_per_s": "network_tx_bytes_per_s",
    "rdma_tx_bytes_per_s": "rdma_tx_bytes_per_s",
}


def figures_of(snapshot: Snapshot) -> dict[str, float | None]:
    """Return the host's figures by name, and its GPUs' means as `gpus.NAME`. An unreached host has none."""
    if not snapshot.reached:
        return {}
    answering = [gpu for gpu in snapshot.gpus if gpu.state == "ok"]
    own = {name: getattr(snapshot.host, name) for name in HOST_FIGURES}
    return own | {f"gpus.{name}": mean(getattr(gpu, name) for gpu in answering) for name in GPU_FIGURES}


class HostAccounts:
    """Adds up each remote host into a HostRun. A local run has none."""

    def __init__(self) -> None:
        self._hosts: list[_Host] = []
        self._time: datetime | None = None

    def add(self, snapshots: Round) -> float:
        """Add a round, and return the time that it stands for, even if no host was reached."""
        before, self._time = self._time, time_of(snapshots)
        round_s = interval_of(snapshots)
        if before and not any(each.reached for each in snapshots):
            round_s = max((self._time - before).total_seconds(), 0)
        self._hosts = self._hosts or [_Host(each) for each in snapshots if each.remote]
        for host, snapshot in zip(self._hosts, snapshots, strict=False):
            host.add(snapshot, round_s)
        return round_s

    def passing(self, rounds: Iterable[Round]) -> Iterator[Round]:
        """Yield the rounds, and add each as it passes."""
        for snapshots in rounds:
            self.add(snapshots)
            yield snapshots

    def result(self) -> tuple[HostRun, ...]:
        return tuple(each.result() for each in self._hosts)


class _Host:
    def __init__(self, first: Snapshot) -> None:
        self._name, self._means = first.host.name, Bucket(first.time)
        self._wall_s = self._unreached_s = 0.0
        self._gpu_count: int | None = None
        self._details: dict[str, str | None] = {}  # the latest, by the transport's state
        self._rounds = Counter[str]()

    def add(self, snapshot: Snapshot, round_s: float) -> None:
        if (transport := snapshot.source("transport")) and not snapshot.reached:
            state = "stalled" if transport.state == "stalled" else "failed"
            self._unreached_s += round_s
            self._rounds[state] += 1
            self._details[state] = transport.detail
            return
        self._wall_s, self._gpu_count = self._wall_s + snapshot.interval_s, len(snapshot.gpus)
        self._means.add_figures(figures_of(snapshot), snapshot.seen_s or round_s)

    def result(self) -> HostRun:
        means = {name: to_digits(self._means.mean(key)) for name, key in _RESULT_FIGURES.items()}
        return HostRun(
            name=self._name,
            wall_s=round(self._wall_s, 2),
            unreached_s=round(self._unreached_s, 2),
            unreached_count=self._rounds.total(),
            unreached_detail=next((self._details[state] for state, _ in self._rounds.most_common(1)), None),
            gpu_count=self._gpu_count,
            **means,
        )


def describe_absences(hosts: Sequence[HostRun], *, reasons: bool = True) -> list[str]:
    """Return a sentence for each cause for which hosts were not reached, the longest absence first."""
    alike: defaultdict[tuple[bool, str], list[HostRun]] = defaultdict(list)
    for host in sorted(hosts, key=lambda each: -each.unreached_s):
        if host.unreached_count:
            cause = re.split(r"[.:] ", host.unreached_detail or "", maxsplit=1)[0] if reasons else ""
            alike[host.gpu_count is None, cause].append(host)
    sentences = []
    for (never, _), group in alike.items():
        longest, shortest = (duration(round(each.unreached_s, 1)) for each in (group[0], group[-1]))
        when = "never reached" if never else f"not reached for {'up to ' * (longest != shortest)}{longest}"
        reason = f" {said_of(group, group[0].unreached_detail)}" if reasons and group[0].unreached_detail else ""
        verb = "were" if len(group) > 1 else "was"
        sentences.append(f"{host_ranges(each.name for each in group)} {verb} {when}.{reason}")
    return sentences
