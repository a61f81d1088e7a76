"""`link_down`, `link_errors` and `link_degraded`, from each link's troubles."""

import re
from collections import defaultdict
from collections.abc import Iterator

from mltop.diagnosis.device import figure
from mltop.diagnosis.team import Scene, Suspect, Team
from mltop.model.link import Link, LinkTrouble

_KINDS = {"down": "link_down", "flapping": "link_down", "slow": "link_degraded"}
_MOST_NAMED = 4


def check_links(scene: Scene) -> Iterator[Suspect]:
    """Links with the same kind of trouble share a finding, as when a switch fails."""
    troubled: defaultdict[str, dict[str, tuple[Link, LinkTrouble]]] = defaultdict(dict)
    for link in scene.snapshot.links:
        for trouble in link.troubles:
            if trouble.severity != "info":
                troubled[_KINDS.get(trouble.kind, "link_errors")].setdefault(link.name, (link, trouble))
    for kind, found in troubled.items():
        links = [link for link, _ in found.values()]
        link, trouble = min(found.values(), key=lambda each: each[1].severity)  # `critical` sorts first
        what, advice = [*re.split(r"(?<=\.) ", trouble.summary, maxsplit=1), ""][:2]
        names = [each.name for each in links if each is not link]
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        also = f" Likewise {', '.join(names[:_MOST_NAMED])}{more}." if names else ""
        evidence = [
            *(
                each
                for name in trouble.counters
                for each in figure(f"growth of {name}", (link.error_growth or {}).get(name), "count")
            ),
            *figure("within", link.error_window_s if trouble.counters else None, "s"),
            *figure("line speed", link.speed_bits_per_s, "bits_per_s"),
            *figure("sent in all", link.tx_bytes if kind == "link_down" else None, "bytes"),
        ]
        users = [team for team in scene.teams if any(_may_use(team, each) for each in links)]
        # With --pid, a port that only other jobs hold is no trouble of this one.
        foreign = scene.attached and not users and all(each.rdma and each.users for each in links)
        yield scene.suspect(
            kind,
            "links",
            "info" if foreign else trouble.severity,
            f"{link.name}{what[2:]}{also}" if what.startswith("It ") else f"{link.name}: {what}{also}",
            advice,
            evidence,
            links=found,
            teams=(team.key for team in users),
        )


def _may_use(team: Team, link: Link) -> bool:
    return link in team.ports and bool(team.remote_count or (team.job and team.job.ports))
