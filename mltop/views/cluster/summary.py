"""Everything that is shown of one round of many hosts. It is small, and holds no reference to their processes."""

from collections import Counter
from typing import NamedTuple

from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import plural
from mltop.views.cluster.groups import GroupRow, group_rows, groups_by_role
from mltop.views.cluster.heat_cells import CellGroup, gpu_sections, rank_sections
from mltop.views.cluster.hosts import HostRow, host_rows
from mltop.views.cluster.merged import merge_hosts
from mltop.views.cluster.traffic import TrafficRow, traffic_rows
from mltop.views.lines import Line, join, plain


class ClusterSummary(NamedTuple):
    merged: Snapshot
    heading: list[Line]  # in order of importance, for `join_fitting`
    hosts: list[HostRow]
    groups: list[GroupRow]
    traffic: list[TrafficRow]
    gpus: tuple[CellGroup, ...]
    ranks: tuple[CellGroup, ...]
    cell_count: int


def summarize_cluster(snapshots: Round) -> ClusterSummary:
    merged, hosts, groups = merge_hosts(snapshots), host_rows(snapshots), groups_by_role(snapshots)
    gpu_count, rank_count = sum(len(each.gpus) for each in snapshots), sum(len(each.members) for each in groups)
    in_jobs = sum(len(each.members) for each in groups if each.job)
    absent = Counter((row.state, row.role) for row in hosts if not row.host)
    states = ([(f"{count:,} {state}", role)] for (state, role), count in absent.items())
    heading = [
        join([[(plural(len(hosts), "host"), "bold")], *states], ", "),
        plain(plural(gpu_count, "GPU")) if gpu_count else [],
        plain(plural(in_jobs, "rank")) if in_jobs else [],
        plain(merged.host.name),
    ]
    sections = gpu_sections(snapshots), rank_sections(groups)
    cell_count = len(hosts) + gpu_count + rank_count
    return ClusterSummary(merged, heading, hosts, group_rows(groups), traffic_rows(snapshots), *sections, cell_count)
