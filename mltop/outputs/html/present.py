"""The latest round: findings, hosts, GPUs, processes, and what is in the way."""

from collections.abc import Sequence

from mltop.diagnosis.gathering import gather_findings, gather_transports
from mltop.model.arithmetic import total
from mltop.model.finding import Finding
from mltop.model.gpu import Gpu
from mltop.model.process import Process
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import byte_rate, estimate, gib, percent, ranges, size
from mltop.outputs.html.findings import cards, verdict
from mltop.outputs.html.hosts import hosts_now
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import (
    DASH,
    Column,
    Form,
    Table,
    dim,
    figure,
    known,
    left_out,
    note,
    pair,
    phase_bar,
    phase_legend,
    section,
    stacked_bar,
)
from mltop.views.gpu_health import worst_trouble
from mltop.views.gpu_table import short_name
from mltop.views.notices import explain_no_gpu, find_notices
from mltop.views.outliers import gpu_util
from mltop.views.process_rows import by_gpu, process_rows, short_command

_MOST_ROWS, _MOST_NOTICES = 128, 12
_LOOKS = {"fault": "critical", "warning": "warning"}


def cluster_section(snapshots: Round) -> Html:
    findings = tag("div", verdict(snapshots), cards(gather_findings(snapshots)), id="now-findings")
    return section("now", "Now", findings, _transports(snapshots), tag("div", hosts_now(snapshots), id="now-hosts"))


def present_section(snapshot: Snapshot, findings: Sequence[Finding], *, among_others: bool = False) -> Html:
    """A host `among_others` gets no verdict: its job may be held up by another."""
    if not snapshot.reached:
        return section("now", "Now", _transports((snapshot,)), tag("div", cards(findings), id="now-findings"))
    gpus = snapshot.gpus
    rows = process_rows(snapshot.processes, order=lambda row: (row.process.rank or 0,) if row.depth else by_gpu(row))
    processes = [row.process for row in rows if row.kind == "process" and row.process.role != "launcher"]
    parts: dict[str, Content] = {
        "findings": (None if among_others else verdict((snapshot,)), cards(findings)),
        "gpus": (_GPUS.of(gpus[:_MOST_ROWS]), left_out(gpus, _MOST_ROWS, "GPU")) if gpus else None,
        "processes": _processes(processes) if processes else None,
    }
    panels = (tag("div", part, id=f"now-{name}") for name, part in parts.items() if part)
    return section("now", "Now", _host(snapshot), panels, _notices(snapshot))


def _transports(snapshots: Round) -> Html:
    troubles = gather_transports(snapshots)[:_MOST_NOTICES]
    shown = (note(each.text) if each.reached else tag("p", each.text, class_="callout warning") for each in troubles)
    return tag("div", shown, id="now-transports")


def _host(snapshot: Snapshot) -> Html:
    host = snapshot.host
    facts: dict[str, Content] = {
        "CPU": figure(host.cpu_pct, percent),
        "RAM": pair(host.memory_used_bytes, host.memory_total_bytes, gib, "GiB"),
        "Network": _traffic(host.network_tx_bytes_per_s, host.network_rx_bytes_per_s),
        "RDMA": _traffic(host.rdma_tx_bytes_per_s, host.rdma_rx_bytes_per_s),
    }
    return tag("p", (tag("span", f"{name} ", tag("b", value)) for name, value in facts.items()), class_="facts")


def _traffic(sent: float | None, received: float | None) -> Content:
    if sent is None and received is None:
        return DASH
    return "↑ ", figure(sent, byte_rate), " ↓ ", figure(received, byte_rate)


def _processes(processes: list[Process]) -> Content:
    shown = processes[:_MOST_ROWS]
    names = phase_legend(each.profile.phases for each in shown if each.profile)
    return _PROCESSES.of(shown), names, left_out(processes, _MOST_ROWS, "process")


def _notices(snapshot: Snapshot) -> Content:
    on_cpus = snapshot.processes and not any(each.on_gpu for each in snapshot.processes)
    texts = [] if snapshot.gpus or on_cpus else [explain_no_gpu(snapshot)]
    texts += (each.message for each in find_notices(snapshot))
    return tag("div", map(note, texts[:_MOST_NOTICES]), id="now-notices")


def _fresh(gpu: Gpu, field: str) -> float | None:
    """A stalled GPU's last figures would pass for new ones."""
    return known(getattr(gpu, field)) if gpu.state == "ok" else None


def _gpu_figure(gpu: Gpu, field: str, form: Form = percent) -> Html:
    return figure(_fresh(gpu, field), form)


def _memory_meter(gpu: Gpu) -> Content:
    used, whole = _fresh(gpu, "memory_used_bytes"), known(gpu.memory_total_bytes)
    return stacked_bar({"memory": 100 * used / whole}, "bar memory") if used is not None and whole else None


def _trouble(gpu: Gpu) -> Content:
    return [tag("span", text, class_=f"flag {_LOOKS.get(role, 'info')}") for text, role in worst_trouble(gpu)]


def _host_time(process: Process) -> Content:
    if process.profile and process.profile_state == "ok":
        return phase_bar(process.profile.phases)
    return tag("span", DASH, dim(" ", clip(process.profile_state, 20)), title=process.profile_detail)


_GPUS = Table[Gpu](
    (Column("GPU"), lambda gpu: tag("b", figure(gpu.index, str))),
    (Column("Name", "text minor"), lambda gpu: clip(short_name(gpu), 40)),
    (Column("Util", help="Time with any kernel running"), lambda gpu: _gpu_figure(gpu, "util_pct")),
    (Column("SM", help="SMs with work"), lambda gpu: _gpu_figure(gpu, "sm_active_pct")),
    (Column("Tensor", "number minor"), lambda gpu: _gpu_figure(gpu, "tensor_active_pct")),
    (Column("", "wide minor"), _memory_meter),
    (Column("Memory"), lambda gpu: pair(_fresh(gpu, "memory_used_bytes"), gpu.memory_total_bytes, gib, "GiB")),
    (Column("Temp", "number minor"), lambda gpu: _gpu_figure(gpu, "temperature_c", "{:.0f}°C".format)),
    (Column("Power"), lambda gpu: pair(_fresh(gpu, "power_w"), gpu.power_limit_w, "{:.0f}".format, "W")),
    (Column("", "text"), _trouble),
)
_PROCESSES = Table[Process](
    (Column("PID"), lambda each: tag("b", figure(each.pid, str))),
    (Column("User", "text minor"), lambda each: clip(each.user or "", 20) or DASH),
    (Column("Rank"), lambda each: figure(each.rank, str)),
    (Column("GPU"), lambda each: clip(ranges(use.index for use in each.gpus), 30) or DASH),
    (Column("Host time", "wide"), _host_time),
    (Column("Step", "number spare"), lambda each: figure(each.profile.step_s if each.profile else None, estimate)),
    (Column("Util", "number minor"), lambda each: figure(gpu_util(each), percent)),
    (Column("GPU mem", "number minor"), lambda each: figure(total(use.memory_bytes for use in each.gpus), size)),
    (Column("CPU", "number spare", "100% is one core"), lambda each: figure(each.cpu_pct, percent)),
    (Column("Command", "code minor"), lambda each: tag("span", clip(short_command(each), 200), class_="cut")),
)
