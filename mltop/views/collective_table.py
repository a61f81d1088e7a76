"""A job's process groups and their collectives, as a table. Groups that do the same work share their rows."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from mltop.model.arithmetic import mean
from mltop.model.collective_words import group_label, operation
from mltop.model.nccl import Collective, Nccl
from mltop.model.parallel_layout import job_layout
from mltop.model.process import Process
from mltop.model.process_group import CollectiveRate, ProcessGroup
from mltop.model.units import brief_time, byte_rate, duration, short_site, size
from mltop.views.columns import Column, draw_table, text_column
from mltop.views.figures import Form, show
from mltop.views.lines import Line, dim, hanging, join, paragraphs, plain, text_of, titled, wrap

_MOST_COLLECTIVES = 16  # of one set of groups
_WAITING_S = 5  # a group whose oldest call is this old gets rows of its own
_BELOW = dim("see below")
_NO_GROUP = "PyTorch's flight recorder shows no collective."


class CollectiveRow(NamedTuple):
    groups: Sequence[ProcessGroup]  # like ones. Only their first row has them.
    collective: CollectiveRate | None


def collective_rows(ranks: Sequence[Process]) -> list[CollectiveRow]:
    """Return a row for each collective of each set of like groups: those that wait first, then the largest."""
    views: defaultdict[str, list[ProcessGroup]] = defaultdict(list)
    for group in (group for rank in ranks for group in rank.groups or ()):
        views[group.id].append(group)
    alike: defaultdict[Hashable, list[ProcessGroup]] = defaultdict(list)
    for group in map(_merge_views, views.values()):
        work = frozenset((each.name, each.site) for each in group.collectives)
        alike[group.description, group.backend, group.size, work, _waiting_s([group]) is None].append(group)
    sets = [(groups, _merge_collectives(groups)) for groups in alike.values()]
    sets.sort(
        key=lambda each: (_waiting_s(each[0]) is None, -max((rate.size_bytes or 0 for rate in each[1]), default=-1))
    )
    return [
        CollectiveRow(() if number else groups, collective)
        for groups, collectives in sets
        for number, collective in enumerate([*collectives] or [None])
    ]


def explain_no_groups(ranks: Sequence[Process]) -> str:
    """Return why some of the ranks' groups are unknown, or nothing."""
    return next((each.groups_detail for each in ranks if each.groups_detail), "")


def layout_text(ranks: Sequence[Process]) -> str:
    """Return `4 data x 2 tensor`, or nothing if the groups do not tell."""
    return layout.text if (layout := job_layout(ranks)) else ""


def collective_lines(ranks: Sequence[Process], width: int) -> list[Line]:
    """Return the table of the ranks' groups, and below it the times that NCCL's Inspector took in the first rank."""
    rows, timed = collective_rows(ranks), (ranks[0].nccl or Nccl()).collectives
    unused = _NO_GROUP if not rows and any(each.groups is not None for each in ranks) else ""
    inspected = draw_table(_INSPECTOR_COLUMNS, timed, width) if timed else []
    sections = [
        _draw(rows, width) if rows else [],
        wrap(explain_no_groups(ranks) or unused, width, "dim"),
        titled(f"Timed by NCCL's Inspector in PID {ranks[0].pid}", inspected, "dim"),
    ]
    return paragraphs(sections)


def _draw(rows: Sequence[CollectiveRow], width: int) -> list[Line]:
    lines = draw_table(COLLECTIVE_COLUMNS, rows, width)
    cut = [row for row, line in zip(rows, lines[1:], strict=True) if _BELOW[0] in line]
    members = (f"Ranks of {text_of(_group(row, width))}: {_all_members(row)}" for row in cut)
    return lines + [line for text in members for line in hanging(text, width, "dim")]


def _merge_views(views: Sequence[ProcessGroup]) -> ProcessGroup:
    """Return one group, from what each of its members sees of it."""
    return replace(
        views[0],
        issued=max((each.issued for each in views if each.issued is not None), default=None),
        waiting_s=_waiting_s(views),
        collectives=_merge_collectives(views),
    )


def _merge_collectives(groups: Sequence[ProcessGroup]) -> tuple[CollectiveRate, ...]:
    """Return each collective once, at its mean rate. A send or receive keeps its peer only if all agree on it."""
    same: defaultdict[Hashable, list[CollectiveRate]] = defaultdict(list)
    for each in (each for group in groups for each in group.collectives):
        same[each.name, each.elements, each.dtype, each.issuer, each.site].append(each)
    merged = (
        replace(
            found[0],
            per_s=mean(each.per_s for each in found),
            peer=found[0].peer if len({each.peer for each in found}) == 1 else None,
        )
        for found in same.values()
    )
    busiest = sorted(merged, key=lambda each: -(_bytes_per_s(each) or 0))[:_MOST_COLLECTIVES]
    # In the order of their rates, rows would keep changing places.
    return tuple(sorted(busiest, key=lambda each: (-(each.size_bytes or 0), each.name, each.site or "")))


