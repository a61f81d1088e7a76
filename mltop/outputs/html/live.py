"""The page of `mltop serve`: the present, and below it the report of the time so far."""

from datetime import datetime

from mltop.model.snapshot import Round, Snapshot
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.document import document
from mltop.outputs.html.findings import cards
from mltop.outputs.html.header import describe_hardware, header, heading, tiles
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import moment, note, section
from mltop.outputs.html.present import cluster_section, present_section
from mltop.outputs.html.report import run_sections, title_of
from mltop.recording.account.account import Account
from mltop.recording.account.episodes import gather_episodes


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
        cluster_section(now) if len(now) > 1 else present_section(now[0], now[0].findings),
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
    content = heading(name, facts, simulated=chosen.simulated), present_section(chosen, findings, among_others=True)
    main = _main(content, interval_s, chosen.time)
    return document(f"{'SIMULATED ' * chosen.simulated}{clip(name, 100)} · mltop", main, live=True)


def _main(content: Content, interval_s: float, time: datetime) -> Html:
    """Return the element that `live.js` renews, with the time of its figures."""
    return tag("main", content, data_interval=f"{interval_s:g}", data_time=time.isoformat(), data_moment=moment(time))
