"""One round as compact text."""

from mltop.model.snapshot import Round
from mltop.outputs.text.once import finding_section, join_trimmed, notice_section, once_heading, progress_section
from mltop.views.bars import legend
from mltop.views.cluster.groups import GROUP_COLUMNS
from mltop.views.cluster.hosts import HOST_COLUMNS, HostLayout
from mltop.views.cluster.summary import summarize_cluster
from mltop.views.cluster.traffic import describe_traffic
from mltop.views.columns import draw_table, lay_out
from mltop.views.lines import Line, dim, wrap


def draw_cluster_once(snapshots: Round, width: int) -> list[Line]:
    summary = summarize_cluster(snapshots)
    merged, hosts = summary.merged, summary.hosts
    # The remarks are among the notices, in full.
    layout = lay_out([each for each in HOST_COLUMNS if each.title != "REMARK"], hosts, width)
    key = legend([row.phases for row in hosts] + [row.phases for row in summary.groups], width)
    unsampled = all(each.profile_state == "off" for snapshot in snapshots for each in snapshot.processes)
    # Without samples all ranks of a group share one row, which says nothing more than the group's own.
    groups = [row for row in summary.groups if not (unsampled and row.location and row.location.role == "dim")]
    ranks = draw_table(GROUP_COLUMNS, groups, width) if groups else [dim("No ML process to show.")]
    if groups and unsampled:
        ranks += wrap("No stacks were taken. With --duration 5 they are, unless --no-stacks is set.", width, "dim")
    answered = any(row.host for row in hosts)
    sections = [
        [once_heading(merged, summary.heading[:1], summary.heading[1:], width)],
        finding_section(merged, width),
        progress_section(snapshots, width),
        [*ranks, *([key] if key else [])] if answered else [],
        [layout.heading(), *map(HostLayout(layout.columns, layout.gap, width).line, hosts)],
        [describe_traffic(merged.host, width)] if answered else [],
        notice_section(merged, width, remarks=True),
    ]
    return join_trimmed(sections, width)
