"""The latest round: findings, hosts, GPUs, processes, and notices."""

from collections.abc import Sequence
from urllib.parse import quote

from mltop.diagnosis.gathering import gather_findings, gather_transports
from mltop.diagnosis.verdict import judge_round
from mltop.model.finding import Finding
from mltop.model.snapshot import Round, Snapshot
from mltop.outputs.html.findings import cards, verdict
from mltop.outputs.html.markup import Content, Html, tag
from mltop.outputs.html.parts import left_out, note, phase_legend, section
from mltop.outputs.html.table import Table, styled
from mltop.views.cluster.hosts import HOST_COLUMNS, HostRow, host_rows
from mltop.views.columns import with_priorities
from mltop.views.gpu_table import gpu_columns, gpu_rows
from mltop.views.heading import describe_host
from mltop.views.link_table import network_parts
from mltop.views.notices import explain_no_gpu, find_notices
from mltop.views.process_rows import process_rows
from mltop.views.process_table import process_columns

_MOST_ROWS, _MOST_HOSTS, _MOST_NOTICES = 128, 256, 12


def cluster_section(snapshots: Round) -> Html:
    findings = tag("div", verdict(judge_round(snapshots)), cards(gather_findings(snapshots)), id="now-findings")
    return section("now", "Now", findings, _transports(snapshots), tag("div", _hosts(snapshots), id="now-hosts"))


def present_section(snapshot: Snapshot, findings: Sequence[Finding], *, among_others: bool = False) -> Html:
    """Return one host's present. `among_others`, it gets no verdict, as another host may hold up its job."""
    if not snapshot.reached:
        return section("now", "Now", _transports((snapshot,)), tag("div", cards(findings), id="now-findings"))
    parts: dict[str, Content] = {
        "findings": (None if among_others else verdict(judge_round((snapshot,))), cards(findings)),
        "gpus": _gpus(snapshot) if snapshot.gpus else None,
        "processes": _processes(snapshot) if snapshot.processes else None,
    }
    panels = (tag("div", part, id=f"now-{name}") for name, part in parts.items() if part)
    facts = (tag("span", styled(each)) for each in (*describe_host(snapshot)[1:], *network_parts(snapshot)) if each)
    return section("now", "Now", tag("p", facts, class_="facts usage"), panels, _notices(snapshot))


def _transports(snapshots: Round) -> Html:
    troubles = gather_transports(snapshots)[:_MOST_NOTICES]
    shown = (note(each.text) if each.reached else tag("p", each.text, class_="callout warning") for each in troubles)
    return tag("div", shown, id="now-transports")


def _hosts(snapshots: Round) -> Content:
    def link(row: HostRow) -> Html:
        return tag("a", tag("b", row.name), href=f"?host={quote(row.name, safe='')}")

    rows = host_rows(snapshots)[:_MOST_HOSTS]
    table = Table(with_priorities(HOST_COLUMNS, {"TIME GOES TO": 1}), rows, {"HOST": link})
    return table.draw(), phase_legend(row.phases for row in rows), left_out(snapshots, _MOST_HOSTS, "host")


def _gpus(snapshot: Snapshot) -> Content:
    table = Table(gpu_columns(snapshot.gpus), gpu_rows(snapshot.gpus[:_MOST_ROWS]))
    return table.draw(), left_out(snapshot.gpus, _MOST_ROWS, "GPU")


def _processes(snapshot: Snapshot) -> Content:
    rows = process_rows(snapshot.processes)
    shown = rows[:_MOST_ROWS]
    # A phone has room for four columns, and findings name ranks and GPUs.
    table = Table(with_priorities(process_columns(snapshot.time), {"RANK": 1, "GPU": 1, "USER": 8}), shown)
    return table.draw(), phase_legend(row.phases for row in shown), left_out(rows, _MOST_ROWS, "process")


def _notices(snapshot: Snapshot) -> Content:
    on_cpus = snapshot.processes and not any(each.on_gpu for each in snapshot.processes)
    texts = [] if snapshot.gpus or on_cpus else [explain_no_gpu(snapshot)]
    texts += (each.message for each in find_notices(snapshot))
    return tag("div", map(note, texts[:_MOST_NOTICES]), id="now-notices")
