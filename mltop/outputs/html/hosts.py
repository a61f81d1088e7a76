"""The remote hosts of a run: their means, and when they were not reached."""

from mltop.model.run import Run
from mltop.outputs.html.markup import Content, tag
from mltop.outputs.html.parts import left_out, section
from mltop.outputs.html.table import Table, keep_notable
from mltop.recording.account.hosts import describe_absences
from mltop.views.cluster.hosts import worst_by_host
from mltop.views.run_tables import host_run_columns

_MOST_ROWS, _MOST_ABSENCES = 256, 20


def hosts_section(run: Run) -> Content:
    if len(run.hosts) < 2:
        return None
    worst = worst_by_host(run.findings)
    shown = keep_notable(run.hosts, lambda host: host.name in worst or bool(host.unreached_count), _MOST_ROWS)
    table = Table(host_run_columns(worst), shown).draw()
    return section("hosts", "Hosts on average", tag("div", table, left_out(run.hosts, _MOST_ROWS, "host")))


def absences_callout(run: Run) -> Content:
    if not (sentences := describe_absences(run.hosts)):
        return None
    items = tag("ul", (tag("li", each) for each in sentences[:_MOST_ABSENCES]))
    more = left_out(sentences, _MOST_ABSENCES, "cause")
    return tag("div", tag("b", "Figures are missing"), items, more, class_="callout warning", id="absences")
