"""The verdict in words, for the terminal and the page."""

from collections.abc import Sequence

from mltop.diagnosis.verdict import find_doubts
from mltop.diagnosis.words import NO_JOB
from mltop.model.finding import Unchecked, Verdict
from mltop.model.snapshot import Snapshot
from mltop.views.findings import unchecked_lines
from mltop.views.lines import Line, titled, wrap
from mltop.views.notices import ending_notices

_MOST_REASONS = 8
_SAID_ABOVE = "For the reasons at the top."
_HEADLINES = {
    "clear": ("No problem found. That rests on:", "good"),
    "unknown": ("Could not tell whether something is wrong.", "warning"),
}


def describe_no_finding(snapshot: Snapshot, remedy: str = "") -> str:
    """Return what stands in place of the findings while there are none.

    It is no all-clear if a job cannot be seen well enough. The reason then follows, or `remedy` in its place.
    """
    doubts, ended = find_doubts((), snapshot.unchecked), [each.message for each in ending_notices(snapshot)[:1]]
    if doubts[:1] == [NO_JOB]:
        return ended[0] if ended else "No job to check."
    if doubts:
        return " ".join(["Cannot tell if all is well.", *ended, remedy or doubts[0]])
    return " ".join(["No problem found so far.", *ended])


def describe_verdict(verdict: Verdict) -> tuple[str, str, list[str]] | None:
    """Return its headline, the headline's role, and its reasons. None for a problem, which the findings state."""
    if verdict.state not in _HEADLINES:
        return None
    reasons = verdict.doubts or verdict.grounds
    more = [f"And {len(reasons) - _MOST_REASONS} more."] if len(reasons) > _MOST_REASONS else []
    return *_HEADLINES[verdict.state], [*reasons[:_MOST_REASONS], *more]


def verdict_says(verdict: Verdict, sentence: str) -> bool:
    words = describe_verdict(verdict)
    return words is not None and any(sentence in each for each in words[2])


def verdict_lines(verdict: Verdict, width: int) -> list[Line]:
    if not (words := describe_verdict(verdict)):
        return []
    headline, role, reasons = words
    lines = wrap(headline, width, role)
    for reason in reasons:
        lines += [[("  " if number else "· ", "dim"), *line] for number, line in enumerate(wrap(reason, width - 2))]
    return lines


def unchecked_section(unchecked: Sequence[Unchecked], verdict: Verdict, width: int) -> list[Line]:
    """Return what was not checked, with a pointer in place of each reason that the verdict has already given."""
    given = verdict.doubts[:_MOST_REASONS] if verdict.state == "unknown" else ()
    brief = [Unchecked(each.kind, _SAID_ABOVE) if each.reason in given else each for each in unchecked]
    return titled("Not checked", unchecked_lines(brief, width))
