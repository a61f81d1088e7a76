from collections.abc import Callable
from datetime import datetime
from typing import Annotated

from msgspec.structs import replace

from mltop.model.ending import UNKNOWN, Ending
from mltop.model.finding import Finding, Unchecked
from mltop.model.gpu import Gpu
from mltop.model.job import Job
from mltop.model.link import Link
from mltop.model.log import CAUSES
from mltop.model.process import Process
from mltop.model.record import Record, doc
from mltop.model.sources import describe_sources

SCHEMA = 1


class Host(Record, frozen=True, kw_only=True):
    """The machine. Traffic totals count each byte once and leave out loopback."""

    name: Annotated[str, doc("Host name. That of a remote host is as the user gave it.")]
    cpu_pct: Annotated[float | None, doc("Use of all CPUs together.")] = None
    cpu_count: Annotated[int | None, doc("Logical CPUs.")] = None
    memory_used_bytes: Annotated[int | None, doc("RAM that is not available to new programs.")] = None
    shm_used_bytes: Annotated[int | None, doc("In use in the /dev/shm that mltop sees.")] = None
    shm_total_bytes: Annotated[int | None, doc("Its size.")] = None
    memory_total_bytes: Annotated[int | None, doc("Installed RAM.")] = None
    network_tx_bytes_per_s: Annotated[float | None, doc("Sent over IP interfaces.")] = None
    network_rx_bytes_per_s: Annotated[float | None, doc("Received over IP interfaces.")] = None
    rdma_tx_bytes_per_s: Annotated[float | None, doc("Sent over RDMA ports.")] = None
    rdma_rx_bytes_per_s: Annotated[float | None, doc("Received over RDMA ports.")] = None


class Source(Record, frozen=True, kw_only=True):
    """The condition of one source of figures."""

    name: Annotated[str, doc(describe_sources())]
    state: Annotated[str, doc("`ok`, `unavailable`, `denied`, `stalled` or `failed`.")]
    age_s: Annotated[float | None, doc("Age of its latest reading.")] = None
    detail: Annotated[str | None, doc("Cause and remedy.")] = None


class Remote(Record, frozen=True, kw_only=True):
    """A host's place in a round, which has a snapshot of each host."""

    round: Annotated[int, doc("The round's number, from 1.")]
    host_count: Annotated[int, doc("Snapshots in the round.")]
    summary: Annotated[bool, doc("Details are left out: stacks, small ops, threads, workers, NCCL, link errors.")] = (
        False
    )
    hostname: Annotated[str | None, doc("What the host calls itself.")] = None
    addresses: Annotated[tuple[str, ...], doc("Up to 16 of its IP addresses, without loopback.")] = ()
    clock_offset_s: Annotated[
        float | None, doc("How far its clock is ahead of ours. `time` and a finding's `since` are corrected by this.")
    ] = None
    clock_error_s: Annotated[float | None, doc("The most by which that can be off: half a round trip.")] = None


class Snapshot(Record, frozen=True, kw_only=True):
    """One host at one moment."""

    schema: Annotated[int, doc("Format version: 1.")] = SCHEMA
    time: Annotated[datetime, doc("RFC 3339, UTC.")]
    interval_s: Annotated[float, doc("Time since the previous readings; 0 without any, or without new ones.")]
    unseen_s: Annotated[
        float, doc("The first part of that time, in which mltop was suspended or held up. No figure stands for it.")
    ] = 0.0
    details_age_s: Annotated[
        float, doc("In a recording, how much older the ops, stacks, threads, workers and link errors are. Else 0.")
    ] = 0.0
    simulated: Annotated[bool, doc("Made up by `--demo`, not measured.")] = False
    host: Annotated[Host, doc("The machine.")]
    remote: Annotated[Remote | None, doc("Null without `--hosts` or `--slurm`.")] = None
    gpus: Annotated[tuple[Gpu, ...], doc("Its GPUs.")] = ()
    processes: Annotated[tuple[Process, ...], doc("Its ML processes.")] = ()
    links: Annotated[tuple[Link, ...], doc("RDMA ports, then IP interfaces.")] = ()
    jobs: Annotated[tuple[Job, ...], doc("The traffic of each job that uses the network.")] = ()
    findings: Annotated[tuple[Finding, ...], doc("What is slow, stuck or dead, the most serious first.")] = ()
    endings: Annotated[tuple[Ending, ...], doc("The jobs that have ended, with the host that went first.")] = ()
    unchecked: Annotated[tuple[Unchecked, ...], doc("What could not be looked for.")] = ()
    sources: Annotated[tuple[Source, ...], doc("What worked, and why the rest did not.")] = ()

    def source(self, name: str) -> Source | None:
        for source in reversed(self.sources):  # `transport` is the last, and is asked for most
            if source.name == name:
                return source
        return None

    def without_endings(self, hides: Callable[[Ending], bool]) -> "Snapshot":
        """Return it without these endings, their findings, and what is unchecked only because of them."""
        endings = tuple(each for each in self.endings if not hides(each))
        if len(endings) == len(self.endings):
            return self
        settled = () if any(each.outcome == UNKNOWN for each in endings) else CAUSES.values()
        return replace(
            self,
            endings=endings,
            findings=tuple(each for each in self.findings if not (each.ending and hides(each.ending))),
            unchecked=tuple(each for each in self.unchecked if each.kind not in settled),
        )

    @property
    def seen_s(self) -> float:
        """The part of the interval that its figures cover."""
        return self.interval_s - self.unseen_s

    @property
    def reached(self) -> bool:
        """False for a remote host that does not answer. Its figures are old, or missing."""
        return (transport := self.source("transport")) is None or transport.state == "ok"


# A snapshot of each host, always in the same order. Without remote hosts, there is one.
Round = tuple[Snapshot, ...]
