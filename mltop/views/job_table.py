"""The traffic of each job and of its ranks, as a table."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from mltop.model.arithmetic import mean, total
from mltop.model.job import Job
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.model.units import byte_count, byte_rate, percent, plural
from mltop.views.columns import Column
from mltop.views.figures import DASH, show
from mltop.views.lines import Line, dim, plain
from mltop.views.process_rows import short_command
from mltop.views.process_table import rank_text


class JobRow(NamedTuple):
    job: Job
    members: tuple[Process, ...]
    is_job: bool  # the job's own row, and not that of one of its ranks

    @property
    def key(self) -> Hashable:
        return self.job.key, None if self.is_job else self.members[0].key


def job_rows(snapshot: Snapshot, *, detailed: bool = True) -> list[JobRow]:
    """When `detailed`, with each rank, and with every other process that has loaded NCCL."""
    listed, rows = {process.pid: process for process in snapshot.processes}, []
    for job in snapshot.jobs:
        if members := tuple(listed.pop(pid) for pid in job.pids if pid in listed):
            rows.append(JobRow(job, members, is_job=True))
            rows += [JobRow(job, (each,), is_job=False) for each in members if detailed and job.pids[1:]]
    for process in listed.values():
        if process.nccl and process.role != "launcher" and (detailed or process.nccl.transport_source == "log"):
            alone = Job(
                pids=(process.pid,),
                remote_tcp_tx_bytes_per_s=process.remote_tcp_tx_bytes_per_s,
                remote_tcp_rx_bytes_per_s=process.remote_tcp_rx_bytes_per_s,
            )
            rows.append(JobRow(alone, (process,), is_job=True))
    return rows


def job_title(row: JobRow) -> str:
    first = row.members[0]
    if row.is_job and row.job.pids[1:]:
        shown = f", {len(row.members)} shown" if len(row.members) < len(row.job.pids) else ""
        return plural(len(row.job.pids), "process" if first.rank is None else "rank") + shown
    return str(first.pid) if first.rank is None else f"{first.pid} rank {rank_text(first)}"


def _name(row: JobRow, _: int) -> Line:
    return [("" if row.is_job else "  ", ""), (job_title(row), "bold" if row.is_job else "")]


def _rdma(field: str) -> Callable[[JobRow, int], Line]:
    def cell(row: JobRow, _: int) -> Line:
        if not row.is_job:
            return []
        return dim("see ports") if row.job.ports and row.job.rdma_detail else show(getattr(row.job, field), byte_rate)

    return cell


def _remote(field: str) -> Callable[[JobRow, int], Line]:
    return lambda row, _: show(getattr(row.job if row.is_job else row.members[0], field), byte_rate)


def _local(row: JobRow) -> float | None:
    if row.is_job and len(row.members) < len(row.job.pids):
        return None
    sent = total(each.tcp_tx_bytes_per_s for each in row.members)
    return sent and max(sent - (total(each.remote_tcp_tx_bytes_per_s for each in row.members) or 0), 0)


def _per_step(row: JobRow, _: int) -> Line:
    return show(row.job.tx_bytes_per_step, lambda count: f"~{byte_count(count)}") if row.is_job else []


def _collectives(row: JobRow, _: int) -> Line:
    return show(mean(each.collective_pct for each in row.members), percent)


def _transport(row: JobRow, _: int) -> Line:
    found = [each.nccl for each in row.members if each.nccl and each.nccl.transport]
    names = dict.fromkeys("~" * (each.transport_source != "log") + (each.transport or "") for each in found)
    return plain(", ".join(names)) if names else DASH


def _holds_ports(row: JobRow) -> bool:
    return bool(row.job.ports)


JOB_COLUMNS: list[Column[JobRow]] = [
    Column("JOB", "", _name, 8, 0, right=False, fit_to=22),
    Column("RDMA RX", "", _rdma("rdma_rx_bytes_per_s"), 9, 4, relevant=_holds_ports),
    Column(
        "RDMA TX", "Only where no one else holds its ports", _rdma("rdma_tx_bytes_per_s"), 9, 1, relevant=_holds_ports
    ),
    Column("TCP RX", "", _remote("remote_tcp_rx_bytes_per_s"), 9, 3),
    Column("TCP TX", "To other hosts. A job's figure includes its workers", _remote("remote_tcp_tx_bytes_per_s"), 9, 2),
    Column(
        "LOCAL TCP",
        "Sent to processes on this host",
        lambda row, _: show(_local(row), byte_rate),
        9,
        7,
        relevant=lambda row: any(peer.local for each in row.members for peer in each.tcp_peers or ()),
    ),
    Column(
        "TX/STEP",
        "What leaves this host in a step",
        _per_step,
        8,
        5,
        relevant=lambda row: row.job.step_s and row.job.tx_bytes_per_step != 0,
    ),
    Column(
        "COLL",
        "Share of time in collectives. On a GPU it needs NCCL's Inspector",
        _collectives,
        4,
        6,
        relevant=lambda row: row.job.id or row.members[0].collective_source,
    ),
    Column(
        "NCCL",
        "Its transport between hosts. With ~, inferred from traffic",
        _transport,
        4,
        6,
        right=False,
        fit_to=14,
        relevant=lambda row: row.members[0].nccl,
    ),
    Column(
        "COMMAND", "", lambda row, _: plain(short_command(row.members[0]) * row.is_job), 12, 8, False, grow_to=10_000
    ),
]
