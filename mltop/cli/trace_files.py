"""The files that `mltop capture` writes."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from mltop.cli.destination import open_destination
from mltop.feeds.feed import FeedError
from mltop.model.capture import CapturedProcess
from mltop.model.text import valid
from mltop.recording.limits import RecordingError


def check_writable(names: Mapping[str, str | None], inputs: Sequence[Path]) -> None:
    """Raise an error unless every file can be written, before the job is disturbed. `names` are keyed by option."""
    taken = [os.path.realpath(each) for each in inputs]
    for option, name in names.items():
        if name is None:
            continue
        path = os.path.realpath(name)
        if name == "-" or name.endswith("/") or (os.path.exists(path) and not os.path.isfile(path)):
            raise click.UsageError(f"{option} needs the name of a file.")
        if path in taken:
            raise click.UsageError(f"{option} would overwrite the trace.")
        if not (os.path.isdir(folder := os.path.dirname(path)) and os.access(folder, os.W_OK | os.X_OK)):
            raise FeedError(
                f"cannot write {name}: its folder {'is read-only' if os.path.isdir(folder) else 'is missing'}"
            )
        taken.append(path)


class TraceWriter:
    """Writes each process's trace for `-o`. A trace that cannot be written does not cost the figures."""

    def __init__(self, output: str | None, *, several: bool) -> None:
        self._output, self._several = output, several
        self._taken: set[str] = set()
        self.problems: list[str] = []

    def keep(self, process: CapturedProcess, trace: Iterable[bytes] | None) -> CapturedProcess:
        if not (self._output and trace):
            return process
        name = self._name(self._output, process)
        try:
            with open_destination(name) as file:
                for chunk in _gzipped(trace) if name.lower().endswith(".gz") else trace:
                    file.write(chunk)
        except RecordingError as error:
            self.problems.append(str(error))
            return process
        return replace(process, trace=valid(name))

    def _name(self, output: str, process: CapturedProcess) -> str:
        """Return the file's name: of several, `trace.json.gz` becomes `trace.rank3.json.gz`."""
        if not self._several:
            return output
        label = f"rank{process.rank}"
        if process.rank is None or label in self._taken:  # two jobs can each have a rank 3
            label = f"{(process.host or '').replace('/', '_')}-pid{process.pid}"
        self._taken.add(label)
        folder, name = os.path.split(output)
        stem, dot, endings = name[1:].partition(".")
        return os.path.join(folder, f"{name[0]}{stem}.{label}{dot}{endings}")


def _gzipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    packer = zlib.compressobj(level=3, wbits=16 + zlib.MAX_WBITS)  # 16 asks for gzip's header
    yield from map(packer.compress, chunks)
    yield packer.flush()