def _waiting_s(groups: Sequence[ProcessGroup]) -> float | None:
    return max((each.waiting_s for each in groups if each.waiting_s and each.waiting_s >= _WAITING_S), default=None)


def _bytes_per_s(each: CollectiveRate | None) -> float | None:
    return each.size_bytes * each.per_s if each and each.size_bytes is not None and each.per_s is not None else None


def _group(row: CollectiveRow, width: int) -> Line:
    if not row.groups:
        return []
    count = f" ×{len(row.groups)}" if len(row.groups) > 1 else ""
    label = group_label(row.groups[0].name, row.groups[0].description)
    label = label if len(label) + len(count) <= width else f"{label[: width - len(count) - 1]}…"
    return [(label, "bold"), (count, "dim")]


def _all_members(row: CollectiveRow) -> str:
    return " | ".join(each.rank_ranges or "-" for each in row.groups)


def _members(row: CollectiveRow, width: int) -> Line:
    """A cut range would name other ranks, so those that do not fit are listed below the table."""
    return plain(text) if len(text := _all_members(row)) <= width else _BELOW


def _name(row: CollectiveRow, _: int) -> Line:
    each = row.collective
    return plain(operation(replace(each, issuer=None, carries=None))) if each else dim("none lately")


def _issued_by(row: CollectiveRow, _: int) -> Line:
    each = row.collective
    return join([plain(short_site(each.site)) if each.site else [], dim(each.issuer or "")], " ") if each else []


def _figure(title: str, help: str, field: str, form: Form, width: int, priority: int) -> Column[CollectiveRow]:
    def cell(row: CollectiveRow, _: int) -> Line:
        return show(getattr(row.collective, field), form) if row.collective else []

    return Column(title, help, cell, width, priority, fit_to=16)


def _text(title: str, help: str, field: str, priority: int, **options: Any) -> Column[CollectiveRow]:
    def text(row: CollectiveRow) -> str:
        return getattr(row.collective, field, None) or ""

    return text_column(title, help, text, len(title), priority, "dim", **{"fit_to": 12} | options)


COLLECTIVE_COLUMNS: list[Column[CollectiveRow]] = [
    Column("GROUP", "A process group. With ×8, eight that do the same work", _group, 7, 0, right=False, fit_to=18),
    Column("RANKS", "The members of each. 0-56/8 is every eighth", _members, 9, 0, right=False, ideal=24, grow_to=48),
    text_column("BACKEND", "", lambda row: row.groups[0].backend if row.groups else "", 7, 11, "dim"),
    Column(
        "ISSUED",
        "The highest sequence number of its collectives",
        lambda row, _: show(max(each.issued or 0 for each in row.groups) or None, "{:,}") if row.groups else [],
        6,
        13,
        fit_to=13,
    ),
    Column(
        "WAITING",
        f"The age of its oldest call that has not ended, from {_WAITING_S} s",
        lambda row, _: show(seconds, duration, "warning") if (seconds := _waiting_s(row.groups)) else [],
        7,
        1,
        relevant=lambda row: _waiting_s(row.groups),
    ),
    Column("COLLECTIVE", "", _name, 10, 0, right=False, fit_to=22),
    _figure("SIZE", "What one rank puts into one call", "size_bytes", size, 8, 2),
    _figure("ELEMENTS", "", "elements", "{:,}", 8, 12),
    _text("TYPE", "", "dtype", 12),
    _figure("CALLS/S", "For one rank", "per_s", lambda rate: f"{rate:.3g}" if rate < 100 else f"{rate:,.0f}", 7, 4),
    Column(
        "INPUT",
        "Size times rate, for one rank. What crosses the links depends on the algorithm",
        lambda row, _: show(_bytes_per_s(row.collective), byte_rate) if row.collective else [],
        9,
        10,
    ),
    Column(
        "ISSUED BY",
        "Your line, and the library that calls it for you. Calls from backward have no line",
        _issued_by,
        12,
        3,
        right=False,
        fit_to=32,
        tooltip=lambda row: row.collective.site if row.collective else None,
    ),
    _text("CARRIES", "", "carries", 14),
    _text("CODE", "", "code", 15, fit_to=40, code=True),
]
_INSPECTOR_COLUMNS: list[Column[Collective]] = [
    Column("COLLECTIVE", "", lambda each, _: plain(each.name), 10, 0, right=False, fit_to=16),
    Column("SIZE", "", lambda each, _: show(each.size_bytes, size), 8, 1),
    Column("CALLS", "", lambda each, _: show(each.calls, "{:,}"), 6, 4),
    Column("TIME", "", lambda each, _: show(each.time_s, brief_time), 7, 2),
    Column("BUS BW", "", lambda each, _: show(each.bus_bytes_per_s, byte_rate), 9, 3),
    Column("RANKS", "", lambda each, _: show(each.ranks, "{:,}"), 5, 5),
    Column("GROUP", "", lambda each, _: dim(each.communicator or ""), 8, 6, right=False, fit_to=24),
]
