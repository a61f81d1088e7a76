"""The top finding in a line or two, with a count of what else there is."""

from collections.abc import Sequence

from mltop.model.finding import Finding
from mltop.views.lines import Line, dim, join, spread, text_of, width_of, wrap
from mltop.views.notices import Notice
from mltop.views.severity import ROLES, severity_role

_NARROW = 100


def headline(
    findings: Sequence[Finding], notices: Sequence[Notice], width: int, height: int = 1, otherwise: str = ""
) -> list[Line]:
    """Return up to `height` lines. The count of the other findings has the colour of the worst one.

    A notice that is only a remark is left out. With nothing else to show, the lines say `otherwise`.
    """
    entries = [(severity_role(each.severity), each.summary) for each in findings]
    entries += [(each.role, each.message) for each in notices if each.role != "dim"]
    (role, text), others = entries[0] if entries else ("dim", otherwise), [role for role, _ in entries[1:]]
    count: Line = [(f"+{len(others)}", min(others, key=ROLES.index))] if others else []
    key = join(
        [count, [("F", "key")], dim("findings") if width >= _NARROW or height > 1 or not entries else []], " "
    ) + dim(" ")

    wrapped = [text_of(line) for line in wrap(text, width - 4)]
    one_line = height == 1 or width_of(dim(text)) + width_of(key) + 4 <= width
    parts = [text] if one_line else [*wrapped[: height - 1], " ".join(wrapped[height - 1 :])]
    mark, text_role = (" · ", "") if role == "dim" else (" ! ", role)
    lines: list[Line] = [[("   " if number else mark, role), (part, text_role)] for number, part in enumerate(parts)]
    return [*lines[:-1], spread(lines[-1], key, width)]
