"""One round as compact text."""

from mltop.model.snapshot import Round
from mltop.outputs.text.once import finding_section, join_sections, notice_section, once_heading
from mltop.views.bars import legend
from mltop.views.cluster.groups import GROUP_COLUMNS
from mltop.views.cluster.hosts import HOST_COLUMNS, HostLayout
from mltop.views.cluster.picture import picture_of
from mltop.views.cluster.traffic import describe_traffic
from mltop.views.columns import draw_table, lay_out
from mltop.views.lines import Line, dim, wrap


def draw_cluster_once(snapshots: Round, width: int) -> list[Line]:
    picture = picture_of(snapshots)
    whole, hosts = picture.whole, picture.hosts
    # The remarks follow below, in full.
    layout = lay_out([each for each in HOST_COLUMNS if each.title != "REMARK"], hosts, width)
    key = legend([row.phases for row in hosts] + [row.phases for row in picture.groups], width)
    unsampled = all(each.profile_state == "off" for snapshot in snapshots for each in snapshot.processes)
    # Without samples there is one group for each team, which says nothing more than the team's own row.
    groups = [row for row in picture.groups if not (unsampled and row.key[2] and row.key[2].role == "dim")]
    if groups:
        ranks = draw_table(GROUP_COLUMNS, groups, width)
        ranks += (
            wrap("No stacks were taken. With --duration 5 they are, unless --no-stacks is set.", width, "dim")
            if unsampled
            else []
        )
    else:
        ranks = [dim("No ML process to show.")]
    answered = any(row.host for row in hosts)
    sections = [
        [once_heading(whole, picture.heading[:1], picture.heading[1:], width)],
        [layout.heading(), *map(HostLayout(layout.columns, layout.gap, width).line, hosts)],
        [*ranks, *([key] if key else [])] if answered else [],
        [describe_traffic(whole.host, width)] if answered else [],
        finding_section(whole, width),
        notice_section(whole, width),
    ]
    return join_sections(sections, width)
