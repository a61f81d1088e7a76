"""Picks the version of a changing finding that stands for its whole episode."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from datetime import datetime

from msgspec.structs import replace

from mltop.model.arithmetic import to_digits
from mltop.model.finding import Finding

# A finding that leads with a time, a count or an amount tells how far something has come.
_PROGRESSING_UNITS = ("s", "count", "bytes", "bytes_per_s")
_MOST_CAUSES, _MOST_FIGURES = 8, 200


class FindingVersions:
    """The versions of one finding. Summary, evidence and advice belong together, so a whole version is picked.

    The pick has the worst severity, the cause that was named for longest, and a first figure nearest to that figure's
    mean. If the figure only grows, as a stall's length does, the pick is the latest version.
    """

    def __init__(self) -> None:
        self._seriousness = 0
        self._counts: defaultdict[Hashable, Counter[float]] = defaultdict(Counter)  # by cause, and leading figure
        self._latest: dict[Hashable, dict[float, Finding]] = {}  # likewise

    def add(self, finding: Finding, time: datetime) -> Finding:
        """Take in the finding as it is at that time, and return the version that stands for all so far."""
        if finding.seriousness > self._seriousness:
            self._seriousness = finding.seriousness
            self._counts.clear()
            self._latest.clear()
        lead = next((each for each in finding.evidence[:1] if each.unit not in _PROGRESSING_UNITS), None)
        cause: Hashable = (finding.site, finding.pids, lead.name) if lead else None
        figure = to_digits(lead.value, 2) or 0 if lead else 0
        if finding.seriousness == self._seriousness and (cause in self._latest or len(self._latest) < _MOST_CAUSES):
            versions = self._latest.setdefault(cause, {})
            if figure in versions or len(versions) < _MOST_FIGURES:
                versions[figure] = replace(finding, figures_at=time)
                self._counts[cause][figure] += 1
        cause = max(self._latest, key=lambda each: self._counts[each].total())
        counts, versions = self._counts[cause], self._latest[cause]
        mean = sum(figure * count for figure, count in counts.items()) / counts.total()
        return versions[min(versions, key=lambda each: abs(each - mean))]
