"""Host names as text."""

import contextlib
import functools
import re
from collections.abc import Iterable

_MOST_FOLDED = 40  # characters


def host_ranges(names: Iterable[str]) -> str:
    """Return the names as `gpu7,node[01-64]`, or if that is long, the first two and a count of the rest."""
    return _fold(tuple(dict.fromkeys(names)))


@functools.lru_cache(maxsize=256)
def _fold(names: tuple[str, ...]) -> str:
    if len(names) < 2:
        return "".join(names)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    # Folding several numbers in a name, as in IP addresses, takes quadratic time.
    simple = len(names) <= 64 or all(len(re.findall(r"\d+", each)) <= 1 for each in names)
    if simple and not any("[" in each for each in names):
        with contextlib.suppress(NodeSetException):
            nodes = NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP)
            if len(nodes) == len(names) and len(folded := str(nodes)) <= _MOST_FOLDED:
                return folded
    return f"{names[0]}, {names[1]}" + (f" and {len(names) - 2} more" if len(names) > 2 else "")
