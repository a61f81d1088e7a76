"""The trailing samples of one process: windows joined, torn stacks dropped, time summed by stack."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from mltop.model.readings import Frame, Span, StackWindow

# At low rates the window lengthens until it holds this many samples, but not without end.
ENOUGH_SAMPLES = 300
LONGEST_WINDOW_S = 120
# A wrong root that lasts for this many mean intervals is no accident of reading.
_TORN_INTERVALS = 10


class Thread(NamedTuple):
    id: int
    main: bool


StackTimes = Counter[tuple[Frame, ...]]  # in microseconds, so that sums can be undone exactly


class _Part(NamedTuple):
    start: float
    end: float
    samples: float
    errors: float
    torn: dict[Thread, int]
    times: dict[Thread, StackTimes]


class Quality(NamedTuple):
    samples: int
    lost_pct: float
    margin_pct: float


class TrailingSamples:
    def __init__(self, window_s: float, trim: Callable[[tuple[Frame, ...]], tuple[Frame, ...]] = tuple) -> None:
        self._window_s = window_s
        self._trim = trim
        self._parts: deque[_Part] = deque()
        self._earlier: deque[_Part] = deque()  # kept for when a longer window is chosen
        self.times: dict[Thread, StackTimes] = {}
        self.names: dict[Thread, str] = {}

    def set_window(self, window_s: float) -> None:
        self._window_s = window_s
        while self._earlier:
            self._parts.appendleft(self._earlier.pop())
            self._count(self._parts[0])
        self._expire()

    @property
    def start(self) -> float:
        return self._parts[0].start

    @property
    def end(self) -> float:
        return self._parts[-1].end if self._parts else -math.inf

    def add(self, window: StackWindow) -> dict[Thread, list[Span]]:
        """Returns the spans that are new: windows overlap, and nothing is counted twice."""
        start = max(window.start, self.end)
        # When most reads fail, as after an exec, the last good stack would be credited with all of that time.
        if window.end - start < 1e-5 or window.errors > 3 * window.samples:
            return {}
        share = (window.end - start) / (window.end - window.start)
        part = _Part(start, window.end, window.samples * share, window.errors * share, {}, {})
        longest_tear_s = _TORN_INTERVALS * (window.end - window.start) / window.samples
        new = {}
        for trace in window.threads:
            thread = Thread(trace.id, trace.main)
            self.names[thread] = trace.name
            spans, part.torn[thread] = _mend(trace.spans, longest_tear_s, main=trace.main)
            trimmed = {stack: self._trim(stack) for stack in {span.stack for span in spans}}
            new[thread] = [
                Span(max(span.start, start), span.end, trimmed[span.stack]) for span in spans if span.end > start
            ]
            times = part.times[thread] = Counter()
            for span in new[thread]:
                times[span.stack] += round((span.end - span.start) * 1e6)
        self._count(part)
        self._parts.append(part)
        self._expire()
        return new

    def quality(self, thread: Thread) -> Quality:
        parts = [part for part in self._parts if thread in part.times]
        torn = sum(part.torn[thread] for part in parts)
        taken = sum(part.samples for part in parts)
        errors = sum(part.errors for part in parts)
        seconds = sum(part.end - part.start for part in parts)
        # Parts differ in rate. Within one, each sample stands for a random, exponentially distributed time,
        # which doubles the variance of a share.
        variance = sum(((part.end - part.start) / seconds) ** 2 * 2 * 0.25 / part.samples for part in parts)
        return Quality(
            samples=max(round(taken - torn), 1),
            lost_pct=round(min(100 * (errors + torn) / (taken + errors), 100), 1),
            margin_pct=round(min(100 * 1.96 * math.sqrt(variance), 100), 1),
        )

    def _count(self, part: _Part) -> None:
        for thread, times in part.times.items():
            self.times.setdefault(thread, Counter()).update(times)

    def _expire(self) -> None:
        samples = sum(part.samples for part in self._parts)
        while len(self._parts) > 1:
            oldest = self._parts[0]
            rest_s = self.end - self._parts[1].start
            enough = rest_s >= self._window_s and samples - oldest.samples >= ENOUGH_SAMPLES
            if not enough and self.end - oldest.end < max(LONGEST_WINDOW_S, self._window_s):
                break
            samples -= oldest.samples
            self._earlier.append(self._parts.popleft())
            for thread, times in oldest.times.items():
                if remaining := self.times.pop(thread, Counter()) - times:
                    self.times[thread] = remaining
        while self._earlier and self.end - self._earlier[0].end > LONGEST_WINDOW_S:
            self._earlier.popleft()
        if len(self.names) > 2 * len(self.times) + 100:
            known = {thread for part in (*self._earlier, *self._parts) for thread in part.times}
            self.names = {thread: self.names[thread] for thread in known}


def _mend(spans: tuple[Span, ...], longest_tear_s: float, *, main: bool) -> tuple[list[Span], int]:
    """Drops stacks that lack the thread's usual root, because the process changed them while they were read.

    Their time goes to the stack before, as py-spy does with a failed read. Leaving it out would work against
    code that runs much Python, where tears happen.
    """
    roots: Counter[tuple[str, ...]] = Counter()
    for span in spans:
        roots[root_of(span.stack)] += round((span.end - span.start) * 1e6)
    usual = roots.most_common(1)[0][0]
    if not usual or (main and "-packages/" in usual[1] and usual[0] != "<module>"):
        # Roots differ: C calls into Python on this thread, or py-spy leaves out a script whose path is not UTF-8.
        return list(spans), 0
    kept: list[Span] = []
    for span in spans:
        if root_of(span.stack) == usual or span.end - span.start > longest_tear_s:
            kept.append(span)
        elif kept:
            kept[-1] = kept[-1]._replace(end=span.end)
    return kept, len(spans) - len(kept)


def root_of(stack: tuple[Frame, ...]) -> tuple[str, ...]:
    return stack[0][:2] if stack else ()
