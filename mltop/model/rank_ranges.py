"""Sets of ranks as short text, such as `0-7,16` or `0-56/8`. A group of 10,000 ranks takes a few bytes."""

import functools
import re
from collections.abc import Iterable

MOST_RANKS = 10**6
_RANGE = re.compile(r"(\d{1,7})(?:-(\d{1,7})(?:/([1-9]\d{0,6}))?)?")


def format_ranks(ranks: Iterable[int]) -> str:
    ordered, parts, first = sorted(set(ranks)), [], 0
    while first < len(ordered):
        last = min(first + 1, len(ordered) - 1)
        stride = ordered[last] - ordered[first]
        while last + 1 < len(ordered) and ordered[last + 1] - ordered[last] == stride:
            last += 1
        if stride == 1 or last - first >= 3:
            parts.append(f"{ordered[first]}-{ordered[last]}" + (f"/{stride}" if stride > 1 else ""))
            first = last + 1
        else:
            parts.append(str(ordered[first]))
            first += 1
    return ",".join(parts)


@functools.lru_cache(maxsize=64)
def parse_ranks(text: str) -> tuple[int, ...]:
    """Return the ranks, or none if the text is malformed or names over a million. It may come from another host."""
    spans = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)):
            return ()
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(rank for span in spans for rank in span) if sum(map(len, spans)) <= MOST_RANKS else ()
