"""A screenful of lines, and the boxes that are placed on it."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from textual.geometry import Region

from mltop.views.lines import Line, clipped, fit, head, tail, width_of


class Border(NamedTuple):
    title: Line
    top_right: Line = []
    bottom: Line = []
    bottom_right: Line = []
    focused: bool = False


def title(text: str, key: int | None = None) -> Line:
    return [(f"{key} " if key else "", "key"), (text, "bold")]


def key_hints(keys: Iterable[tuple[str, str]]) -> list[Line]:
    return [[(key, "key"), (f" {does}", "dim")] for key, does in keys]


def inside(region: Region) -> Region:
    """Return the region of a box's content."""
    return region.shrink((1, 2, 1, 2))


def side_by_side(region: Region, count: int) -> list[Region]:
    edges = [region.x + region.width * index // count for index in range(count + 1)]
    return [Region(left, region.y, right - left, region.height) for left, right in pairwise(edges)]


def stacked(region: Region, heights: Sequence[int]) -> list[Region]:
    tops = [region.y + sum(heights[:index]) for index in range(len(heights))]
    return [Region(region.x, top, region.width, height) for top, height in zip(tops, heights, strict=True)]


class Sheet:
    def __init__(self, width: int, height: int) -> None:
        self.region = Region(0, 0, width, height)
        self.lines: list[Line] = [[(" " * width, "")] for _ in range(height)]

    def write(self, region: Region, lines: Sequence[Line]) -> None:
        """Cover the region with these lines, and cut what does not fit."""
        region = region.intersection(self.region)
        for y in region.line_range:
            line = fit(lines[y - region.y] if y - region.y < len(lines) else [], region.width)
            if region.width < self.region.width:
                line = head(self.lines[y], region.x) + line + tail(self.lines[y], region.right)
            self.lines[y] = line

    def box(self, region: Region, border: Border, lines: Sequence[Line], marked: int | None = None) -> None:
        """Draw a box around these lines, with a pointer in the margin of the `marked` one."""
        if region.height < 2 or region.width < 8:
            return
        role, room = "border.focus" if border.focused else "border", inside(region)
        body = [
            [
                ("│", role),
                (">", "key") if y == marked else (" ", ""),
                *fit(lines[y] if y < len(lines) else [], room.width),
                (" │", role),
            ]
            for y in range(room.height)
        ]
        top = _edge("╭╮", border.title, border.top_right, region.width, role)
        self.write(region, [top, *body, _edge("╰╯", border.bottom, border.bottom_right, region.width, role)])


def _edge(corners: str, left: Line, right: Line, width: int, role: str) -> Line:
    def padded(label: Line, room: int) -> Line:
        return [(" ", ""), *clipped(label, room - 2), (" ", "")] if width_of(label) else []

    room = width - 4
    # A short label on the right, such as a scroll position, comes before a long one on the left.
    if width_of(right) + 3 > room - min(width_of(left) + 2, room * 2 // 3):
        right = []
    right = padded(right, room)
    left = padded(left, room - width_of(right) - bool(right))
    rule = "─" * (room - width_of(left) - width_of(right))
    return [(f"{corners[0]}─", role), *left, (rule, role), *right, (f"─{corners[1]}", role)]
