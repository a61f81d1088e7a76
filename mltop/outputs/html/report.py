"""A run as one file that needs no network."""

from collections.abc import Sequence

from mltop import __version__
from mltop.model.run import JobRun, Run
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.document import document
from mltop.outputs.html.findings import cards, unchecked_section, verdict
from mltop.outputs.html.header import header, tiles
from mltop.outputs.html.job import job_card
from mltop.outputs.html.markup import Content, clip, tag
from mltop.outputs.html.node import node_section
from mltop.outputs.html.parts import left_out, note, section
from mltop.outputs.html.table import Table, keep_notable
from mltop.recording.account.account import Account
from mltop.recording.account.episodes import gather_episodes
from mltop.recording.account.hosts import describe_absences
from mltop.recording.account.verdict import judge_run
from mltop.views.cluster.hosts import worst_by_host
from mltop.views.run import other_endings
from mltop.views.run_tables import host_run_columns

_MOST_JOBS, _MOST_HOSTS, _MOST_WARNINGS = 8, 256, 20


def render_report(account: Account, losses: Sequence[str] = ()) -> str:
    run = account.result(tuple(losses))
    axis, judged = Axis(run, account.buckets.all), judge_run(run)
    ended = map(note, other_endings(run, judged))
    content = (
        header(run, account.last_with_job),
        section("findings", "Findings", verdict(judged), cards(gather_episodes(run), axis), ended),
        _warning("losses", "Part of the recording is missing", run.losses, "loss"),
        _warning("absences", "Figures are missing", describe_absences(run.hosts), "cause"),
        tiles(run, next(iter(run.jobs), None)),
        run_sections(account, run, axis, run.jobs),
    )
    return document(title_of(run), tag("main", content))


def title_of(run: Run) -> str:
    return f"{'SIMULATED ' * run.simulated}{clip(run.host, 100)}, {run.start.astimezone():%F %H:%M %Z} · mltop"


def run_sections(account: Account, run: Run, axis: Axis, jobs: Sequence[JobRun]) -> Content:
    """Return the sections that the report and the live page share. The first of the `jobs` is unfolded."""
    accounts = {each.key: each for each in account.jobs}
    shown = [job_card(job, accounts[job.id], run, axis, unfolded=job is jobs[0]) for job in jobs[:_MOST_JOBS]]
    return (
        section("jobs", "Jobs", shown, left_out(jobs, _MOST_JOBS, "job")) if jobs else None,
        _hosts(run) if len(run.hosts) > 1 else None,
        node_section(account, run, axis),
        unchecked_section(run.unchecked) if jobs else None,
        tag("footer", f"mltop {__version__}. Phases, ops and times marked ~ are estimates from stack samples."),
    )


def _hosts(run: Run) -> Content:
    worst = worst_by_host(run.findings)
    shown = keep_notable(run.hosts, lambda host: host.name in worst or bool(host.unreached_count), _MOST_HOSTS)
    table = Table(host_run_columns(worst), shown).draw()
    return section("hosts", "Hosts on average", tag("div", table, left_out(run.hosts, _MOST_HOSTS, "host")))


def _warning(key: str, title: str, sentences: Sequence[str], noun: str) -> Content:
    items = tag("ul", (tag("li", each) for each in sentences[:_MOST_WARNINGS]))
    more = left_out(sentences, _MOST_WARNINGS, noun)
    return tag("div", tag("b", title), items, more, class_="callout warning", id=key) if sentences else None
