"""Findings in words, and what could not be looked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from mltop.diagnosis.checks import kind_order
from mltop.model.finding import Evidence, Finding, Standstill, Unchecked
from mltop.model.units import bit_rate, brief_time, byte_rate, duration, numbered, percent, short_site, size
from mltop.views.lines import Line, clipped, dim, fit, hanging, join, plain, width_of, wrap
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


def finding_role(finding: Finding) -> str:
    """`fault`, `warning` or `dim`."""
    return severity_role(finding.severity)


def finding_lines(finding: Finding, width: int) -> list[Line]:
    """The whole finding."""
    role = finding_role(finding)
    heading = [(f"{finding.severity.upper()}  ", "accent" if role == "dim" else role), (finding.kind, "dim")]
    summary = wrap(finding.summary, width, "" if role == "dim" else "bold")
    return [clipped(heading, width), *summary, *detail_lines(finding, width)]


def summary_lines(finding: Finding, width: int) -> list[Line]:
    return hanging(finding.summary, width, finding_role(finding))


def detail_lines(finding: Finding, width: int) -> list[Line]:
    """All that follows the summary."""
    room = width - (_LABEL_WIDTH if width >= _NARROW else 2)
    code = [[("  ", ""), *line] for line in wrap(finding.code or "", room - 2, "accent")]
    sections = {
        "Where": [*wrap(concerned(finding), room), *wrap(finding.site or "", room), *code],
        "Stacks": _aligned([(who_stands(place), standing_in(place)) for place in finding.places], room, right=False),
        "Evidence": _aligned([(evidence_figure(each), each.name) for each in finding.evidence], room, right=True),
        "Explains": [line for symptom in finding.symptoms for line in hanging(symptom, room, "dim")],
        "Advice": wrap(finding.advice, room),
    }
    lines: list[Line] = []
    for name, body in sections.items():
        if width >= _NARROW:
            lines += [fit([] if number else dim(name), _LABEL_WIDTH) + line for number, line in enumerate(body)]
        elif body:
            lines += [dim(name), *(plain("  ") + line for line in body)]
    return lines


def unchecked_lines(unchecked: Sequence[Unchecked], width: int) -> list[Line]:
    """Kinds with the same reason share an entry."""
    kinds: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for each in unchecked:
        kinds[each.reason][each.kind] = None
    texts = (f"{', '.join(sorted(names, key=kind_order))}: {reason}" for reason, names in kinds.items())
    return [line for text in texts for line in hanging(text, width, "dim")]


def evidence_figure(evidence: Evidence) -> str:
    form = _UNITS.get(evidence.unit)
    return form(evidence.value) if form else f"{evidence.value:g} {evidence.unit}"


def concerned(finding: Finding) -> str:
    own = ", ".join(filter(None, (_pids(finding.pids), numbered("GPU", finding.gpus), *finding.links)))
    where = f" on {finding.host}" if own and finding.hosts else ""
    return ", ".join(filter(None, (numbered("rank", finding.ranks), own + where)))


def who_stands(place: Standstill) -> str:
    return numbered("rank", place.ranks) or _pids(place.pids)


def standing_in(place: Standstill) -> str:
    return f"{place.op} at {short_site(place.site)}" if place.site else place.op


def _pids(pids: Sequence[int]) -> str:
    more = f" and {len(pids) - _MOST_PIDS} more" if pids[_MOST_PIDS:] else ""
    return numbered("PID", pids[:_MOST_PIDS]) + more


def _aligned(rows: Iterable[tuple[str, str]], width: int, *, right: bool) -> list[Line]:
    """Each text wrapped beside its term."""
    rows = list(rows)
    indent = min(max((width_of(plain(term)) for term, _ in rows), default=0), width // 2)
    return [
        join([fit([] if number else [(term, "bold")], indent, right=right), line])
        for term, text in rows
        for number, line in enumerate(wrap(text, width - indent - 2) or [[]])
    ]
