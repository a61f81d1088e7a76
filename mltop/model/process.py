from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Annotated

from mltop.model.ending import Raised
from mltop.model.native import NativeCapture
from mltop.model.nccl import Nccl
from mltop.model.process_group import CollectiveCall, ProcessGroup
from mltop.model.profile import Profile
from mltop.model.progress import Progress, Setting
from mltop.model.record import Record, doc
from mltop.model.rendezvous import Rendezvous
from mltop.model.serving import EngineLoop, Serving
from mltop.model.switch import Switch
from mltop.model.wait import Wait

# PIDs are reused, so a process is its PID and its start time.
ProcessKey = tuple[int, datetime]
# The roles of a job that take no training steps.
SERVERS = ("ps", "server", "scheduler", "evaluator")
# The state in which a recording lists a process once more, for the sake of its last samples, and the fields it keeps.
EXITED = "exited"
_LAUNCH_S = 300  # between the starts of one job's ranks, even by hand
_IDENTITY = "pid ppid start_time user name command framework loaded_frameworks job rank world_size role"


class GpuUse(Record, frozen=True, kw_only=True):
    """A process's use of one GPU or MIG instance."""

    index: Annotated[int, doc("The GPU's `index`.")]
    instance: Annotated[int | None, doc("The MIG instance's `id`.")] = None
    kinds: Annotated[tuple[str, ...], doc("`compute`, `graphics`, `mps`.")] = ()
    memory_bytes: Annotated[int | None, doc("GPU memory held.")] = None
    sm_util_pct: Annotated[float | None, doc("Time with one of its kernels running, not how many SMs work.")] = None
    occupancy_pct: Annotated[float | None, doc("Share of the compute units that its waves fill. AMD only.")] = None


class Owner(Record, frozen=True, kw_only=True):
    """What a process belongs to, according to its cgroup."""

    container: Annotated[str | None, doc("Container id.")] = None
    pod: Annotated[str | None, doc("UID of the Kubernetes pod.")] = None
    slurm_job: Annotated[str | None, doc("Slurm job id, or its SLUID where the cgroup is named after that.")] = None


class OsThread(Record, frozen=True, kw_only=True):
    """An operating system thread."""

    tid: Annotated[int, doc("Thread id.")]
    name: Annotated[str, doc("The kernel's short name for it.")]
    state: Annotated[str, doc("`running`, `sleeping`, `disk-sleep` and so on, at one instant.")]
    cpu_pct: Annotated[float | None, doc("CPU use, where 100 is one core. A wait for a GPU can spin.")] = None
    cpu_wait_pct: Annotated[float | None, doc("Time ready to run, without a core. Null if it has hardly run.")] = None
    waits_in: Annotated[str | None, doc("The kernel function that the main thread, or a blocked one, is in.")] = None


class TcpPeer(Record, frozen=True, kw_only=True):
    """A process's TCP connections to one address."""

    address: Annotated[str, doc("IP address.")]
    local: Annotated[bool, doc("In the same network namespace, so that this traffic crosses no link.")]
    connections: Annotated[int, doc("Open connections.")]
    tx_bytes_per_s: Annotated[float | None, doc("Payload that the peer acknowledged.")] = None
    rx_bytes_per_s: Annotated[float | None, doc("Payload received.")] = None
    resent_bytes_per_s: Annotated[float | None, doc("Payload sent again, which means loss.")] = None
    round_trip_s: Annotated[float | None, doc("The longest smoothed round trip among them.")] = None


class Accumulator(Record, frozen=True, kw_only=True):
    """A variable that the user's code keeps adding to. It is a suspect only where memory grows."""

    kind: Annotated[str, doc("A `list`, `dict` or `deque` that grows, or a `tensor` that is summed.")]
    length: Annotated[int | None, doc("Its items.")] = None
    capacity: Annotated[int | None, doc("The length at which it should stop, as a replay buffer does.")] = None
    is_trimmed: Annotated[bool, doc("The same code also pops items from it, so it may have a limit.")] = False
    holds_graph: Annotated[bool, doc("It is a tensor with a `grad_fn`, or its last item is.")] = False
    site: Annotated[str | None, doc("The line that adds to it.")] = None
    code: Annotated[str | None, doc("The text of that line, with secrets masked.")] = None


