"""`mltop doctor`'s findings as text."""

from collections.abc import Sequence

from mltop.model.checkup import Check, Checkup
from mltop.outputs.lines import Line, fit, plain, wrap

_NAME_WIDTH, _STATE_WIDTH = 16, 13
_ROLES = {"ok": "good", "info": "", "unavailable": "dim", "denied": "warning", "differs": "warning"}


def draw_checkup(checkup: Checkup, width: int) -> list[Line]:
    sections = {
        "Versions": checkup.versions,
        "Sources": checkup.sources,
        "GPUs": checkup.gpus,
        "Attaching": checkup.attaching,
        "Against nvidia-smi": checkup.cross_check,
    }
    lines = [line for name, checks in sections.items() if checks for line in _section(name, checks, width)]
    return lines[:-1]


def _section(name: str, checks: Sequence[Check], width: int) -> list[Line]:
    lines: list[Line] = [[(name, "title")]]
    for check in checks:
        state = [] if check.state == "info" else [(check.state, _ROLES.get(check.state, "fault"))]
        label = fit(plain(f"  {check.name}"), _NAME_WIDTH)
        if not check.detail:
            lines.append(label + state)
            continue
        label += fit(state, _STATE_WIDTH if state else 0)
        indent = _NAME_WIDTH + _STATE_WIDTH * bool(state)
        for number, line in enumerate(wrap(check.detail, max(width - indent, 20))):
            lines.append((plain(" " * indent) if number else label) + line)
    return [*lines, []]
