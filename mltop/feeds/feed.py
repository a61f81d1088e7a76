"""The interface of every feed. Rounds flow out, and only a few commands travel back."""

from collections.abc import AsyncGenerator, Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mltop.analysis.selection import PipelineOptions
from mltop.model.native import NATIVE_DEFAULT_S
from mltop.model.process import Process, ProcessKey
from mltop.model.snapshot import Round

if TYPE_CHECKING:
    from mltop.model.capture import Capture


class FeedError(Exception):
    """A request that cannot be met, in one sentence for the user."""


class JobGoneError(FeedError):
    """The job of `--slurm` holds no nodes. It may have ended, be waiting for its turn, or never have existed."""


class FeedOptions(PipelineOptions, frozen=True):
    demo: str | None = None  # the scene to simulate
    sysfs: Path = Path("/sys")
    dcgm_url: str | None = None
    budget_pct: float | None = None  # CPU for all samplers, where 100 is one core
    interval_s: float = 1.0
    # These replace the two above while a job on this machine keeps its pace.
    quiet_budget_pct: float | None = None
    quiet_interval_s: float | None = None
    native_s: float = NATIVE_DEFAULT_S
    # Asks for a native capture at the start, and is told beforehand which process is captured.
    announce_native: Callable[[Process], None] | None = None
    nccl_ras: bool = False
    server_metrics: bool = False
    # For a recording: a process that exits is listed once more, with its last samples.
    list_exited: bool = False
    joined: bool = False  # a hub joins this host with others


class Commands(Protocol):
    """What the screens can ask of one host."""

    @property
    def attached(self) -> Collection[int]:
        """The running processes that `--pid` stands for."""

    def focus(self, processes: Collection[ProcessKey]) -> None:
        """Sample only these processes, and faster. Given none, sample all in turn. Any thread may call it."""

    def set_window(self, window_s: float) -> None:
        """Set the least trailing time that profiles cover. Any thread may call it."""

    def read_server_metrics(self, servers: Collection[ProcessKey]) -> None:
        """Ask these servers, given by their `lead`, for their metrics from now on. Show METRICS_WARNING first.

        It returns at once, and any thread may call it. A recording raises FeedError.
        """

    def capture_native(self, process: ProcessKey) -> None:
        """Start a capture that pauses the process, for `Process.native`. Show NATIVE_WARNING first.

        It returns at once, and any thread may call it. Raises FeedError while another is running.
        """

    def capture_ops(self, process: ProcessKey) -> "Capture":
        """Run its framework's profiler for CAPTURE_DEFAULT_S. Show CAPTURE_WARNING first.

        It blocks. The result says why a process cannot be captured, and a host that fails raises FeedError.
        """

    def send_signal(self, process: ProcessKey, number: int) -> None:
        """Send a signal. Raises FeedError unless that very process got it."""

    def read_environment(self, process: ProcessKey) -> dict[str, str]:
        """Return the process's environment, with secrets masked. It blocks, and can raise FeedError."""


class Feed(Protocol):
    """A supplier of rounds. A round has a snapshot of each host, and a local feed has one host."""

    def rounds(self) -> AsyncGenerator[Round, None]:
        """Yield the rounds to show. They end with one that says how the job of `--slurm` did."""

    def commands(self, host: str) -> Commands: ...

    def look_at(self, host: str | None) -> None:
        """Ask for full snapshots of this host from now on, instead of summaries. Any thread may call it."""
