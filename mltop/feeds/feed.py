"""What every feed offers. Snapshots flow out, and only a few commands travel back."""

import math
from collections.abc import AsyncGenerator, Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from mltop.analysis.selection import Selection, SlurmScope, names_gpu
from mltop.model.native import NATIVE_DEFAULT_S
from mltop.model.process import Process, ProcessKey
from mltop.model.snapshot import Round, Snapshot

if TYPE_CHECKING:
    from mltop.model.capture import Capture


class FeedError(Exception):
    """A request that cannot be met, in one sentence for the user."""


class FeedOptions(NamedTuple):
    pids: tuple[int, ...] = ()
    selection: Selection = Selection()
    interval_s: float = 1.0
    stacks: bool = True
    timeline: bool = False
    rule_files: tuple[Path, ...] = ()
    # On a screen the first snapshot comes at once, without rates, and `pids` does not hide other processes.
    interactive: bool = False
    native_s: float = NATIVE_DEFAULT_S
    # Asks for a native capture at the start, and is told beforehand which process that takes.
    announce_native: Callable[[Process], None] | None = None
    nccl_ras: bool = False
    # For a diagnosis, a rank brings in the rest of its job, and every process gets an attached one's attention.
    thorough: bool = False
    # For a recording, a process that exits is listed once more, with its last samples.
    farewells: bool = False
    slurm: SlurmScope | None = None  # only that job's processes, which get an attached one's attention
    joined: bool = False  # with other hosts, by a hub

    @property
    def only_attached(self) -> bool:
        return bool(self.pids) and not self.interactive


class Commands(Protocol):
    """What the screens can ask of one host."""

    @property
    def attached(self) -> Collection[int]:
        """The living processes that `pids` stands for."""

    def focus(self, processes: Collection[ProcessKey]) -> None:
        """Samples only these, and faster. With none, samples all in turn. May be called from any thread."""

    def set_window(self, window_s: float) -> None:
        """The trailing time that profiles cover at the least. May be called from any thread."""

    def capture_native(self, process: ProcessKey) -> None:
        """Starts a capture that pauses the process, for `Process.native`. Show NATIVE_WARNING first.

        Returns at once, and may be called from any thread. Raises FeedError while another is running.
        """

    def capture_ops(self, process: ProcessKey) -> "Capture":
        """Runs its framework's profiler for CAPTURE_DEFAULT_S. Show CAPTURE_WARNING first.

        Blocks. A process that cannot be captured says why in the result, and a host raises FeedError.
        """

    def send_signal(self, process: ProcessKey, number: int) -> None:
        """Raises FeedError unless that very process got it."""

    def read_environment(self, process: ProcessKey) -> dict[str, str]:
        """With secrets masked. Blocks, and raises FeedError."""


class Feed(Protocol):
    """A supplier of rounds. A round has a snapshot of each host, and a local feed has one host."""

    answered: bool  # whether any host has, in any round so far

    def rounds(self, duration_s: float = math.inf) -> AsyncGenerator[Round, None]:
        """One for each interval. They end early when the job of `--slurm` does."""

    async def measure(self, duration_s: float) -> Round:
        """One that covers the next `duration_s`."""

    def commands(self, host: str) -> Commands: ...

    def look_at(self, host: str | None) -> None:
        """From now on, that host's snapshots are no summaries. May be called from any thread."""


def check_gpus(snapshot: Snapshot, options: FeedOptions) -> None:
    """Refuses a `--gpu` that names nothing, unless the GPU may be one of those that cannot be read."""
    if not snapshot.gpus:
        return
    if any(source.name == "nvml" and source.state not in ("ok", "unavailable") for source in snapshot.sources):
        return
    for word in options.selection.gpus:
        unnamed = not word.isdecimal() and any(gpu.uuid is None for gpu in snapshot.gpus)
        if not unnamed and not any(names_gpu(word, gpu) for gpu in snapshot.gpus):
            raise FeedError(f"there is no GPU {word}; the indices are 0 to {snapshot.gpus[-1].index}")
