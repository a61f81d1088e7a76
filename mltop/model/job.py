from typing import Annotated, NamedTuple

from mltop.model.nccl import Ras
from mltop.model.record import Record, doc


class Master(NamedTuple):
    """A job's rendezvous address, as this host was told it. Other hosts may know it under another name."""

    address: str | None  # None for loopback
    port: str  # a hash of it, and of whatever else names the job


class Job(Record, frozen=True, kw_only=True):
    """A distributed job's processes on this host, or a lone process that uses the network."""

    id: Annotated[str | None, doc("The `job` of its processes; null for a lone process.")] = None
    pids: Annotated[tuple[int, ...], doc("Its processes here, without launcher and workers, lowest rank first.")]
    missing_ranks: Annotated[tuple[int, ...], doc("Ranks that belong on this host and are not running.")] = ()
    ports: Annotated[tuple[str, ...], doc("The RDMA ports that it holds.")] = ()
    rdma_tx_bytes_per_s: Annotated[float | None, doc("Sent over `ports`; null unless it is their sole user.")] = None
    rdma_rx_bytes_per_s: Annotated[float | None, doc("Received over `ports`, likewise.")] = None
    rdma_detail: Annotated[str | None, doc("Why the traffic of `ports` is not credited to it.")] = None
    remote_tcp_tx_bytes_per_s: Annotated[
        float | None, doc("Sent over TCP to peers outside its network namespace, with its workers.")
    ] = None
    remote_tcp_rx_bytes_per_s: Annotated[float | None, doc("Received from those peers, likewise.")] = None
    step_s: Annotated[float | None, doc("The median of its processes' estimated step times.")] = None
    tx_bytes_per_step: Annotated[
        float | None, doc("Estimate of what leaves this host in a step, over RDMA and TCP together.")
    ] = None
    rx_bytes_per_step: Annotated[float | None, doc("Estimate of what arrives in a step, likewise.")] = None
    ras: Annotated[Ras | None, doc("Null without `--nccl-ras`, and where it has not loaded NCCL.")] = None

    @property
    def key(self) -> str | int:
        return self.id or self.pids[0]
