"""What a job's log, the kernel or the scheduler says about the job's end."""

from datetime import datetime
from typing import Annotated

from mltop.model.record import Record, doc

# Each cause of a job's end, and the kind of finding that it draws.
CAUSES = {
    "exception": "crashed",
    "cuda_error": "crashed",  # or another accelerator's
    "signal": "crashed",  # one that a process draws on itself, such as SIGSEGV or SIGABRT
    "exit_code": "crashed",  # a status other than 0, with nothing else to go by
    "timeout": "crashed",  # of a collective or a rendezvous. A symptom if there is any other cause.
    "peer_lost": "crashed",  # a connection to another rank broke. A symptom too.
    "gpu_memory": "out_of_memory",
    "host_memory": "out_of_memory",
    "cgroup_memory": "out_of_memory",
    "shared_memory": "out_of_memory",
    "time_limit": "killed",
    "preemption": "killed",  # or a requeue, or an eviction
    "cancel": "killed",
    "node_failure": "killed",
    "interrupt": "killed",  # Ctrl-C
    "kill": "killed",  # a signal from a sender that is not known
}
SYMPTOMS = ("timeout", "peer_lost")
# What else an event can tell.
NOTICES = (
    "exit",  # a launcher or a shell reports a process's `exit_code` or `signal`
    "teardown",  # a launcher ends the remaining ranks, or one of those says so
    "restart",  # a launcher starts the ranks anew
    "finish",  # the job has come to its end
    "detail",  # it is no failure in itself, but may explain one: an Xid, or a failed assertion in a kernel
)
FIGURES = ("gpu", "xid", "peer", "timeout_s", "timeout_ms")
SIZES = ("asked", "total", "free", "held", "allocated", "unused")  # with their units, as in `2.00 GiB`
# The names that a signature's groups can have. The last three are true if they match any text.
GROUPS = (
    *("rank", "local_rank", "task", "host", "pid", "worker", "error_type", "message", "exit_code", "signal"),
    *FIGURES,
    *SIZES,
    *("in_worker", "by_launcher", "first"),
)


class LogLine(Record, frozen=True):
    """A line that a finding quotes."""

    file: Annotated[str, doc("Its file, or else where it is from, such as `stdin`, `sacct` or `dmesg`.")]
    number: Annotated[int | None, doc("Its number, from 1, as `grep -n` counts.")]
    text: Annotated[str, doc("Its text without colours, with secrets masked, and cut short if it is long.")]


NO_LINE = LogLine("", None, "")  # of an event that no log holds, such as an exit that mltop saw


class LogEvent(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A traceback, or a line that a signature knows. All its text is masked already."""

    what: str  # one of CAUSES or NOTICES
    line: LogLine  # of a traceback, the one that names the exception
    time: datetime | None = None  # from the line's own stamp; without a zone in that, it is taken for UTC
    count: int = 1  # of like events that this one stands for
    more_ranks: tuple[int, ...] = ()  # theirs

    # The process that it is about. For a launcher's report, that is not the one that wrote the line.
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # srun's or mpirun's label, which is a rank only if the task starts no ranks itself
    host: str | None = None
    pid: int | None = None
    worker: int | None = None  # the number of a loader worker
    in_worker: bool = False  # it happened in a loader worker, known by number or not
    by_launcher: bool = False  # a launcher's own exception, such as ChildFailedError
    first: bool = False  # a launcher calls it the first failure that it saw

    error_type: str | None = None  # of an exception; of a chain, the one that began it, unless that was handled
    message: str | None = None
    site: str | None = None  # the user's innermost line, as `path/to/train.py:141`
    code: str | None = None
    uncaught: bool | None = None  # its traceback begins at the program's top. None without a traceback.
    exit_code: int | None = None
    signal: int | None = None
    # By name: gpu, xid, peer (a rank), timeout_s, and asked_, total_, free_, held_, allocated_ and unused_bytes.
    figures: dict[str, float] = {}  # noqa: RUF012 (msgspec copies it)
    advice: str | None = None  # from its signature

    outlived: bool = False  # the job logged new steps after it, more than other ranks may have had under way
    step: int | None = None  # the last that the log showed before it
    before: LogLine | None = None  # the last ordinary line before it, of its rank if that is known


class LogDigest(Record, frozen=True, kw_only=True, omit_defaults=True):
    """All that is kept of one log. Its size has a bound, however long the log is."""

    file: str
    events: tuple[LogEvent, ...] = ()  # in the order of their first lines
    line_count: int = 0
    ranks: tuple[int, ...] = ()  # that prefix some line; it may lack those of a large log's uneventful parts
    world_size: int | None = None
    step: int | None = None  # the last that it shows
    total_steps: int | None = None  # only where that is the whole run's end, and not an epoch's
    last_line: LogLine | None = None
    damage: str | None = None  # why it could not be read to its end


class LogFile(Record, frozen=True, kw_only=True):
    """A log that `mltop why` was given, or found in a folder."""

    path: Annotated[str, doc("Its file, or `stdin`.")]
    lines: Annotated[int, doc("How many lines were read.")]
    damage: Annotated[str | None, doc("Why it could not be read to its end. Null if it was.")] = None
    left_out: Annotated[str | None, doc("Why it is no log, as when it is empty or binary. Null if it is one.")] = None


class Signature(Record, frozen=True, kw_only=True):
    """A `[[signatures]]` entry of a rules file."""

    id: str
    what: str  # one of CAUSES or NOTICES, or `harmless` for a line or a traceback that only looks like a failure
    text: tuple[str, ...]  # the line holds one of these, letter for letter; without any, another signature's
    line: str | None = None  # it also matches this regular expression, whose named groups fill the event
    advice: str | None = None
    own: bool = False  # it is from a user's file, so its `line` is matched under a time limit
