"""Lines of styled text. A style is a role, such as `dim` or `phase.data`, and the palette gives it its look.

Every piece of text passes through `fit` or `wrap`, which clean it, and none is ever parsed as markup.
"""

import functools
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from operator import itemgetter

from rich.cells import cell_len, chop_cells, set_cell_size

from mltop.model.text import printable

Piece = tuple[str, str]  # text, role
Line = list[Piece]

# Nearly all text has only these, which need no cleaning and take one cell each.
_is_simple = re.compile("[ -~°±·×•…›←-↓─-▟■▸▾○●]*").fullmatch
_TEXT = itemgetter(0)


def plain(text: str) -> Line:
    return [(text, "")]


def dim(text: str) -> Line:
    return [(text, "dim")]


def text_of(line: Line) -> str:
    return "".join(map(_TEXT, line))


def width_of(line: Line) -> int:
    joined = text_of(line)
    return len(joined) if _is_simple(joined) else sum(_width(printable(text)) for text, _ in line)


def starts(line: Line) -> Iterator[int]:
    """Return the cell at which each piece of a fitted line starts, and then the line's width."""
    return accumulate(map(len if _is_simple(text_of(line)) else _width, map(_TEXT, line)), initial=0)


def fit(line: Line, width: int, *, right: bool = False) -> Line:
    """Return the line at exactly `width` cells: padded, or cut with an ellipsis."""
    line = list(filter(_TEXT, line))
    if _is_simple(joined := "".join(map(_TEXT, line))):
        spare = width - len(joined)
    else:
        line = [(printable(text), role) for text, role in line]
        spare = width - sum(_width(text) for text, _ in line)
    if spare < 0:
        return [*head(line, width - 1), ("…", "dim")] if width > 0 else []
    padding = [(" " * spare, "")] if spare else []
    return padding + line if right else line + padding


def clipped(line: Line, width: int) -> Line:
    """Return the line cut to `width` cells, without padding."""
    return fit(line, min(width_of(line), width))


def head(line: Line, width: int) -> Line:
    """Return the first `width` cells of a fitted line."""
    kept = []
    for text, role in line:
        if (size := _width(text)) >= width:
            kept.append((set_cell_size(text, width), role))
            break
        kept.append((text, role))
        width -= size
    return kept


def tail(line: Line, skipped: int) -> Line:
    """Return what follows the first `skipped` cells of a fitted line."""
    for position, (text, role) in enumerate(line):
        if skipped < (size := _width(text)):
            cut = set_cell_size(text, skipped)
            # A cut within a wide character leaves a blank for its second half.
            rest = text[len(cut) :] if text.startswith(cut) else " " + text[len(set_cell_size(text, skipped + 1)) :]
            return [(set_cell_size(rest, size - skipped), role), *line[position + 1 :]]
        skipped -= size
    return []


def join(parts: Iterable[Line], gap: str = "  ") -> Line:
    joined: Line = []
    for part in filter(None, parts):
        joined += [(gap, ""), *part] if joined else part
    return joined


def join_fitting(parts: Iterable[Line], width: int, gap: str = "  ") -> Line:
    """Join as many of the first parts as fit whole."""
    joined: Line = []
    for part in parts:
        if width_of(longer := join([joined, part], gap)) > width and joined:
            break
        joined = longer
    return joined


def spread(left: Line, right: Line, width: int) -> Line:
    """Return a line with `left` and `right` at its ends. If room is short, `left` is cut."""
    return fit(fit(left, max(width - width_of(right) - 1, 0)) + plain(" ") + right, width)


def paragraphs(sections: Iterable[list[Line]]) -> list[Line]:
    """Return the sections that are not empty, with a blank line between them."""
    return [line for section in sections if section for line in (*section, [])][:-1]


def join_sections(sections: Iterable[list[Line]], width: int) -> list[Line]:
    """Return the sections as paragraphs, with each line cut to the width."""
    return [clipped(line, width) for line in paragraphs(sections)]


def wrap(text: str, width: int, role: str = "") -> list[Line]:
    return [[(part, role)] for part in _wrapped(text, max(width, 2))]


@functools.lru_cache(maxsize=128)
def _wrapped(text: str, width: int) -> list[str]:
    # textwrap counts characters, and would break a long word between a letter and its accent.
    lines = textwrap.wrap(printable(text), width, break_long_words=bool(_is_simple(text)), break_on_hyphens=False)
    return [part for line in lines for part in chop_cells(line, width)]


def hanging(text: str, width: int, role: str) -> list[Line]:
    """Return the text wrapped behind `!` for the roles `fault` and `warning`, or behind `·` for `dim`."""
    mark, wrapped = "·" if role == "dim" else "!", wrap(text, width - 2, "dim" if role == "dim" else "")
    return [[(f"{' ' if number else mark} ", role), *line] for number, line in enumerate(wrapped)]


def beside(label: Line, lines: Iterable[Line], indent: int) -> list[Line]:
    """Return the lines indented, with the label in front of the first."""
    return [fit([] if number else label, indent) + line for number, line in enumerate(lines)]


def labelled(facts: Mapping[str, str | None], width: int) -> list[Line]:
    """Return each text wrapped beside its name. Empty texts are left out."""
    indent = max(map(len, facts)) + 2
    room = width - indent
    return [line for name, text in facts.items() for line in beside(dim(name), wrap(text or "", room), indent)]


def titled(title: str, lines: list[Line], role: str = "bold") -> list[Line]:
    """Return the lines under a title, or nothing if there are none."""
    return [[(title, role)], *lines] if lines else []


def _width(text: str) -> int:
    return len(text) if text.isascii() or _is_simple(text) else cell_len(text)
