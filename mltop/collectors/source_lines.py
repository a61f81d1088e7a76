"""The text of the lines that a process was sampled on."""

from collections.abc import Callable, Collection, Mapping
from itertools import groupby

from mltop.collectors.job_files import JobFiles
from mltop.model.process import ProcessKey
from mltop.model.readings import Frame, SourceLines

FILE_LIMIT_BYTES = 4 * 2**20
LINE_LIMIT = 400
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
                line = text[frame.line - 1] if 0 < frame.line <= len(text) else b""
                lines[frame] = line.strip()[:LINE_LIMIT].decode(errors="replace")
        return lines


def _read_source(key: ProcessKey, path: str, *, generated: bool) -> list[bytes]:
    pid, start_time = key
    try:
        with JobFiles(pid).open(path) as file:
            edited = file.status.st_mtime > start_time.timestamp() + _CLOCK_SLACK_S and not generated
            return [] if edited or file.status.st_size > FILE_LIMIT_BYTES else file.read(FILE_LIMIT_BYTES).splitlines()
    except OSError:
        return []
