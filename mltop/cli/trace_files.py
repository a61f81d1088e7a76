"""Runs the capture that the options ask for, and keeps its traces."""

import contextlib
import functools
import gzip
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, cast

import click
from msgspec.structs import replace

from mltop.analysis.selection import Selection
from mltop.cli.destination import open_destination
from mltop.cli.running import run_until_signalled
from mltop.cli.target import Target, is_remote, open_cluster, open_rounds
from mltop.feeds.capture.local import Captures, choose_targets
from mltop.feeds.feed import FeedError, FeedOptions
from mltop.model.capture import CapturedProcess
from mltop.model.text import valid
from mltop.recording.limits import RecordingError

_LOOK_S = 0.1
_COPY_BYTES = 2**20


def check_writable(names: Mapping[str, str | None], inputs: Sequence[Path]) -> None:
    """Before the job is asked for anything. `names` are by their options."""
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


def capture_job(target: Target, duration_s: float, output: str | None) -> tuple[list[CapturedProcess], list[str]]:
    """Also returns why traces could not be kept."""
    wanted = FeedOptions(target["pids"], Selection(target["users"]), stacks=False)
    return (_capture_hosts if is_remote(target) else _capture_here)(wanted, target, duration_s, output)


def _capture_here(
    wanted: FeedOptions, target: Target, duration_s: float, output: str | None
) -> tuple[list[CapturedProcess], list[str]]:
    (snapshot,) = run_until_signalled(open_rounds(wanted, target, None).measure(_LOOK_S))
    if not (targets := choose_targets(snapshot.processes)):
        raise FeedError("there is no such process any more, or --user leaves it out")
    ranks = [(each.key, each.rank) for each in targets]
    with Captures(snapshot.host.name, ranks, duration_s, threading.Event()) as captures:
        _announce(duration_s, captures.arm())
        captures.record()
        keeper = _Keeper(output, several=len(ranks) > 1)
        kept = [keeper.keep(process, _chunks(trace) if trace else None) for process, trace in captures.results()]
        return kept, keeper.problems


def _capture_hosts(
    wanted: FeedOptions, target: Target, duration_s: float, output: str | None
) -> tuple[list[CapturedProcess], list[str]]:
    from mltop.feeds.capture.chunks import Spool

    feed = open_cluster(wanted, target, None, summaries=False)
    with Spool(os.path.dirname(os.path.realpath(output))) if output else contextlib.nullcontext() as spool:
        hosts = run_until_signalled(feed.capture(duration_s, spool, functools.partial(_announce, duration_s)))
        results = [result for host in hosts for result in host.results()]
        keeper = _Keeper(output, several=len(results) > 1)
        kept = [keeper.keep(process, trace) for process, trace in results]
        return kept, [*(problem for host in hosts for problem in host.problems), *keeper.problems]


def _announce(duration_s: float, ready: int) -> None:
    if ready and sys.stderr and sys.stderr.isatty():
        click.echo(f"mltop: Capturing {f'{ready} processes ' * (ready > 1)}for {duration_s:g} s.", err=True)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(_COPY_BYTES):
        yield chunk


class _Keeper:
    """A trace that cannot be written does not cost the figures."""

    def __init__(self, output: str | None, *, several: bool) -> None:
        self._output, self._several = output, several
        self._taken: set[str] = set()
        self.problems: list[str] = []

    def keep(self, process: CapturedProcess, trace: Iterable[bytes] | None) -> CapturedProcess:
        if not (self._output and trace):
            return process
        name = self._name(self._output, process)
        try:
            with _writing(name) as file:
                for chunk in trace:
                    file.write(chunk)
        except RecordingError as error:
            self.problems.append(str(error))
            return process
        return replace(process, trace=valid(name))

    def _name(self, output: str, process: CapturedProcess) -> str:
        """`trace.json.gz` becomes `trace.rank3.json.gz`. Two jobs can each have a rank 3."""
        if not self._several:
            return output
        label = f"rank{process.rank}"
        if process.rank is None or label in self._taken:
            label = f"{(process.host or '').replace('/', '_')}-pid{process.pid}"
        self._taken.add(label)
        folder, name = os.path.split(output)
        stem, dot, endings = name[1:].partition(".")
        return os.path.join(folder, f"{name[0]}{stem}.{label}{dot}{endings}")


@contextlib.contextmanager
def _writing(name: str) -> Iterator[IO[bytes]]:
    with open_destination(name) as destination:
        file = cast("IO[bytes]", destination)
        with (
            gzip.GzipFile("", "wb", 3, file) if name.lower().endswith(".gz") else contextlib.nullcontext(file) as packed
        ):
            yield cast("IO[bytes]", packed)
