"""Links as a tree: hardware first, and under each link those that run on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mltop.model.link import Link

_DEEPEST = 8
_MOST_STACKED = 8


class LinkRow(NamedTuple):
    link: Link
    branch: str = ""


def shown_links(links: Sequence[Link]) -> list[Link]:
    """Return the links without unplugged interfaces. A host can have hundreds of bonds and VLANs, so few stay."""
    stacked = [link.name for link in links if link.virtual in ("bond", "vlan") and link.state == "up"][:_MOST_STACKED]

    def matters(link: Link) -> bool:
        return bool(link.rdma or link.troubles or (link.counted and (link.state != "down" or link.rx_bytes)))

    return [link for link in links if matters(link) or link.name in stacked]


def link_rows(links: Sequence[Link]) -> list[LinkRow]:
    """Return the links in tree order. A link with several parents comes once, under the last of them."""
    by_name = {link.name: link for link in links}
    children: defaultdict[str | None, list[Link]] = defaultdict(list)
    beside: dict[str, str] = {}
    for link in sorted(links, key=_busy_veths_first):
        if not link.parents:
            children[None].append(link)
            continue
        parents = [name for name in by_name if name in link.parents] if len(link.parents) > 1 else link.parents
        parents = [name for name in parents if name in by_name]
        children[parents[-1] if parents else None].append(link)
        beside |= dict.fromkeys(parents[1:], parents[0]) if parents else {}

    def carries_rdma(link: Link, depth: int = 0) -> bool:
        above = children.get(link.name) if depth < _DEEPEST else None
        return link.rdma or bool(above and any(carries_rdma(each, depth + 1) for each in above))

    def walk(link: Link, branch: str, indent: str) -> Iterator[LinkRow]:
        yield LinkRow(link, branch)
        below = children[link.name] if len(indent) < 2 * _DEEPEST else []
        for child in below:
            last = child is below[-1]
            yield from walk(child, indent + ("└ " if last else "├ "), indent + ("  " if last else "│ "))

    groups: defaultdict[str, list[Link]] = defaultdict(list)
    for root in children[None]:
        groups[beside.get(root.name, root.name)].append(root)
    ordered = sorted(groups.values(), key=lambda group: (not any(map(carries_rdma, group)), not group[0].counted))
    rows = [row for group in ordered for root in group for row in walk(root, "", "")]
    placed = {row.link.name for row in rows}
    return rows + [LinkRow(link) for link in links if link.name not in placed]


def _busy_veths_first(link: Link) -> tuple[bool, int]:
    """Sort veths by the magnitude of their byte totals, so that rows do not swap at each tick."""
    total = (link.tx_bytes or 0) + (link.rx_bytes or 0)
    return (True, -total.bit_length()) if link.virtual == "veth" else (False, 0)
