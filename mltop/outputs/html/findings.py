"""Findings as cards, the verdict, and what was not checked."""

import re
from collections import defaultdict
from collections.abc import Sequence

from mltop.model.finding import SEVERITIES, Evidence, Finding, Unchecked
from mltop.model.verdict import Verdict
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.marks import span
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import DASH, dim, known, left_out, moment, section
from mltop.views.findings import concerned, evidence_figure, standing_in, who_stands
from mltop.views.run import lasted
from mltop.views.verdict import word_verdict

_MOST, _MOST_OPEN, _MOST_ROWS = 50, 3, 16


def cards(findings: Sequence[Finding], axis: Axis | None = None, *, unfold: bool = True) -> Content:
    """With an `axis`, they are a run's, and show their times. One that keeps coming back is unfolded once."""
    firsts = {each.id: number for number, each in reversed(list(enumerate(findings)))}
    unfolded = sorted(firsts.values())[:_MOST_OPEN] if unfold else []
    shown = [_card(each, axis, number in unfolded) for number, each in enumerate(findings[:_MOST])]
    return shown, left_out(findings, _MOST, "finding")


def verdict(judged: Verdict) -> Content:
    if not (words := word_verdict(judged)):
        return None
    headline, role, reasons = words
    return tag("div", headline, tag("ul", (tag("li", each) for each in reasons)), class_=f"callout {role}")


def unchecked_section(unchecked: Sequence[Unchecked]) -> Content:
    kinds: defaultdict[str, list[str]] = defaultdict(list)
    for each in unchecked[:_MOST]:
        kinds[each.reason].append(each.kind)
    items = [tag("li", tag("code", ", ".join(names)), " ", dim(reason)) for reason, names in kinds.items()]
    return section("unchecked", "Not checked", tag("ul", items)) if items else None


def _card(finding: Finding, axis: Axis | None, unfolded: bool) -> Html:
    when = lasted(finding) if axis else f"since {moment(finding.since)}"
    heading = tag(
        "span",
        tag("b", clip(finding.severity, 20), class_="severity"),
        tag("code", clip(finding.kind, 40)),
        dim(when),
        tag("svg", span(finding, axis), class_="when", role="img", aria_label="Its time") if axis else None,
        class_="heading",
    )
    where = (concerned(finding), finding.site and tag("code", finding.site), finding.code and tag("pre", finding.code))
    facts: dict[str, Content] = {
        "Where": [tag("div", each) for each in where if each],
        "Stacks": _terms([(who_stands(each), standing_in(each)) for each in finding.places[:_MOST_ROWS]]),
        "Evidence": _terms([(_figure(each), each.name) for each in finding.evidence[:_MOST_ROWS]], "terms figures"),
        "Explains": [tag("div", each) for each in finding.symptoms[:_MOST_ROWS]],
        "Advice": _with_code(finding.advice) if finding.advice else None,
    }
    return tag(
        "details",
        tag("summary", heading, tag("span", finding.summary, class_="sentence")),
        tag("dl", ((tag("dt", name), tag("dd", body)) for name, body in facts.items() if body)),
        class_=f"finding {_look(finding)}",
        data_key=clip(f"{finding.since.timestamp() if axis else ''} {finding.id}", 200),
        open="" if unfolded else None,
    )


def _with_code(text: str) -> Content:
    return [tag("code", each) if at % 2 else each for at, each in enumerate(re.split("`([^`]+)`", clip(text)))]


def _terms(rows: Sequence[tuple[str, str]], look: str = "terms") -> Content:
    return tag("div", ((tag("b", term), tag("span", text)) for term, text in rows), class_=look) if rows else None


def _figure(evidence: Evidence) -> str:
    return DASH if known(abs(evidence.value)) is None else evidence_figure(evidence)


def _look(finding: Finding) -> str:
    return SEVERITIES[finding.seriousness]
