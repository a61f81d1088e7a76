"""The sentences that head a comparison of two runs."""

from collections.abc import Iterable, Iterator, Sequence

from mltop.diagnosis.words import PHASE_WORDS, capital
from mltop.model.comparison import Change
from mltop.model.units import short_site

_KIND_WORDS = {"step": "step time", "phase": "phases", "op": "ops", "activity": "GPU activity"}


def summarize(changes: Sequence[Change], cause: Change | None, uncompared: Sequence[str], *, gaps: bool) -> str:
    """Return what changed. Where little or nothing did, it also says what could not be compared."""
    if main := " ".join(_main_changes(changes[0], cause)):
        return main
    compared = [each.kind for each in changes if each.kind not in uncompared]
    if not compared:
        return "These runs are too short to compare, or share no figure."
    changed = _listed(each.kind for each in changes if each.significant)
    none = "No significant change can be shown" if gaps else "No significant change"
    missing = f"{_listed(uncompared)} could not be compared"
    if "phase" in uncompared and "step" in uncompared:
        rest = f"{capital(changed)} changed." if changed else f"Only {_listed(compared)} could: {none.lower()} there."
        return f"Cannot tell whether the speed changed: {missing}. {rest}"
    if changed:
        found = f"{capital(changed)} changed{', and no phase did' if 'phase' in compared else ''}."
    else:
        found = f"{none} in {_listed(compared)}." if uncompared else f"{none}."
    evenly = ", so a job that is evenly slower looks the same" if "step" in uncompared else ""
    return f"{found} But {missing}{evenly}." if uncompared else found


def number(value: float | None) -> str:
    return f"{value or 0:,.{0 if (value or 0) >= 10 else 1}f}"


def _main_changes(step: Change, cause: Change | None) -> Iterator[str]:
    if cause:
        way = "rose" if (cause.change or 0) > 0 else "fell"
        unit = "% of the time" if cause.unit == "pct" else " ms a step"
        where = f" ({short_site(cause.site)})" if cause.site else ""
        amounts = f"from {number(cause.before)}{'%' if cause.unit == 'pct' else ''} to {number(cause.after)}{unit}"
        yield f"The main change is in {PHASE_WORDS[cause.name]}{where}, which {way} {amounts}."
    if step.significant:
        way = "longer" if (step.change or 0) > 0 else "less time"
        amounts = f"{number(step.after)} ms instead of {number(step.before)}"
        yield f"A step takes {abs(step.change_pct or 0):.0f}% {way}: {amounts}."


def _listed(kinds: Iterable[str]) -> str:
    words = [_KIND_WORDS.get(each, each) for each in dict.fromkeys(kinds)]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
