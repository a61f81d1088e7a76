"""The trailing samples of one process: windows joined, torn stacks dropped, time summed by stack."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from mltop.model.readings import Frame, Span, StackWindow

# At low rates the window lengthens until it holds this many samples, but not without end.
ENOUGH_SAMPLES = 300
LONGEST_WINDOW_S = 120
# A wrong root that lasts for this many mean intervals is no accident of reading.
_TORN_INTERVALS = 10


class Thread(NamedTuple):
    id: int
    name: str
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
    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._parts: deque[_Part] = deque()
        self.times: dict[Thread, StackTimes] = {}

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
        if window.end <= start or window.errors > 3 * window.samples:
            return {}
        share = (window.end - start) / (window.end - window.start)
        part = _Part(start, window.end, window.samples * share, window.errors * share, {}, {})
        longest_tear_s = _TORN_INTERVALS * (window.end - window.start) / window.samples
        new = {}
        for trace in window.threads:
            thread = Thread(trace.id, trace.name, trace.main)
            spans, part.torn[thread] = _mend(trace.spans, longest_tear_s)
            new[thread] = [span._replace(start=max(span.start, start)) for span in spans if span.end > start]
            times = part.times[thread] = Counter()
            for span in new[thread]:
                times[span.stack] += round((span.end - span.start) * 1e6)
            self.times.setdefault(thread, Counter()).update(times)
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

    def _expire(self) -> None:
        samples = sum(part.samples for part in self._parts)
        while len(self._parts) > 1:
            oldest = self._parts[0]
            rest_s = self.end - self._parts[1].start
            enough = rest_s >= self._window_s and samples - oldest.samples >= ENOUGH_SAMPLES
            if not enough and self.end - oldest.end < max(LONGEST_WINDOW_S, self._window_s):
                break
            samples -= self._parts.popleft().samples
            for thread, times in oldest.times.items():
                if remaining := self.times.pop(thread, Counter()) - times:
                    self.times[thread] = remaining


def _mend(spans: tuple[Span, ...], longest_tear_s: float) -> tuple[list[Span], int]:
    """Drops stacks that lack the thread's usual root, because the process changed them while they were read.

    Their time goes to the stack before, as py-spy does with a failed read. Leaving it out would work against
    code that runs much Python, where tears happen.
    """
    roots: Counter[tuple[str, ...]] = Counter()
    for span in spans:
        roots[_root(span)] += round((span.end - span.start) * 1e6)
    usual = roots.most_common(1)[0][0]
    kept: list[Span] = []
    for span in spans:
        if _root(span) == usual or span.end - span.start > longest_tear_s:
            kept.append(span)
        elif kept:
            kept[-1] = kept[-1]._replace(end=span.end)
    return kept, len(spans) - len(kept)


def _root(span: Span) -> tuple[str, ...]:
    return span.stack[0][:2] if span.stack else ()


def leaves(times: dict[Thread, StackTimes]) -> Iterator[Frame]:
    return (stack[-1] for stacks in times.values() for stack in stacks if stack)
