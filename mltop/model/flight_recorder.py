"""What PyTorch's flight recorder holds, whether it is read from a process's memory or from a dump."""

from typing import NamedTuple

from mltop.model.process import ProcessKey
from mltop.model.readings import Frame
from mltop.model.record import Record


class RecordedOp(NamedTuple):
    """What an entry says was called. It is the same in each step, so entries share one."""

    name: str  # as PyTorch writes it: "nccl:all_reduce", "nccl:send 0->1", "gloo:barrier", "nccl2:barrier"
    input_elements: int  # of all its tensors
    output_elements: int
    dtype: str | None  # of the first tensor, as in `torch.bfloat16` without the module
    stack: tuple[Frame, ...]  # outermost first; empty on a thread that runs no Python
    thread: str  # its name, such as "pt_autograd_0"


class Entry(NamedTuple):
    """One call. Times are Unix times on the host of the rank.

    Before 2.16, gloo records no sends or receives, and no time of ending. Before 2.15, NCCL's barrier is an
    "all_reduce_barrier" of one element, and a batch is followed by a "coalesced" entry, which is not `p2p`.
    In 2.15, the calls of a batch are never pending.
    """

    id: int  # counts all calls in this recorder
    group: str  # its name
    number: int  # `p2p_seq_id` if `p2p`, or else `collective_seq_id`. Before 2.15, the calls of a batch share one.
    p2p: bool
    op: RecordedOp
    issued_at: float
    pending: bool  # not known to have ended. One that ran into its timeout stays pending.
    ended_at: float | None = None  # when PyTorch noticed that it had


class RecordedGroup(NamedTuple):
    name: str
    description: str
    ranks: tuple[int, ...]  # global; empty if unknown, as in the dumps of gloo before 2.16


class RecorderReading(Record, frozen=True, kw_only=True):
    """What is new in one backend's recorder. The first reading has the latest entries, and all that are pending."""

    backend: str  # "nccl" or "gloo"; from 2.15 on, any
    read_at: float  # Unix time
    groups: tuple[RecordedGroup, ...] | None = None  # all of them, or None if they are unchanged
    entries: tuple[Entry, ...] = ()  # by id: the new ones, and again those that are no longer pending
    after_gap: bool = False  # entries before these were overwritten, or passed over to keep within the budget
    restarted: bool = False  # forget all earlier readings: the recorder was reset, or the process is read anew


class Recorders(NamedTuple):
    """What the reader has of the recorders of all processes, since it was last asked."""

    readings: dict[ProcessKey, list[RecorderReading]]  # oldest first; at least one a second, even without entries
    unread: dict[ProcessKey, str]  # cause and remedy, for a process with PyTorch whose collectives cannot be read


class Arrivals(NamedTuple):
    """When a rank arrived at a sample of one group's collectives. It goes to the hub, but into no snapshot."""

    group: str  # its id
    first_number: int
    first_time: float  # Unix time on the host of the rank
    numbers: tuple[int, ...]  # each less the first
    ms: tuple[int, ...]  # each after the first
    per_s: float  # the rate of the collectives that the sample was drawn from
    runs_ahead: bool  # its host issues them all before the previous one has ended, so it is not what is late
