"""A profile's stacks as a tree of calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mltop.model.profile import Profile, Stack
from mltop.outputs.columns import Column
from mltop.outputs.lines import Line, plain
from mltop.outputs.op_table import share
from mltop.outputs.units import short_site

_OPEN_FROM_PCT = 4
_SHOWN_FROM_PCT = 0.3


class Call(NamedTuple):
    name: str
    place: str
    role: str


@dataclass
class _Node:
    total_pct: float = 0
    children: dict[Call, "_Node"] = field(default_factory=dict)


class TreeRow(NamedTuple):
    path: tuple[Call, ...]
    total_pct: float
    is_open: bool | None  # None for a leaf


def tree_rows(profile: Profile, opened: dict[tuple[Call, ...], bool], *, folded: bool) -> list[TreeRow]:
    """`opened` holds the branches that the user has opened or closed."""
    root = _Node()
    for stack in profile.stacks:
        node = root
        for call in _calls(profile, stack, folded=folded):
            node = node.children.setdefault(call, _Node())
            node.total_pct += stack.pct

    rows = []
    ahead: list[tuple[tuple[Call, ...], _Node]] = [((), root)]
    while ahead:  # without recursion, since the sampled program's may be deeper than ours can be
        path, node = ahead.pop()
        children = [entry for entry in node.children.items() if entry[1].total_pct >= _SHOWN_FROM_PCT]
        is_open = opened.get(path, not path or node.total_pct >= _OPEN_FROM_PCT)
        if path:
            rows.append(TreeRow(path, node.total_pct, is_open if children else None))
        if is_open:
            ahead += [((*path, call), child) for call, child in sorted(children, key=lambda entry: entry[1].total_pct)]
    return rows


def _calls(profile: Profile, stack: Stack, *, folded: bool) -> Iterator[Call]:
    """Each function with the line that called it, and then the op. Folding leaves only the user's functions."""
    place = ""
    for frame in (profile.frames[index] for index in stack.frames):
        if not (folded and frame.library):
            yield Call(frame.name, place or short_site(frame.file), "dim" if frame.library else "")
            place = short_site(f"{frame.file}:{frame.line}")
    yield Call(stack.op, place, f"phase.{stack.phase}")


def _call(row: TreeRow, width: int) -> Line:
    call, depth = row.path[-1], len(row.path) - 1
    # Deep stacks start over at the left, with their depth written out.
    levels = max(width // 2, 1)
    indent = " " * (depth % levels) if depth < levels else f"{depth}".ljust(depth % levels)
    arrow = {None: "  ", True: "▾ ", False: "▸ "}[row.is_open]
    return [(indent + arrow, "dim"), (call.name, call.role), (f"  {call.place}", "dim")]


TREE_COLUMNS: list[Column[TreeRow]] = [
    Column("TOTAL", "", lambda row, _: plain(share(min(row.total_pct, 100))), 5, 0),
    Column("CALL, AND THE LINE THAT MAKES IT", "", _call, 20, 1, right=False, grow_to=10_000),
]
