"""Keeps one process's samples over a trailing window, with the time summed by thread and stack."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from mltop.analysis.profile.origins import installed_package
from mltop.model.readings import Frame, Span, StackWindow

# At low rates the window lengthens until it holds this many samples, but not without end.
_ENOUGH_SAMPLES, _FEWEST_SAMPLES = 300, 25
_MAX_WINDOW_S = 120
# A wrong root that lasts for this many mean intervals is no accident of reading.
_TORN_INTERVALS = 10
# Each of py-spy's samples stands for a random, exponentially distributed time, which doubles the variance of a share.
_VARIANCE_FACTOR = {"py-spy": 2}


class Thread(NamedTuple):
    id: int
    main: bool


StackTimes = Counter[tuple[Frame, ...]]  # in microseconds, so that sums can be undone exactly


class _Chunk(NamedTuple):
    start: float
    end: float
    samples: float
    errors: float
    sampler: str
    torn: dict[Thread, int]
    times: dict[Thread, StackTimes]


class Quality(NamedTuple):
    samples: int
    lost_pct: float
    margin_pct: float
    sampler: str


class TrailingSamples:
    def __init__(self, window_s: float, trim: Callable[[tuple[Frame, ...]], tuple[Frame, ...]] = tuple) -> None:
        self.window_s = window_s
        self._trim = trim
        self._chunks: deque[_Chunk] = deque()
        self._expired: deque[_Chunk] = deque()  # kept for when a longer window is chosen
        self.times: dict[Thread, StackTimes] = {}
        self.names: dict[Thread, str] = {}

    def set_window(self, window_s: float) -> None:
        self.window_s = window_s
        while self._expired:
            self._chunks.appendleft(self._expired.pop())
            self._count(self._chunks[0])
        self._expire()

    def shorten(self) -> None:
        """Drop what lengthens the window, but for the few samples that a check needs."""
        self._expire(_FEWEST_SAMPLES)

    @property
    def start(self) -> float:
        return self._chunks[0].start

    @property
    def end(self) -> float:
        return self._chunks[-1].end if self._chunks else -math.inf

    def add(self, window: StackWindow) -> dict[Thread, list[Span]]:
        """Add a sampler's window, and return its new spans. Windows overlap, and nothing is counted twice."""
        start = max(window.start, self.end)
        # When most reads fail, as after an exec, the last good stack would be credited with all of that time.
        if window.end - start < 1e-5 or window.errors > 3 * window.samples:
            return {}
        share = (window.end - start) / (window.end - window.start)
        chunk = _Chunk(start, window.end, window.samples * share, window.errors * share, window.sampler, {}, {})
        max_torn_s = _TORN_INTERVALS * (window.end - window.start) / window.samples
        new = {}
        for trace in window.threads:
            thread = Thread(trace.id, trace.main)
            self.names[thread] = trace.name
            spans, chunk.torn[thread] = _drop_torn(trace.spans, max_torn_s, main=trace.main)
            trimmed = {stack: self._trim(stack) for stack in {span.stack for span in spans}}
            new[thread] = [
                Span(max(span.start, start), span.end, trimmed[span.stack]) for span in spans if span.end > start
            ]
            times = chunk.times[thread] = Counter()
            for span in new[thread]:
                times[span.stack] += round((span.end - span.start) * 1e6)
        self._count(chunk)
        self._chunks.append(chunk)
        self._expire()
        return new

    def quality(self, thread: Thread) -> Quality:
        chunks = [chunk for chunk in self._chunks if thread in chunk.times]
        torn = sum(chunk.torn[thread] for chunk in chunks)
        taken = sum(chunk.samples for chunk in chunks)
        errors = sum(chunk.errors for chunk in chunks)
        seconds = sum(chunk.end - chunk.start for chunk in chunks)
        variance = sum(  # chunks differ in rate
            ((chunk.end - chunk.start) / seconds) ** 2 * _VARIANCE_FACTOR.get(chunk.sampler, 1) * 0.25 / chunk.samples
            for chunk in chunks
        )
        return Quality(
            samples=max(round(taken - torn), 1),
            lost_pct=round(min(100 * (errors + torn) / (taken + errors), 100), 1),
            margin_pct=round(min(100 * 1.96 * math.sqrt(variance), 100), 1),
            sampler=chunks[-1].sampler,
        )

    def _count(self, chunk: _Chunk) -> None:
        for thread, times in chunk.times.items():
            self.times.setdefault(thread, Counter()).update(times)

    def _expire(self, least_samples: int = _ENOUGH_SAMPLES) -> None:
        samples = sum(chunk.samples for chunk in self._chunks)
        while len(self._chunks) > 1:
            oldest = self._chunks[0]
            rest_s = self.end - self._chunks[1].start
            enough = rest_s >= self.window_s and samples - oldest.samples >= least_samples
            if not enough and self.end - oldest.end < max(_MAX_WINDOW_S, self.window_s):
                break
            samples -= oldest.samples
            self._expired.append(self._chunks.popleft())
            for thread, times in oldest.times.items():
                if remaining := self.times.pop(thread, Counter()) - times:
                    self.times[thread] = remaining
        while self._expired and self.end - self._expired[0].end > _MAX_WINDOW_S:
            self._expired.popleft()
        if len(self.names) > 2 * len(self.times) + 100:
            known = {thread for chunk in (*self._expired, *self._chunks) for thread in chunk.times}
            self.names = {thread: self.names[thread] for thread in known}


def _drop_torn(spans: tuple[Span, ...], max_torn_s: float, *, main: bool) -> tuple[list[Span], int]:
    """Drop torn stacks, which changed while they were read and so lack the usual root. Return the rest and a count.

    Their time goes to the stack before, as py-spy does with a failed read. Leaving it out would work against
    code that runs much Python, where tears happen.
    """
    roots: Counter[tuple[str, ...]] = Counter()
    for span in spans:
        roots[root_of(span.stack)] += round((span.end - span.start) * 1e6)
    usual = roots.most_common(1)[0][0]
    if not usual or (main and installed_package(usual[1]) and usual[0] != "<module>"):
        # Roots differ: C calls into Python on this thread, or py-spy leaves out a script whose path is not UTF-8.
        return list(spans), 0
    kept: list[Span] = []
    for span in spans:
        if root_of(span.stack) == usual or span.end - span.start > max_torn_s:
            kept.append(span)
        elif kept:
            kept[-1] = kept[-1]._replace(end=span.end)
    return kept, len(spans) - len(kept)


def root_of(stack: tuple[Frame, ...]) -> tuple[str, ...]:
    return stack[0][:2] if stack else ()
