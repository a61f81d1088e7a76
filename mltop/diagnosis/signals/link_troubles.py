"""Turns the troubles that the analysis has noted on links into candidates."""

import re
from collections.abc import Callable, Iterator

from mltop.diagnosis.candidate import Candidate, figure, make_candidate
from mltop.diagnosis.context import HostContext, LocalRanks
from mltop.diagnosis.kind import Kind
from mltop.model.link import Link, LinkTrouble

DOWN_TROUBLES, SLOW_TROUBLES = ("down", "flapping"), ("slow",)
_MOST_NAMED = 4


def report_links(host: HostContext, kind: Kind, is_of_kind: Callable[[str], bool]) -> Iterator[Candidate]:
    """Yield one candidate for all links with such a trouble, since one switch can fail them all."""
    found: dict[str, tuple[Link, LinkTrouble]] = {}
    for link in host.snapshot.links:
        for trouble in link.troubles:
            if trouble.severity != "info" and is_of_kind(trouble.kind):
                found.setdefault(link.name, (link, trouble))
    if not found:
        return
    links = [link for link, _ in found.values()]
    link, trouble = min(found.values(), key=lambda each: each[1].severity)  # `critical` sorts first
    what, advice = [*re.split(r"(?<=\.) ", trouble.summary, maxsplit=1), ""][:2]
    others = [each.name for each in links if each is not link]
    more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
    also = f" Likewise {', '.join(others[:_MOST_NAMED])}{more}." if others else ""
    growth = link.error_growth or {}
    evidence = [
        *(each for name in trouble.counters for each in figure(f"growth of {name}", growth.get(name), "count")),
        *figure("within", link.error_window_s if trouble.counters else None, "s"),
        *figure("line speed", link.speed_bits_per_s, "bits_per_s"),
        *figure("sent in all", link.tx_bytes if trouble.kind in DOWN_TROUBLES else None, "bytes"),
    ]
    users = [group.key for group in host.groups if any(_may_use(group, each) for each in links)]
    # With --pid, a port that only other jobs hold is no trouble of this one.
    foreign = host.attached and not users and all(each.rdma and each.users for each in links)
    severity = "info" if foreign else trouble.severity
    summary = f"{link.name}{what[2:]}{also}" if what.startswith("It ") else f"{link.name}: {what}{also}"
    yield make_candidate(
        kind, "links", host.snapshot, severity, summary, advice, evidence, groups=users, links=(*found,)
    )


def _may_use(group: LocalRanks, link: Link) -> bool:
    return link in group.ports and bool(group.remote_count or (group.job and group.job.ports))
