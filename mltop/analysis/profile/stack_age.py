"""For how long a thread's stack has not changed."""

import math
from collections import deque
from collections.abc import Iterable

from mltop.analysis.profile.attribution import Attribution
from mltop.model.readings import Frame, SourceLines, Span
from mltop.model.source_code import POLLING_LINE, without_comment

# A library that waits wakes up now and then, to look at its timeout.
_WAKING_SHARE = 0.05


class Stays:
    def __init__(self, since: float = -math.inf) -> None:
        """Samples up to `since` are ignored."""
        self._since = since
        self.current: Attribution | None = None
        self.stack: tuple[Frame, ...] = ()
        self._start = self._end = self._waking_s = 0.0
        self._ended: deque[tuple[float, float]] = deque()  # end and length, each shorter than the one before

    @property
    def unchanged_s(self) -> float:
        return self._end - self._start

    def add(self, spans: Iterable[tuple[Span, Attribution]], lines: SourceLines) -> None:
        for span, found in spans:
            if span.end <= self._since:
                continue
            if span.stack == self.stack and self.current:
                self.current = found
            elif not self._only_wakes(span, found, lines):
                self._remember()
                self.current, self.stack, self._start, self._waking_s = found, span.stack, span.start, 0
            self._end = span.end

    def longest_s(self, window_s: float) -> float:
        start = self._end - window_s
        while self._ended and self._ended[0][0] < start:
            self._ended.popleft()
        return max(min(seconds, end - start) for end, seconds in (*self._ended, (self._end, self.unchanged_s)))

    def _remember(self) -> None:
        while self._ended and self._ended[-1][1] <= self.unchanged_s:
            self._ended.pop()
        self._ended.append((self._end, self.unchanged_s))

    def _only_wakes(self, span: Span, found: Attribution, lines: SourceLines) -> bool:
        if self.current is None or found.phase != self.current.phase:
            return False
        site, own = found.site, self.current.site
        alike = found.op == self.current.op
        if site and own:
            if site.file != own.file or (site.name != own.name and site.line != own.line):
                return False
            text = without_comment(lines.get(site, ""))
            if POLLING_LINE.match(text) and (site.line == own.line or "sleep(" not in text):
                return True
            alike = alike if site.line == own.line else text.startswith("if ")
        self._waking_s += span.end - span.start
        return alike and self._waking_s < _WAKING_SHARE * self.unchanged_s
