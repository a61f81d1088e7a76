"""Findings on the time axis. They have named rows below a graph, where none can be taken for a series."""

from collections import defaultdict
from collections.abc import Sequence

from mltop.model.finding import SEVERITIES, Finding
from mltop.outputs.html.axis import WIDTH, Axis
from mltop.outputs.html.markup import Content, Html, clip, tag

_MOST, _MOST_ROWS = 50, 3


def onsets(findings: Sequence[Finding], axis: Axis) -> Content:
    """Return a vertical line for the start of each finding."""
    positions = (100 * axis.x(each.since) / WIDTH for each in _marked(findings))
    return [tag("line", x1=f"{x:.2f}%", x2=f"{x:.2f}%", y2="100%", class_="onset") for x in positions if x]


def marks(findings: Sequence[Finding], axis: Axis) -> Content:
    """Return a row for each kind of finding, the most serious first. The last row takes all that are left."""
    kinds: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in _marked(findings):
        kinds[finding.kind].append(finding)
    rows = [(clip(kind, 40), alike) for kind, alike in kinds.items()]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 1 :] = [("other findings", [each for _, alike in rows[_MOST_ROWS - 1 :] for each in alike])]
    return [_row(name, alike, axis) for name, alike in rows]


def span(finding: Finding, axis: Axis) -> Html:
    """Return a rectangle over the time for which a finding lasted."""
    left, right = (100 * axis.x(each) / WIDTH for each in (finding.since, finding.until or finding.since))
    width = max(right - left, 1.5)
    geometry = {"x": f"{min(left, 100 - width):.2f}%", "width": f"{width:.2f}%", "height": "100%"}
    return tag("rect", tag("title", clip(finding.summary, 160)), class_=SEVERITIES[finding.seriousness], **geometry)


def _row(name: str, findings: Sequence[Finding], axis: Axis) -> Html:
    spans = (span(each, axis) for each in reversed(findings))
    return tag("svg", spans, tag("text", f"▲ {name}", x="4", y="11"), class_="mark")


def _marked(findings: Sequence[Finding]) -> list[Finding]:
    serious = (each for each in findings if each.severity != "info")
    return sorted(serious, key=lambda each: -each.seriousness)[:_MOST]
