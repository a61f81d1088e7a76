"""A row for each host."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec import field
from msgspec.structs import replace

from mltop.model.arithmetic import mean, total
from mltop.model.finding import Finding
from mltop.model.process import SERVERS, Process
from mltop.model.rank_groups import is_rank
from mltop.model.record import Record
from mltop.model.servers import group_servers, serving_of
from mltop.model.serving import Serving
from mltop.model.snapshot import Host, Round, Snapshot
from mltop.model.step_time import Counted, median_step_s, step_time
from mltop.model.units import byte_rate, percent, ranges, size
from mltop.views.bars import labelled_phase_bar
from mltop.views.cluster.places import brief_phases
from mltop.views.columns import Column, Layout, number_column, text_column
from mltop.views.figures import DASH
from mltop.views.lines import Line, fit, plain
from mltop.views.progress import steps_done
from mltop.views.serving import add_up, serving_columns
from mltop.views.severity import ROLES, severity_role


class HostRow(Record, frozen=True, kw_only=True):
    name: str = ""
    state: str = ""
    role: str = ""  # of the state
    remark: str = ""  # on the connection
    host: Host | None = None  # None if it does not answer
    finding: str = ""  # the summary of the finding that `state` names
    ranks: str = ""
    first_rank: int | None = None
    commands: str = ""
    gpu_count: int = 0
    util_pct: float | None = None
    sm_active_pct: float | None = None
    gpu_memory_bytes: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    step_s: float | None = None
    counted: bool = False  # that time is no estimate
    phases: dict[str, float] = {}  # noqa: RUF012 (never changed)
    steps: Line = field(default_factory=lambda: DASH)
    serving: Serving | None = None

    @property
    def urgency(self) -> int:
        return ROLES.index(self.role)


def host_rows(snapshots: Round, figures: Iterable[HostRow] = ()) -> list[HostRow]:
    """Return a row for each host: those in trouble first, and otherwise in the order given.

    `figures` has the `host_figures` of each, if the caller has them already.
    """
    worst = worst_by_host(finding for each in snapshots for finding in each.findings)
    hosts = zip(snapshots, figures or map(host_figures, snapshots), strict=True)
    rows = (_with_state(row, snapshot, worst.get(snapshot.host.name)) for snapshot, row in hosts)
    return sorted(rows, key=lambda row: row.urgency)


def worst_by_host(findings: Iterable[Finding]) -> dict[str, Finding]:
    """Return, by host name, the most serious warning or critical finding whose cause is on that host."""
    worst: dict[str, Finding] = {}
    for finding in sorted((each for each in findings if each.severity != "info"), key=lambda each: -each.seriousness):
        for host in finding.hosts or (finding.host,):
            worst.setdefault(host, finding)
    return worst


def connection_state(snapshot: Snapshot) -> tuple[str, str, str]:
    """Return the state of the connection as a word, that word's role, and the reason or remark."""
    transport = snapshot.source("transport")
    detail = (transport.detail if transport else None) or ""
    if transport is None or transport.state == "ok":
        return "remark" if detail else "ok", "dim", detail
    if transport.state != "stalled":
        return transport.state, "fault", detail
    return ("connecting", "dim", detail) if transport.age_s is None else ("late", "warning", detail)


def _with_state(row: HostRow, snapshot: Snapshot, finding: Finding | None) -> HostRow:
    state, role, remark = connection_state(snapshot)
    if not snapshot.reached:
        return HostRow(name=snapshot.host.name, state=state, role=role, remark=remark)
    if finding:
        state, role = finding.kind, severity_role(finding.severity)
    host, summary = snapshot.host, finding.summary if finding else ""
    return replace(row, name=host.name, state=state, role=role, remark=remark, host=host, finding=summary)


