"""A run as one file that needs no network."""

from collections.abc import Sequence

from mltop import __version__
from mltop.model.run import JobRun, Run
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.document import document
from mltop.outputs.html.findings import cards, unchecked_section, verdict
from mltop.outputs.html.header import header, tiles
from mltop.outputs.html.hosts import absences_callout, hosts_section
from mltop.outputs.html.job import job_card
from mltop.outputs.html.markup import Content, clip, tag
from mltop.outputs.html.node import node_section
from mltop.outputs.html.parts import left_out, section
from mltop.recording.account.account import Account
from mltop.recording.account.episodes import gather_episodes
from mltop.recording.account.verdict import judge_run

_MOST_JOBS, _MOST_LOSSES = 8, 20


def render_report(account: Account, losses: Sequence[str] = ()) -> str:
    run = account.result(tuple(losses))
    axis = Axis(run, account.buckets.all)
    content = (
        header(run, account.last_with_job),
        tiles(run, next(iter(run.jobs), None)),
        _losses(run.losses),
        absences_callout(run),
        section("findings", "Findings", verdict(judge_run(run)), cards(gather_episodes(run), axis)),
        run_sections(account, run, axis, run.jobs),
    )
    return document(title_of(run), tag("main", content))


def title_of(run: Run) -> str:
    return f"{'SIMULATED ' * run.simulated}{clip(run.host, 100)}, {run.start.astimezone():%F %H:%M %Z} · mltop"


def run_sections(account: Account, run: Run, axis: Axis, jobs: Sequence[JobRun]) -> Content:
    """What the report and the live page share. The first of the `jobs` is unfolded."""
    accounts = {each.key: each for each in account.jobs}
    shown = [job_card(job, accounts[job.id], run, axis, unfolded=job is jobs[0]) for job in jobs[:_MOST_JOBS]]
    return (
        section("jobs", "Jobs", shown, left_out(jobs, _MOST_JOBS, "job")) if jobs else None,
        hosts_section(run),
        node_section(account, run, axis),
        unchecked_section(run.unchecked) if jobs else None,
        tag("footer", f"mltop {__version__}. Phases, ops and step times are estimates from stack samples."),
    )


def _losses(losses: Sequence[str]) -> Content:
    if not losses:
        return None
    items = tag("ul", (tag("li", each) for each in losses[:_MOST_LOSSES]))
    title = tag("b", "Part of the recording is missing")
    return tag("div", title, items, left_out(losses, _MOST_LOSSES, "loss"), class_="callout warning", id="losses")
