"""The page of `mltop serve`: the present, and below it the report of the time so far."""

from mltop.analysis.run.account import Account
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.document import document
from mltop.outputs.html.findings import cards
from mltop.outputs.html.header import header, tiles
from mltop.outputs.html.markup import tag
from mltop.outputs.html.parts import note, section
from mltop.outputs.html.present import present_section
from mltop.outputs.html.report import run_sections, title_of


def render_live(account: Account | None, interval_s: float) -> str:
    """Without an `account`, the first snapshot is still to come."""
    interval = f"{interval_s:g}"
    if account is None:
        waiting = tag("main", note("Waiting for the first snapshot."), data_interval=interval)
        return document("mltop", waiting, live=True)
    run, now = account.result(), account.last
    axis = Axis(run, account.buckets.all)
    jobs = sorted(run.jobs, key=lambda job: job.end != run.end)
    content = (
        header(run, now),
        present_section(now),
        section("findings", "So far", tiles(run, next(iter(jobs), None)), cards(run.findings, axis, unfold=False)),
        run_sections(account, run, axis, jobs),
    )
    main = tag("main", content, data_interval=interval, data_time=now.time.isoformat())
    return document(title_of(run), main, live=True)