class Process(Record, frozen=True, kw_only=True):
    """A process that uses a GPU, has an ML framework loaded, launched ranks, or was asked for by PID."""

    pid: Annotated[int, doc("Process id.")]
    ppid: Annotated[int, doc("Its parent's id; 0 where that lies outside this PID namespace.")] = 0
    start_time: Annotated[datetime, doc("When it started.")]
    user: Annotated[str | None, doc("User name, or the UID where it has no name.")] = None
    name: Annotated[str | None, doc("The kernel's short name for it.")] = None
    command: Annotated[tuple[str, ...], doc("Arguments, with secrets masked, cut at 8,192 characters.")] = ()
    state: Annotated[
        str | None, doc("`running`, `sleeping`, `disk-sleep`, `stopped` and so on. In a recording, once, `exited`.")
    ] = None
    cpu_pct: Annotated[float | None, doc("CPU use, where 100 is one core. Without its workers.")] = None
    children_cpu_pct: Annotated[float | None, doc("CPU use of all processes below it, such as compilers.")] = None
    cpu_wait_pct: Annotated[float | None, doc("Time that its main thread is ready to run, without a core.")] = None
    allowed_cpus: Annotated[str | None, doc("The CPUs that it may run on, such as `0-7,64-71`.")] = None
    allowed_cpu_count: Annotated[int | None, doc("How many those are.")] = None
    cpu_limit_cores: Annotated[float | None, doc("The CPU quota of its cgroup; null without one.")] = None
    cpu_throttled_pct: Annotated[float | None, doc("Scheduler periods in which that quota ran out.")] = None
    rss_bytes: Annotated[int | None, doc("Resident memory. Without its workers.")] = None
    anonymous_bytes: Annotated[int | None, doc("The part of that which is no mapped file or shared memory.")] = None
    shared_bytes: Annotated[int | None, doc("The part which is shared memory, while it is attached.")] = None
    private_bytes: Annotated[int | None, doc("In a forked worker of an attached job, the part only it holds.")] = None
    allocated_bytes: Annotated[int | None, doc("Writable memory of its own, whether touched yet or not.")] = None
    memory_limit_bytes: Annotated[int | None, doc("The memory limit of its cgroup; null without one.")] = None
    memory_left_bytes: Annotated[int | None, doc("What is left of that limit, with the page cache as free.")] = None
    thread_count: Annotated[int | None, doc("Operating system threads.")] = None
    open_files: Annotated[int | None, doc("Open file descriptors, while it is attached.")] = None
    open_files_limit: Annotated[int | None, doc("The most that it may have: `ulimit -n`.")] = None
    owner: Annotated[Owner, doc("Its container, pod and Slurm job.")] = Owner()
    threads: Annotated[tuple[OsThread, ...] | None, doc("Its first 1,024 threads, while it is attached.")] = None
    disk_read_bytes_per_s: Annotated[float | None, doc("Fetched from storage, past the page cache.")] = None
    read_bytes_per_s: Annotated[float | None, doc("Read from any file or pipe, cached or not.")] = None
    write_bytes_per_s: Annotated[float | None, doc("Written to any file or pipe.")] = None
    framework: Annotated[
        str | None, doc("The most specific framework in use. Without stacks, one of `loaded_frameworks`.")
    ] = None
    loaded_frameworks: Annotated[tuple[str, ...], doc("The frameworks whose libraries it has loaded.")] = ()
    job: Annotated[str | None, doc("Opaque, and equal for all processes of one distributed job.")] = None
    rank: Annotated[int | None, doc("Global rank. Servers and evaluators are numbered apart, each role from 0.")] = None
    rank_inferred: Annotated[bool, doc("The rank is a guess from the process tree or the GPU.")] = False
    world_size: Annotated[int | None, doc("Number of ranks that are numbered together with this one.")] = None
    role: Annotated[
        str | None,
        doc(
            "`launcher`, `loader` (a data loader worker) or `subprocess`; or what its launcher calls it: `chief`, "
            "`worker`, `ps`, `evaluator`, `scheduler`, `server`, or torchrun's `--role`. In an inference server: "
            "`frontend`, `engine` or `worker`."
        ),
    ] = None
    workers: Annotated["tuple[Process, ...]", doc("Its loader workers and other helper processes.")] = ()
    tcp_tx_bytes_per_s: Annotated[float | None, doc("Payload sent over TCP, to local peers too.")] = None
    tcp_rx_bytes_per_s: Annotated[float | None, doc("Payload received over TCP, from local peers too.")] = None
    remote_tcp_tx_bytes_per_s: Annotated[float | None, doc("The part sent out of its network namespace.")] = None
    remote_tcp_rx_bytes_per_s: Annotated[float | None, doc("The part received from outside it.")] = None
    tcp_tx_bytes: Annotated[int | None, doc("Total sent on the connections that are open now.")] = None
    tcp_rx_bytes: Annotated[int | None, doc("Total received on them.")] = None
    tcp_tx_bytes_per_step: Annotated[float | None, doc("Estimate of what it sends over TCP in a step.")] = None
    tcp_rx_bytes_per_step: Annotated[float | None, doc("Estimate of what it receives in a step.")] = None
    tcp_peers: Annotated[tuple[TcpPeer, ...] | None, doc("Its 32 busiest peers, busiest first.")] = None
    listening_ports: Annotated[tuple[int, ...] | None, doc("The TCP ports on which it takes connections.")] = None
    tcp_detail: Annotated[str | None, doc("Cause and remedy where its TCP traffic is unknown.")] = None
    rdma_devices: Annotated[tuple[str, ...] | None, doc("The RDMA devices that it has open, such as `mlx5_0`.")] = None
    nccl: Annotated[Nccl | None, doc("Null where it has not loaded NCCL, or may not be read.")] = None
    collective_pct: Annotated[float | None, doc("Share of its time in collectives, where that can be known.")] = None
    collective_source: Annotated[
        str | None, doc("`inspector` (device time, a lower bound) or `samples` (host time of a job without a GPU).")
    ] = None
    collective_detail: Annotated[str | None, doc("Why a rank's share is unknown, or what it leaves out.")] = None
    groups: Annotated[
        tuple[ProcessGroup, ...] | None, doc("Its process groups. Null where PyTorch's flight recorder is not read.")
    ] = None
    groups_detail: Annotated[str | None, doc("Cause and remedy where a flight recorder cannot be read.")] = None
    rendezvous: Annotated[
        Rendezvous | None, doc("The rendezvous that it waits at, or else the one of its default group.")
    ] = None
    last_collectives: Annotated[
        tuple[CollectiveCall, ...], doc("While its collectives stand still: the last in each group, oldest first.")
    ] = ()
    gpus: Annotated[tuple[GpuUse, ...], doc("The GPUs that it uses.")] = ()
    gpu_context_count: Annotated[
        int, doc("CUDA contexts that its threads' names show, even where the driver does not list it. 0 if none do.")
    ] = 0
    gpu_mapped: Annotated[bool | None, doc("Whether it has mapped a GPU's device file, as any that uses one has.")] = (
        None
    )
    progress: Annotated[Progress | None, doc("How far it is. Null without a counter, epoch or loss.")] = None
    progress_detail: Annotated[str | None, doc("Why `progress` or `settings` cannot be read.")] = None
    settings: Annotated[dict[str, Setting] | None, doc("Those of its settings that are known, by name.")] = None
    setting_sites: Annotated[dict[str, str], doc("The user's line that makes a setting, where one does.")] = {}  # noqa: RUF012
    server: Annotated[str | None, doc("The `engine` of the inference server that it is a part of.")] = None
    serving: Annotated[Serving | None, doc("That server's load, in the one process that stands for it.")] = None
    engine_loop: Annotated[EngineLoop | None, doc("In a server's scheduler, its steps and requests.")] = None
    switches: Annotated[tuple[Switch, ...], doc("The settings that can cost time, and that mltop sees to be on.")] = ()
    recompile_reason: Annotated[str | None, doc("The guard that last made `torch.compile` compile again, masked.")] = (
        None
    )
    exception: Annotated[Raised | None, doc("The exception that its main thread has at hand.")] = None
    wait: Annotated[Wait | None, doc("What its working thread is blocked on, while it is attached.")] = None
    accumulator: Annotated[Accumulator | None, doc("The variable most likely to hold a leak.")] = None
    profile: Annotated[Profile | None, doc("Where its time goes.")] = None
    profile_state: Annotated[
        str, doc("`ok`, `pending` (no samples yet), `off` (not sampled), `denied`, `unavailable` or `failed`.")
    ] = "off"
    profile_detail: Annotated[str | None, doc("Cause and remedy where sampling does not work.")] = None
    native: Annotated[NativeCapture | None, doc("Its latest native capture.")] = None

    @property
    def key(self) -> ProcessKey:
        return self.pid, self.start_time

    @property
    def on_gpu(self) -> bool:
        """True if it uses a GPU. In a container, `gpus` may not say which."""
        return bool(self.gpus or self.gpu_context_count)

    @property
    def halted(self) -> bool:
        """True if a signal or a debugger has stopped it."""
        return self.state in ("stopped", "tracing-stop")

    @property
    def main_thread(self) -> OsThread | None:
        return next((each for each in self.threads if each.tid == self.pid), None) if self.threads else None


def started_alike(one: Process, other: Process) -> bool:
    """Return whether one user has started both with the same program, as a job's ranks are."""
    if "--multiprocessing-fork" in one.command:
        return "--multiprocessing-fork" in other.command and one.ppid == other.ppid
    first, second = (next((word for word in each.command[1:] if word[:1] != "-"), "") for each in (one, other))
    return one.user == other.user and one.command[:1] == other.command[:1] and first == second


def may_meet(one: Process, other: Process) -> bool:
    """Return whether the two may be ranks of one job, by how and when they were started."""
    return started_alike(one, other) and abs((one.start_time - other.start_time).total_seconds()) < _LAUNCH_S


def find_exited(before: Iterable[Process], exists: Callable[[int], bool]) -> tuple[Process, ...]:
    """Return the processes that no longer exist, without their figures. One that a filter dropped still exists."""
    gone = (each for each in before if each.state != EXITED and not exists(each.pid))
    return tuple(Process(state=EXITED, **{name: getattr(each, name) for name in _IDENTITY.split()}) for each in gone)
