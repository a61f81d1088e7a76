"""The last collectives of a hung job's ranks, side by side."""

from collections.abc import Iterable
from itertools import zip_longest

from mltop.model.collective_words import sized_operation
from mltop.model.process_group import CollectiveCall, Hang
from mltop.model.rank_ranges import parse_ranks
from mltop.model.units import short_site
from mltop.views.lines import Line, beside, clipped, dim, fit, paragraphs, plain, width_of, wrap

FIRST_DIFFERENCE, RULE = "first difference", "──"
_NARROWEST, _INDENT, _GAP = 20, 2, " │ "

Cell = list[Line]


def hang_headings(hang: Hang) -> list[str]:
    counts = ((len(parse_ranks(each.rank_ranges)), each.rank_ranges) for each in hang.columns)
    return [f"Rank {ranks}" if count == 1 else f"{count:,} ranks: {ranks}" for count, ranks in counts]


def hang_cells(hang: Hang) -> list[list[Cell]]:
    """Return the rows, oldest first, each with a cell for each column."""
    rows = list(zip_longest(*(each.calls for each in hang.columns)))
    return [[_cell(call, hang, differs=at == hang.first_difference) for call in row] for at, row in enumerate(rows)]


def hang_lines(hang: Hang, width: int) -> list[Line]:
    """Return the table. Columns that do not fit beside the others continue in another table below."""
    headings, rows = hang_headings(hang), hang_cells(hang)
    most = max((width + len(_GAP)) // (_NARROWEST + len(_GAP)), 1)
    bands = (slice(first, first + most) for first in range(0, len(headings), most))
    return paragraphs(
        _table(headings[each], [row[each] for row in rows], hang.first_difference, width) for each in bands
    )


def _cell(call: CollectiveCall | None, hang: Hang, *, differs: bool) -> Cell:
    if call is None:
        return [[("not issued", "fault")] if differs else dim("-")]
    role, typed = "bold" if differs else "" if call.pending else "dim", hang.cause == "dtype"
    state = ("pending ", "warning") if call.pending else ("ended ", "dim")
    site = (f" {short_site(call.site)}" if call.site else "", "accent" if differs else role)
    cell = [
        [state, (f"{call.group_label or call.group} #{call.number:,}", role), site],
        [(sized_operation(call, dtype=typed), role)],
    ]
    if differs and (usual := call.usual):
        at = f" at {short_site(usual.site)}" if usual.site else ""
        cell.append(dim(f"In earlier steps: {sized_operation(usual, dtype=typed)}{at}"))
    return cell


def _table(headings: list[str], rows: list[list[Cell]], first_difference: int | None, width: int) -> list[Line]:
    titles: list[Cell] = [[[(each, "bold")]] for each in headings]
    longest = max(width_of(line) for cells in (titles, *rows) for cell in cells for line in cell) + _INDENT
    room = min((width + len(_GAP)) // len(headings) - len(_GAP), max(longest, _NARROWEST))

    def side_by_side(cells: Iterable[list[Line]]) -> list[Line]:
        return [
            [piece for each in first for piece in (*fit(each, room), (_GAP, "border"))] + clipped(last, room)
            for *first, last in zip_longest(*cells, fillvalue=plain(""))
        ]

    lines = side_by_side(titles)
    for at, cells in enumerate(rows):
        if at == first_difference:
            rule = f"{RULE} {FIRST_DIFFERENCE} ".ljust((room + len(_GAP)) * len(headings) - len(_GAP), RULE[0])
            lines.append(clipped([(rule, "fault")], width))
        lines += side_by_side(_wrapped(cell, room) for cell in cells)
    return lines


def _wrapped(cell: Cell, width: int) -> list[Line]:
    """Return the cell within the width. All but its first line are indented."""
    first, *others = cell
    fitting = max(sum(width_of(first[: count + 1]) <= width for count in range(len(first))), 1)
    rest = (*first[fitting:], *(piece for line in others for piece in line))
    below = (line for text, role in rest for line in wrap(text.strip(), width - _INDENT, role))
    return [first[:fitting], *beside([], below, _INDENT)]
