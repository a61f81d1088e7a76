"""The text of the lines that a process was sampled on."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby, takewhile

from mltop.collectors.job_files import JobFiles
from mltop.model.process import ProcessKey
from mltop.model.readings import LOOP_AROUND, Frame, SourceLines

FILE_LIMIT_BYTES = 4 * 2**20
LINE_LIMIT = 400
_LOOP_REACH_LINES, _LOOP_LIMIT = 200, 8000
_LOOP, _FUNCTION = re.compile(rb"\s*(async )?(for|while)\b"), re.compile(rb"\s*(async )?def\b")
_LINES_PER_PROCESS = 20_000
_CLOCK_SLACK_S = 0.05  # start times come in clock ticks


class SourceLineCollector:
    def __init__(self, is_generated: Callable[[str], bool] = lambda _: False) -> None:
        """A compiler's output is newer than the process, but is never edited."""
        self._is_generated = is_generated
        self._lines: dict[ProcessKey, SourceLines] = {}

    def read(self, wanted: Mapping[ProcessKey, Collection[Frame]]) -> dict[ProcessKey, SourceLines]:
        """All lines known for these processes. One that cannot be read is empty."""
        self._lines = {key: self._extend(key, self._lines.get(key, {}), frames) for key, frames in wanted.items()}
        return self._lines

    def _extend(self, key: ProcessKey, known: SourceLines, frames: Collection[Frame]) -> SourceLines:
        missing = sorted((frame for frame in frames if frame not in known), key=lambda frame: frame.file)
        if not missing:
            return known
        lines = dict(known) if len(known) < _LINES_PER_PROCESS else {}
        for path, group in groupby(missing, key=lambda frame: frame.file):
            text = _read_source(key, path, generated=self._is_generated(path))
            for frame in group:
                if not 0 < frame.line <= len(text):
                    found = b""
                elif frame.name == LOOP_AROUND:
                    found = b"\n".join(line.strip() for line in _loop_around(text, frame.line - 1))[:_LOOP_LIMIT]
                else:
                    found = text[frame.line - 1].strip()[:LINE_LIMIT]
                lines[frame] = found.decode(errors="replace")
        return lines


def _loop_around(text: Sequence[bytes], index: int) -> list[bytes]:
    """By indentation, since the job's Python may be newer than ours."""
    start, depth = None, float("inf")
    for number in range(index, max(index - _LOOP_REACH_LINES, -1), -1):
        if (indent := _indent(text[number])) < depth:
            if _FUNCTION.match(text[number]):
                break
            start, depth = number if _LOOP.match(text[number]) else start, indent
    if start is None:
        return []
    head, *rest = text[start : index + _LOOP_REACH_LINES]
    return [head, *takewhile(lambda line: _indent(line) > _indent(head), rest)]


def _indent(line: bytes) -> float:
    """Blank lines, comments and closing brackets end no block."""
    code = line.lstrip()
    return float("inf") if code[:1] in b"#)]}" else len(line) - len(code)


def _read_source(key: ProcessKey, path: str, *, generated: bool) -> list[bytes]:
    pid, start_time = key
    try:
        with JobFiles(pid).open(path) as file:
            edited = file.status.st_mtime > start_time.timestamp() + _CLOCK_SLACK_S and not generated
            return [] if edited or file.status.st_size > FILE_LIMIT_BYTES else file.read(FILE_LIMIT_BYTES).splitlines()
    except OSError:
        return []
