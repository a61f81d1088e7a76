"""Findings in words, and what could not be checked."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from mltop.diagnosis.checks import kind_order
from mltop.diagnosis.words import inside
from mltop.model.finding import Evidence, Finding, Standstill, Unchecked
from mltop.model.log import LogLine
from mltop.model.profile import NO_FRAMES, Op
from mltop.model.units import bit_rate, brief_time, byte_rate, duration, numbered, percent, short_site, size
from mltop.views.figures import show
from mltop.views.hang_table import hang_lines
from mltop.views.lines import Line, beside, clipped, dim, fit, hanging, paragraphs, plain, text_of, width_of, wrap
from mltop.views.severity import severity_role

_UNITS: dict[str, Callable[[float], str]] = {
    "pct": lambda value: f"{value:.1f}%" if 0 < value < 0.95 else percent(value),
    "s": lambda value: brief_time(value) if 0 < value < 1 else duration(value),
    "bytes": size,
    "bytes_per_s": byte_rate,
    "bits_per_s": bit_rate,
    "cores": lambda value: f"{round(value, 1):g} {'core' if round(value, 1) == 1 else 'cores'}",
    "w": "{:.0f} W".format,
    "mhz": "{:.0f} MHz".format,
    "c": "{:.0f}°C".format,
    "count": lambda value: f"{round(value, 1):,}".removesuffix(".0"),
}
_LABEL_WIDTH = 10
_NARROW = 50  # below this, a label takes a line of its own
_MOST_PIDS = 8


class Detail(NamedTuple):
    """One entry below a finding's summary."""

    kind: str  # text, site, code, stack, quote, evidence, symptom or advice
    text: str
    term: str = ""  # stands before the text: the ranks with that stack, the quote's place, or the evidence's value


def finding_details(finding: Finding) -> dict[str, list[Detail]]:
    """Return everything below the finding's summary, by the title of its section. Empty sections are left out."""
    where = {"text": concerned(finding), "site": finding.site, "code": finding.code}
    sections = {
        "Where": [Detail(kind, text) for kind, text in where.items() if text],
        "Last seen": [Detail("text", text)] if (text := _last_seen(finding)) else [],
        "Log": [Detail("quote", each.text, _place(each)) for each in finding.lines],
        "Stacks": [_stack(each) for each in finding.places],
        "Advice": [Detail("advice", finding.advice)] if finding.advice else [],
        "Evidence": [Detail("evidence", each.name, evidence_figure(each)) for each in finding.evidence],
        "Explains": [Detail("symptom", each) for each in finding.symptoms],
    }
    return {title: details for title, details in sections.items() if details}


def finding_lines(finding: Finding, width: int) -> list[Line]:
    """Return the finding's heading, summary and details, and a hang's last collectives."""
    role = severity_role(finding.severity)
    heading = [(f"{finding.severity.upper()}  ", "accent" if role == "dim" else role), (finding.kind, "dim")]
    summary = wrap(finding.summary, width, "" if role == "dim" else "bold")
    table = hang_lines(finding.hang, width) if finding.hang else []
    return paragraphs([[clipped(heading, width), *summary, *detail_lines(finding, width)], table])


def summary_lines(finding: Finding, width: int) -> list[Line]:
    return hanging(finding.summary, width, severity_role(finding.severity))


def detail_lines(finding: Finding, width: int, titles: Collection[str] | None = None) -> list[Line]:
    """Return the sections below a finding's summary: all of them, or those with these titles."""
    room = width - (_LABEL_WIDTH if width >= _NARROW else 2)
    lines: list[Line] = []
    for title, details in finding_details(finding).items():
        if titles is not None and title not in titles:
            continue
        term_width = min(max(width_of(plain(each.term)) for each in details), room // 2)
        body = [line for each in details for line in _draw_detail(each, term_width, room)]
        lines += beside(dim(title), body, _LABEL_WIDTH) if width >= _NARROW else [dim(title), *beside([], body, 2)]
    return lines


def _draw_detail(detail: Detail, term_width: int, width: int) -> list[Line]:
    if detail.kind in ("stack", "evidence"):
        term = fit([(detail.term, "bold")], term_width, right=detail.kind == "evidence")
        return beside(term, wrap(detail.text, width - term_width - 2) or [[]], term_width + 2)
    if detail.kind == "quote":  # its place is never cut, so that it can be copied
        return [*wrap(detail.term, width), *beside([], wrap(detail.text, width - 2, "accent"), 2)]
    if detail.kind == "code":
        return beside([], wrap(detail.text, width - 2, "accent"), 2)
    return hanging(detail.text, width, "dim") if detail.kind == "symptom" else wrap(detail.text, width)


def kinds_by_reason(unchecked: Sequence[Unchecked]) -> dict[str, str]:
    """Return each reason for not checking, with the kinds of finding that it applies to."""
    kinds: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for each in unchecked:
        kinds[each.reason][each.kind] = None
    return {reason: ", ".join(sorted(names, key=kind_order)) for reason, names in kinds.items()}


def unchecked_lines(unchecked: Sequence[Unchecked], width: int) -> list[Line]:
    texts = (f"{kinds}: {reason}" for reason, kinds in kinds_by_reason(unchecked).items())
    return [line for text in texts for line in hanging(text, width, "dim")]


def evidence_figure(evidence: Evidence) -> str:
    return text_of(show(evidence.value, _UNITS.get(evidence.unit) or (lambda value: f"{value:g} {evidence.unit}")))


def concerned(finding: Finding) -> str:
    """Return the ranks, processes, GPUs and links that the finding is about."""
    own = ", ".join(filter(None, (_pids(finding.pids), numbered("GPU", finding.gpus), *finding.links)))
    where = f" on {finding.host}" if own and finding.hosts else ""
    return ", ".join(filter(None, (numbered("rank", finding.ranks), own + where)))


def inside_op(op: Op) -> str:
    return "outside Python" if op.name == NO_FRAMES else inside(op)


def _last_seen(finding: Finding) -> str:
    """Return its ending's last step and op, but not a step that its summary gives."""
    if (ending := finding.ending) is None:
        return ""
    parts = []
    if ending.step is not None and not re.search(rf"step\D*{ending.step:,}\b", finding.summary):
        parts.append(f"at step {ending.step:,}" + (f" of {ending.total_steps:,}" if ending.total_steps else ""))
    if (op := ending.last_op) and ending.last_op_s:
        parts.append(f"{inside_op(op)}, for {duration(ending.last_op_s)}")
    elif op:
        parts.append(inside_op(op))
    return ", ".join(parts)


def _place(line: LogLine) -> str:
    return line.file if line.number is None else f"{line.file}:{line.number}"


def _stack(stuck: Standstill) -> Detail:
    where = f"{stuck.op} at {short_site(stuck.site)}" if stuck.site else stuck.op
    return Detail("stack", where, numbered("rank", stuck.ranks) or _pids(stuck.pids))


def _pids(pids: Sequence[int]) -> str:
    more = f" and {len(pids) - _MOST_PIDS} more" if len(pids) > _MOST_PIDS else ""
    return numbered("PID", pids[:_MOST_PIDS]) + more
