"""Finds the strings and comments in Python source.

Not through `tokenize`: the job's Python may be newer than ours, and a line from a recording is no whole program.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_IN_CODE = re.compile(r"""#[^\n]*|(?:\b([rR]?[fFtT][rR]?))?(\"""|'''|["'])|\\\n|[][(){}:\n]""")
_IN_STRING = re.compile(r"""\\[^{}]|\"""|'''|["'\n]|\{\{|\{""")
_IN_FORMAT = re.compile(r"[{}\n]")


class Literal(NamedTuple):
    """The text of a comment or a string, or that between the fields of an f-string. The numbers are offsets."""

    start: int
    end: int
    statement: int  # where its statement starts
    opening: str  # its prefix and quotes, or `#`
    closed: bool = True


def find_literals(source: str, stop: int) -> Iterator[Literal]:
    """Yield, in order, the literals that start before the offset `stop`."""
    # What is open, the innermost last: brackets, strings by their openings, `field` in an f-string, and its `format`.
    opened: list[str] = []
    at = statement = 0
    while at < min(stop, len(source)):
        inner = opened[-1] if opened else ""
        if inner.endswith(("'", '"')):
            end, at, ending = _read_string(source, start := at, inner)
            yield Literal(start, end, statement, inner, closed=bool(ending))
            if ending == "{":
                opened.append("field")
            else:
                opened.pop()
            continue
        if not (found := (_IN_FORMAT if inner == "format" else _IN_CODE).search(source, at)):
            return
        token, at = found[0], found.end()
        if token.startswith("#"):
            yield Literal(found.start() + 1, at, statement, "#")
        elif token.endswith(("'", '"')) or token in "([{":
            opened.append("field" if inner == "format" else token)
        elif token in ")]}" or (token, inner) == ("\n", "format"):
            del opened[-1:]
        elif (token, inner) == (":", "field"):
            opened[-1] = "format"
        elif token == "\n" and not opened:
            statement = at


def _read_string(source: str, start: int, opening: str) -> tuple[int, int, str]:
    """Return where the text ends, where code resumes, and the quotes or brace between them (empty if cut off)."""
    quotes = opening.lstrip("rRfFtT")
    for found in _IN_STRING.finditer(source, start):
        if found[0].startswith(quotes):
            return found.start(), found.start() + len(quotes), quotes
        if found[0] == "{" and quotes != opening:
            return found.start(), found.end(), "{"
        if found[0] == "\n" and len(quotes) == 1:
            return found.start(), found.start(), ""
    return len(source), len(source), ""
