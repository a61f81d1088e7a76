"""Lays out a heat map's cells in slots. Several cells share a slot if they do not all fit."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mltop.views.cluster.heat_cells import Cell, CellGroup
from mltop.views.lines import plain, width_of

_LONGEST_LABEL = 16


class Density(NamedTuple):
    per_slot: int  # the number of cells that share a slot
    slot_width: int
    names: str  # hosts are named at each `block`, at each `line`, or `never`


class Slot(NamedTuple):
    x: int
    cells: Sequence[Cell]


class GridLine(NamedTuple):
    section: int
    labels: list[tuple[int, int, str]]  # x, width, text
    slots: list[Slot]


class Grid:
    def __init__(self, sections: Sequence[CellGroup], width: int, figure_width: int) -> None:
        self._sections, self._width, self._figure_width = sections, width, figure_width
        self._widest = [max(map(len, each.blocks)) for each in sections]
        self._label_width = _room_for([each.label for each in sections]) if len(sections) > 1 else 0
        self._name_width = _room_for([block[0].host for each in sections for block in each.blocks])

    def best(self, most_lines: int) -> tuple[Density, int]:
        """Return the most detailed density that fits, or else the one with the fewest lines, and its height."""
        heights = {}
        for density in self._densities():
            if height := self._height(density):
                heights[density] = height
                if height <= most_lines:
                    break
        return min(heights.items(), key=lambda each: each[1], default=(Density(1, 1, "never"), 0))

    def lines(self, density: Density) -> list[GridLine]:
        lines = []
        for number, (section, widest) in enumerate(zip(self._sections, self._widest, strict=True)):
            blocks, (left, pitch, per_line) = _fold(section, widest, density.per_slot), self._measure(density, widest)
            for start in range(0, len(blocks), per_line):
                line = GridLine(number, [(0, self._label_width, section.label)] if not start else [], [])
                if density.names == "line":
                    line.labels.append((self._label_width, self._name_width, blocks[start][0][0].host))
                for column, block in enumerate(blocks[start : start + per_line]):
                    x = left + column * pitch
                    if density.names == "block":
                        line.labels.append((x, self._name_width, block[0][0].host))
                        x += self._name_width
                    line.slots.extend(Slot(x + at * density.slot_width, cells) for at, cells in enumerate(block))
                lines.append(line)
        return lines

    def _densities(self) -> Iterator[Density]:
        yield from (Density(1, self._figure_width, "block"), Density(1, 1, "block"))
        most = max(len(each.blocks) * widest for each, widest in zip(self._sections, self._widest, strict=True))
        for power in range(math.ceil(math.log2(most)) + 1):
            yield from (Density(2**power, 1, "line"), Density(2**power, 1, "never"))

    def _height(self, density: Density) -> int:
        """Return the number of lines at this density, or 0 if a host's block is wider than the map."""
        height = 0
        for section, widest in zip(self._sections, self._widest, strict=True):
            if (per_line := self._measure(density, widest)[2]) < 1:
                return 0
            height += math.ceil(math.ceil(len(section.blocks) / max(density.per_slot // widest, 1)) / per_line)
        return height

    def _measure(self, density: Density, widest: int) -> tuple[int, int, int]:
        """Return the first block's x, the distance between blocks, and the number of blocks on a line."""
        slots, named = math.ceil(widest / density.per_slot), density.names == "block"
        left = self._label_width + (self._name_width if density.names == "line" else 0)
        gap = 2 if named else 1 if slots > 1 else 0
        pitch = (self._name_width if named else 0) + slots * density.slot_width + gap
        return left, pitch, (self._width - left + gap) // pitch


def _room_for(texts: Sequence[str]) -> int:
    return min(width_of(plain(max(texts, key=len))), _LONGEST_LABEL) + 1


def _fold(section: CellGroup, widest: int, per_slot: int) -> list[list[Sequence[Cell]]]:
    """Return a section's blocks of slots. A slot holds part of one host's cells, or those of whole hosts."""
    blocks, hosts = section.blocks, per_slot // widest
    if hosts > 1:
        return [[[cell for block in blocks[at : at + hosts] for cell in block]] for at in range(0, len(blocks), hosts)]
    return [[block[at : at + per_slot] for at in range(0, len(block), per_slot)] for block in blocks]