def host_figures(snapshot: Snapshot) -> HostRow:
    """Return the part of its row that the host knows by itself."""
    processes, gpus = list(filter(is_rank, snapshot.processes)), [each for each in snapshot.gpus if each.state == "ok"]
    in_jobs = [each for each in processes if each.job]
    in_jobs = [each for each in in_jobs if not each.server] or in_jobs  # a server would blur a trainer's figures
    workers = [each for each in in_jobs if each.role not in SERVERS] or in_jobs or processes
    step_s = median_step_s(workers)
    serving = add_up(serving_of(each.processes) for each in group_servers(processes))
    return HostRow(
        ranks=_ranks(in_jobs),
        first_rank=min([each.rank for each in workers if each.rank is not None], default=None),
        commands=" ".join({word: None for each in processes for word in (each.user or "", *each.command[:4])}),
        gpu_count=len(snapshot.gpus),
        util_pct=mean([each.util_pct for each in gpus]),
        sm_active_pct=mean([each.sm_active_pct for each in gpus]),
        gpu_memory_bytes=total([each.memory_used_bytes for each in gpus]),
        power_w=total([each.power_w for each in gpus]),
        temperature_c=max([each.temperature_c for each in gpus if each.temperature_c is not None], default=None),
        step_s=step_s and float(step_s),
        counted=isinstance(step_s, Counted),
        phases=brief_phases(workers),
        steps=steps_done(workers) if len({each.job or each.pid for each in workers}) == 1 else DASH,
        serving=serving and replace(serving, options={}),
    )


def _ranks(processes: Sequence[Process]) -> str:
    """Return `8-15`, or `ps 1, worker 2-3`."""
    by_role: defaultdict[str, list[int]] = defaultdict(list)
    for each in processes:
        if each.rank is not None:
            by_role[each.role or ""].append(each.rank)
    return ", ".join(f"{role} {ranges(numbers)}".strip() for role, numbers in sorted(by_role.items()))


def _step_s(row: HostRow) -> float | None:
    return Counted(row.step_s) if row.step_s and row.counted else row.step_s


def _first_rank(row: HostRow) -> float:
    return math.inf if row.first_rank is None else row.first_rank


def _of_host(name: str) -> Callable[[HostRow], float | None]:
    return lambda row: getattr(row.host, name, None)


HOST_COLUMNS: list[Column[HostRow]] = [
    text_column("HOST", "", lambda row: row.name, 4, 0, "bold", fit_to=24),
    Column(
        "STATE",
        "Its connection (`connecting`, `late`, `failed`), or its worst finding. `remark`: a login banner or version",
        lambda row, _: [(row.state, row.role)],
        5,
        0,
        right=False,
        fit_to=19,
        order=lambda row: (row.urgency, row.state == "ok", row.state),
        tooltip=lambda row: row.finding or row.remark,
    ),
    text_column("RANKS", "", lambda row: row.ranks or None, 5, 1, fit_to=24, order=_first_rank),
    number_column("GPUS", "", lambda row: row.gpu_count or None, "{}", 4, 10),
    number_column("UTIL", "With SM, the mean of its GPUs", lambda row: row.util_pct, percent, 4, 2),
    number_column("SM", "", lambda row: row.sm_active_pct, percent, 4, 4),
    number_column("GPU MEM", "With POWER, the sum of its GPUs", lambda row: row.gpu_memory_bytes, size, 8, 10),
    number_column("POWER", "", lambda row: row.power_w, "{:.0f} W", 6, 6),
    number_column("TEMP", "Its hottest GPU", lambda row: row.temperature_c, "{:.0f}°C", 5, 7),
    number_column("CPU", "Of all its cores", _of_host("cpu_pct"), percent, 4, 5),
    number_column("RAM", "", _of_host("memory_used_bytes"), size, 8, 11),
    number_column("RDMA TX", "", _of_host("rdma_tx_bytes_per_s"), byte_rate, 9, 12),
    number_column("IP TX", "", _of_host("network_tx_bytes_per_s"), byte_rate, 9, 13),
    Column(
        "PROGRESS",
        "Steps done, of the total, on a host with one job",
        lambda row, _: row.steps,
        8,
        9,
        fit_to=27,
        whole=True,
        relevant=lambda row: row.steps != DASH,
    ),
    number_column("STEP", "", _step_s, step_time, 7, 8),
    *serving_columns(lambda row: row.serving, 9),
    Column(
        "TIME GOES TO",
        "The mean of its workers, without any servers beside them",
        lambda row, width: labelled_phase_bar(row.phases, width) or DASH,
        24,
        3,
        right=False,
        grow_to=50,
        relevant=lambda row: row.phases,
    ),
    text_column("REMARK", "", lambda row: row.remark, 16, 14, "dim", grow_to=200, order=None),
]


@dataclass(frozen=True)
class HostLayout(Layout[HostRow]):
    """A layout in which a host that does not answer shows the reason in place of its figures."""

    width: int

    def line(self, row: HostRow) -> Line:
        if row.host:
            return super().line(row)
        return fit(Layout(self.columns[:2], self.gap).line(row) + plain(" " * self.gap + row.remark), self.width)
