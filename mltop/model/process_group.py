"""A process's groups of ranks and their collectives, from PyTorch's flight recorder."""

from typing import Annotated

from mltop.model.record import Record, doc

MOST_LISTED_RANKS = 256
STANDSTILL_S = 2  # after this long without a change, a process lists its last collectives


class CollectiveKind(Record, frozen=True, kw_only=True):
    """One collective of the program: its operation, its size and the line that issues it."""

    name: Annotated[str, doc("Such as `all_reduce`, `all_gather`, `barrier`, `send` or `recv`.")]
    elements: Annotated[int | None, doc("Elements that the rank puts in, or receives in a `recv`.")] = None
    dtype: Annotated[str | None, doc("Their type, such as `bfloat16`.")] = None
    peer: Annotated[int | None, doc("The global rank at the other end of a `send` or `recv`.")] = None
    issuer: Annotated[str | None, doc("What issues it for the user, such as `DDP` or `FSDP`.")] = None
    carries: Annotated[str | None, doc("What that sends, such as `gradients` or `parameters`.")] = None
    site: Annotated[str | None, doc("The user's own line. Autograd's threads have none.")] = None
    caller: Annotated[str | None, doc("In a hang, the line that led to `site`, if several lines do.")] = None
    code: Annotated[str | None, doc("The text of that line, with secrets masked.")] = None


class CollectiveRate(CollectiveKind, frozen=True, kw_only=True):
    """One collective of the program, and how often it is issued."""

    size_bytes: Annotated[int | None, doc("Size of those elements.")] = None
    per_s: Annotated[float | None, doc("Calls per second, over the last 10 s or as many as are on record.")] = None


class CollectiveCall(CollectiveKind, frozen=True, kw_only=True):
    """One call of a collective."""

    group: Annotated[str, doc("The `id` of its group.")]
    group_label: Annotated[str, doc("That group in a word, such as `default`, `mesh_tp` or `group 3`.")] = ""
    number: Annotated[int, doc("Its sequence number in that group. Sends and receives are numbered apart.")]
    pending: Annotated[bool, doc("It has not ended.")] = False
    new: Annotated[bool, doc("It is pending, and no earlier call on record has its operation and stack.")] = False
    usual: Annotated[
        CollectiveKind | None, doc("What the rank issued at this point of its earlier steps, if that was another.")
    ] = None
    usual_group: Annotated[str | None, doc("The `id` of the group in which it issued that.")] = None


class ProcessGroup(Record, frozen=True, kw_only=True):
    """Ranks that run collectives together, as one of them sees it."""

    id: Annotated[str, doc("Opaque, equal in all its members, and unique in the job.")]
    name: Annotated[str, doc("PyTorch's name for it. The default group is `0`.")]
    description: Annotated[str | None, doc("Such as `default_pg`, or `mesh_tp` for a device mesh's dimension.")] = None
    backend: Annotated[str, doc("`nccl` or `gloo`.")]
    size: Annotated[int | None, doc("Number of members.")] = None
    ranks: Annotated[tuple[int, ...], doc(f"The global ranks of its first {MOST_LISTED_RANKS} members.")] = ()
    rank_ranges: Annotated[str, doc("All members, such as `0-7,16`, or `0-56/8` for every eighth.")] = ""
    issued: Annotated[int | None, doc("Sequence number of the last collective that this rank has issued.")] = None
    completed: Annotated[int | None, doc("That of the last one known to have ended, with all before it.")] = None
    idle_s: Annotated[float | None, doc("Time since this rank last issued anything in it.")] = None
    waiting_s: Annotated[float | None, doc("Age of its oldest call that has not ended. Null if all have.")] = None
    longest_gap_s: Annotated[
        float | None, doc("While a call waits: the longest time between two of the group's recent calls.")
    ] = None
    collectives: Annotated[tuple[CollectiveRate, ...], doc("Up to 16 of its recent ones, the most bytes first.")] = ()


class CollectiveColumn(Record, frozen=True, kw_only=True):
    """The last collectives of those ranks of a hung job that issued the same ones."""

    rank_ranges: Annotated[str, doc("The ranks, written as in a group.")]
    calls: Annotated[tuple[CollectiveCall | None, ...], doc("One for each row, oldest first. Null if not issued.")]


class Hang(Record, frozen=True, kw_only=True):
    """The collective at which a job hangs."""

    cause: Annotated[
        str,
        doc(
            "`absent` (a rank has not issued it), `left_loop` (it has gone on past the loop), `operation`, `size` or "
            "`dtype` (a rank issued another), `order` (across groups), `transport` (all issued the same), or "
            "`unseen` (all that can be read did)."
        ),
    ]
    group: Annotated[str, doc("The `name` of its group.")]
    description: Annotated[str | None, doc("That group's `description`.")] = None
    number: Annotated[int, doc("Its sequence number in that group.")]
    columns: Annotated[tuple[CollectiveColumn, ...], doc("The ranks' calls side by side, the odd ranks first.")] = ()
    first_difference: Annotated[int | None, doc("The index in `calls` at which the columns first differ.")] = None
