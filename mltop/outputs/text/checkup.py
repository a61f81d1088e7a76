"""The answer of `mltop doctor`."""

from collections.abc import Sequence

from msgspec.structs import replace

from mltop.model.checkup import Check, Checkup
from mltop.model.snapshot import Snapshot
from mltop.model.units import plural
from mltop.views.gpu_health import find_troubles
from mltop.views.lines import Line, beside, fit, paragraphs, plain, wrap
from mltop.views.link_facts import find_gaps
from mltop.views.severity import severity_role

_NAME_WIDTH, _STATE_WIDTH = 16, 13
_ROLES = {
    "ok": "good",
    "info": "",
    "unavailable": "dim",
    "denied": "warning",
    "differs": "warning",
    "warning": "warning",
}


def with_health(checkup: Checkup, snapshot: Snapshot) -> Checkup:
    """Return the checkup with the faults of GPUs and ports, which can be faulty although they answer."""
    faults = [
        Check(f"GPU {gpu.index}", trouble.role, trouble.text)
        for gpu in snapshot.gpus
        for trouble in find_troubles(gpu)
        if trouble.role != "dim"
    ]
    faults += [
        Check(link.name, severity_role(trouble.severity), trouble.summary)
        for link in snapshot.links
        for trouble in link.troubles
        if trouble.severity != "info"
    ]
    gaps = find_gaps([link for link in snapshot.links if link.rdma])
    faults += [Check("ports", "unavailable", gap) for gap in gaps]
    counts = {"GPU": len(snapshot.gpus), "RDMA port": sum(link.rdma for link in snapshot.links)}
    watched = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    healthy = [Check("hardware", "ok", f"No fault is reported by {watched}.")] if watched else []
    return replace(checkup, health=tuple(faults or healthy))


def draw_checkup(checkup: Checkup, width: int) -> list[Line]:
    sections = {
        "Versions": checkup.versions,
        "Sources": checkup.sources,
        "GPUs": checkup.gpus,
        "Health": checkup.health,
        "Attaching": checkup.attaching,
        "Against nvidia-smi": checkup.cross_check,
    }
    return paragraphs(_section(name, checks, width) for name, checks in sections.items() if checks)


def _section(name: str, checks: Sequence[Check], width: int) -> list[Line]:
    lines: list[Line] = [[(name, "title")]]
    for check in checks:
        state = [] if check.state == "info" else [(check.state, _ROLES.get(check.state, "fault"))]
        label = fit(plain(f"  {check.name}"), _NAME_WIDTH)
        indent = _NAME_WIDTH + _STATE_WIDTH * bool(state)
        detail = wrap(check.detail or "", max(width - indent, 20))
        lines += beside(label + state, detail, indent) or [label + state]
    return lines
