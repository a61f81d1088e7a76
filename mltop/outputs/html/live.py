"""The page of `mltop serve`: the present, and below it the report of the time so far."""

from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote

from mltop.diagnosis import words
from mltop.diagnosis.gathering import gather_findings, gather_transports
from mltop.diagnosis.verdict import judge_round
from mltop.model.finding import Finding
from mltop.model.rank_groups import group_ranks
from mltop.model.snapshot import Round, Snapshot
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.document import document
from mltop.outputs.html.findings import cards, verdict
from mltop.outputs.html.header import describe_hardware, header, heading, tiles
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import left_out, moment, note, phase_legend, section
from mltop.outputs.html.report import run_sections, title_of
from mltop.outputs.html.table import Table, styled
from mltop.recording.account.account import Account
from mltop.recording.account.episodes import gather_episodes
from mltop.views.cluster.hosts import HOST_COLUMNS, HostRow, host_rows
from mltop.views.collective_table import COLLECTIVE_COLUMNS, collective_rows, explain_no_groups, layout_text
from mltop.views.columns import with_priorities
from mltop.views.gpu_table import gpu_columns, gpu_rows
from mltop.views.heading import describe_host
from mltop.views.link_table import network_parts
from mltop.views.notices import ending_notices, explain_no_gpu, find_notices
from mltop.views.process_rows import process_rows
from mltop.views.process_table import process_columns
from mltop.views.progress import summarize_jobs

_MOST_ROWS, _MOST_HOSTS, _MOST_NOTICES, _MOST_JOBS = 128, 256, 12, 16


def render_live(account: Account | None, interval_s: float) -> str:
    """Return the page. `account` is None until the first snapshot has come."""
    if account is None:
        waiting = tag("main", note("Waiting for the first snapshot."), data_interval=f"{interval_s:g}")
        return document("mltop", waiting, live=True)
    run, now = account.result(), account.last
    axis = Axis(run, account.buckets.all)
    jobs = sorted(run.jobs, key=lambda job: job.end != run.end)
    content = (
        header(run, account.last_with_job),
        _cluster_now(now) if len(now) > 1 else _host_now(now[0], now[0].findings),
        section(
            "findings", "So far", tiles(run, next(iter(jobs), None)), cards(gather_episodes(run), axis, unfold=False)
        ),
        run_sections(account, run, axis, jobs),
    )
    return document(title_of(run), _main(content, interval_s, run.end), live=True)


def render_host(snapshots: Round, chosen: Snapshot, interval_s: float) -> str:
    """Return the page with the present of one host among several."""
    name = chosen.host.name
    findings = [each for snapshot in snapshots for each in snapshot.findings if name in (each.host, *each.hosts)]
    facts = [tag("a", "← All hosts", href="./"), *describe_hardware((chosen,))]
    content = heading(name, facts, simulated=chosen.simulated), _host_now(chosen, findings, among_others=True)
    main = _main(content, interval_s, chosen.time)
    return document(f"{'SIMULATED ' * chosen.simulated}{clip(name, 100)} · mltop", main, live=True)


def _main(content: Content, interval_s: float, time: datetime) -> Html:
    """Return the element that `live.js` renews, with the time of its figures."""
    return tag("main", content, data_interval=f"{interval_s:g}", data_time=time.isoformat(), data_moment=moment(time))


def _cluster_now(snapshots: Round) -> Html:
    findings = tag(
        "div", verdict(judge_round(snapshots)), cards(gather_findings(snapshots), unfold=False), id="now-findings"
    )
    progress = (jobs := _progress(snapshots)) and tag("div", jobs, id="now-progress")
    hosts = tag("div", _hosts(snapshots), id="now-hosts")
    ended = [note(each.message) for snapshot in snapshots for each in ending_notices(snapshot)][:_MOST_NOTICES]
    return section("now", "Now", findings, _transports(snapshots), progress, hosts, tag("div", ended, id="now-notices"))


def _host_now(snapshot: Snapshot, findings: Sequence[Finding], *, among_others: bool = False) -> Html:
    """Return one host's present. `among_others`, it gets no verdict, as another host may hold up its job."""
    if not snapshot.reached:
        return section("now", "Now", _transports((snapshot,)), tag("div", cards(findings), id="now-findings"))
    parts: dict[str, Content] = {
        "findings": (None if among_others else verdict(judge_round((snapshot,))), cards(findings, unfold=False)),
        "progress": _progress((snapshot,)),
        "processes": _processes(snapshot) if snapshot.processes else None,
        "gpus": _gpus(snapshot) if snapshot.gpus else None,
        "collectives": _collectives(snapshot),
    }
    panels = (tag("div", part, id=f"now-{name}") for name, part in parts.items() if part)
    facts = (tag("span", styled(each)) for each in (*describe_host(snapshot)[1:], *network_parts(snapshot)) if each)
    return section("now", "Now", panels, tag("p", facts, class_="facts usage"), _notices(snapshot))


def _progress(snapshots: Round) -> Content:
    jobs = summarize_jobs(snapshots)
    shown = [
        (
            tag("p", (tag("span", styled(part)) for part in job.parts.values()), class_="facts usage"),
            note(clip(job.note, 500)) if job.note else None,
        )
        for job in jobs[:_MOST_JOBS]
    ]
    return (shown, left_out(jobs, _MOST_JOBS, "job")) if jobs else None


def _transports(snapshots: Round) -> Html:
    troubles = gather_transports(snapshots)[:_MOST_NOTICES]
    shown = (note(each.text) if each.reached else tag("p", each.text, class_="callout warning") for each in troubles)
    return tag("div", shown, id="now-transports")


def _hosts(snapshots: Round) -> Content:
    def link(row: HostRow) -> Html:
        return tag("a", tag("b", row.name), href=f"?host={quote(row.name, safe='')}")

    rows = host_rows(snapshots)[:_MOST_HOSTS]
    # These stay on a phone, where the bar gives up its room to them.
    table = Table(with_priorities(HOST_COLUMNS, {"RANKS": 0, "UTIL": 0, "TIME GOES TO": 0}), rows, {"HOST": link})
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


def _collectives(snapshot: Snapshot) -> Content:
    jobs = [job.processes for job in group_ranks((snapshot,)) if job.job][:_MOST_JOBS]
    return [
        (
            note(", ".join(filter(None, (f"Collectives of {words.name(ranks)}", layout_text(ranks))))),
            Table(COLLECTIVE_COLUMNS, rows[:_MOST_ROWS]).draw() if rows else None,
            left_out(rows, _MOST_ROWS, "collective"),
            note(unknown) if unknown else None,
        )
        for ranks in jobs
        for rows, unknown in [(collective_rows(ranks), explain_no_groups(ranks))]
        if rows or unknown
    ]


def _notices(snapshot: Snapshot) -> Content:
    on_cpus = snapshot.processes and not any(each.on_gpu for each in snapshot.processes)
    texts = [] if snapshot.gpus or on_cpus else [explain_no_gpu(snapshot)]
    texts += (each.message for each in find_notices(snapshot))
    return tag("div", map(note, texts[:_MOST_NOTICES]), id="now-notices")
