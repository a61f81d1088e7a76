from typing import Annotated, NamedTuple

from mltop.model.record import Record, doc


class Collective(Record, frozen=True, kw_only=True):
    """Calls of one operation at one message size, from NCCL's Inspector plugin."""

    name: Annotated[str, doc("Such as `AllReduce` or `Send`.")]
    communicator: Annotated[str | None, doc("Its name, or else its id.")] = None
    ranks: Annotated[int | None, doc("Ranks in the communicator.")] = None
    nodes: Annotated[int | None, doc("Hosts in the communicator.")] = None
    calls: Annotated[int | None, doc("Calls recorded. The plugin skips small messages and can drop records.")] = None
    size_bytes: Annotated[int | None, doc("Message size. In Prometheus files, the lower end of its range.")] = None
    time_s: Annotated[float | None, doc("Mean time of a call, which includes waiting for the slowest rank.")] = None
    bus_bytes_per_s: Annotated[float | None, doc("NCCL's bus bandwidth, which is not a port's throughput.")] = None


class Nccl(Record, frozen=True, kw_only=True):
    """NCCL, or AMD's RCCL, in one process."""

    version: Annotated[str | None, doc("Version of the library loaded, such as `2.27.3`.")] = None
    settings: Annotated[dict[str, str] | None, doc("The settings that matter, as they were at its start.")] = None
    settings_detail: Annotated[str | None, doc("Why NCCL takes a conf file otherwise than its author meant.")] = None
    transport: Annotated[
        str | None,
        doc("Between hosts: `rdma`, `efa`, `socket` (TCP), `nvlink` or a plugin's name. `local` on a single host."),
    ] = None
    transport_source: Annotated[str | None, doc("`log`, or `evidence` for an inference from traffic.")] = None
    transport_detail: Annotated[str | None, doc("What shows it, or why it is unknown.")] = None
    ports: Annotated[tuple[str, ...], doc("The links that its log names, such as `mlx5_0:1`.")] = ()
    gpu_direct: Annotated[bool | None, doc("Its log shows GPUDirect RDMA in use.")] = None
    warnings: Annotated[tuple[str, ...], doc("The latest warnings in its log.")] = ()
    collectives: Annotated[
        tuple[Collective, ...] | None, doc("From Inspector files, those that take the most time first.")
    ] = None
    collectives_detail: Annotated[str | None, doc("The time that they cover, or why there are none.")] = None


class RasRank(Record, frozen=True, kw_only=True):
    """A member of a communicator, on any host."""

    rank: Annotated[int, doc("Its rank within the communicator.")]
    host: Annotated[str | None, doc("Its host's IP address.")] = None
    pid: Annotated[int | None, doc("Its PID there.")] = None
    gpu: Annotated[int | None, doc("Its GPU's NVML index there.")] = None
    state: Annotated[str, doc("`ok`, `starting`, `ending`, `error`, or for a missing rank `missing` or `dead`.")]
    counts: Annotated[dict[str, int] | None, doc("Collectives launched, not finished, by operation.")] = None
    behind: Annotated[int | None, doc("How many fewer it has launched than the foremost rank.")] = None
    lagging: Annotated[bool, doc("It was behind in the previous report too, and has launched nothing since.")] = False


class RasCommunicator(Record, frozen=True, kw_only=True):
    """A group of ranks that run collectives together."""

    id: Annotated[str, doc("Its two hashes.")]
    size: Annotated[int | None, doc("Number of ranks.")] = None
    ranks: Annotated[
        tuple[RasRank, ...], doc("Its members, the missing ones too. A job lists up to 256 in all, healthy ones last.")
    ] = ()
    missing_count: Annotated[int, doc("Its missing and dead ranks, listed or not.")] = 0
    lagging_count: Annotated[int, doc("Its lagging ranks, listed or not.")] = 0


class Ras(Record, frozen=True, kw_only=True):
    """What NCCL's RAS service says of a whole job."""

    state: Annotated[str, doc("`ok`, `pending`, `unavailable`, `stalled` or `failed`.")]
    detail: Annotated[str | None, doc("Cause and remedy.")] = None
    age_s: Annotated[float | None, doc("Age of the report.")] = None
    communicators: Annotated[tuple[RasCommunicator, ...], doc("Those with missing or lagging ranks first.")] = ()
    communicator_count: Annotated[int | None, doc("All in the report. Up to 16 healthy ones are listed.")] = None


# The rest is what the collectors read, before analysis.


class NcclLog(Record, frozen=True, kw_only=True):
    """What the debug log says of one process."""

    version: str | None = None
    network: str | None = None  # NCCL's name for it
    provider: str | None = None  # libfabric's
    rdma_ports: tuple[str, ...] = ()
    interfaces: tuple[str, ...] = ()
    no_rdma_device: bool = False
    nodes: int | None = None  # of its widest communicator; hosts that NVLink joins count as one
    multi_node_nvlink: bool = False  # some communicator has it
    gpu_direct: bool | None = None  # None until a channel crosses the network
    starting: bool = False  # a communicator is being set up
    skipped: bool = False  # part of the log was passed over
    warnings: tuple[str, ...] = ()


class Call(NamedTuple):
    """One of Inspector's records."""

    written_at: float  # Unix time, up to one dump interval after the call ended
    time_s: float
    kind: Collective  # its operation, communicator and size, without figures
    bus_bytes_per_s: float
    lane: tuple[object, ...]  # calls with equal lanes run one after another


class InspectorReading(Record, frozen=True, kw_only=True):
    calls: tuple[Call, ...] = ()  # new since the previous reading
    after_gap: bool = False  # calls before these were passed over
    dump_interval_s: float = 0
    means: tuple[Collective, ...] | None = None  # from Prometheus files
    detail: str | None = None  # why there is nothing to read


class NcclReading(Record, frozen=True, kw_only=True):
    nccl: Nccl  # its version and settings; the rest is left to analysis
    log: NcclLog | None = None
    log_detail: str | None = None  # why there is none, and the remedy
    inspector: InspectorReading = InspectorReading()
    own_pid: int | None = None  # as the process sees it
    local_rank: int | None = None
    network_namespace: int | None = None
