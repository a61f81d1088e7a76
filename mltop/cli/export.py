"""`mltop export`."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mltop.cli import options
from mltop.cli.destination import Destination, open_destination
from mltop.cli.printing import print_message
from mltop.cli.recordings import choose_hosts, open_recording, read_rounds, recorded_hosts, state_losses
from mltop.cli.times import TimeOption
from mltop.feeds.feed import FeedOptions
from mltop.model.snapshot import Round
from mltop.model.units import byte_count
from mltop.recording.limits import RecordingError

if TYPE_CHECKING:
    from mltop.outputs.export.tracks import Window
    from mltop.recording.reader import Recording

_ENDINGS = {
    "chrome": (".trace.json",),
    "speedscope": (".speedscope.json",),
    "csv": (".csv",),
    "html": (".html", ".htm"),
}
# What a viewer in a browser can be expected to load, and what else to do about more.
_LIMITS = {
    "chrome": (500_000_000, ", use --format speedscope, or serve it with Perfetto's trace_processor --httpd"),
    "speedscope": (200_000_000, ""),
}


@click.command()
@options.recording
@click.option(
    "--format",
    "form",
    type=click.Choice(list(_ENDINGS), case_sensitive=False),
    help="Perfetto opens `chrome`.  [default: from the file's ending: .trace.json, .speedscope.json, .csv or .html]",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    required=True,
    type=click.Path(readable=False),
    help="The file to write, or - for stdout.",
)
@options.together(options.since, options.until, recorded_hosts, options.pids)
def export(
    *,
    path: Path,
    form: str | None,
    output: str,
    since: TimeOption | None,
    until: TimeOption | None,
    hosts: tuple[str, ...],
    pids: tuple[int, ...],
) -> None:
    """Convert a recording into a trace, profile, table or report."""
    from mltop.outputs.export.tracks import Window
    from mltop.recording.account.hosts import HostAccounts, describe_absences

    form = form or next((each for each, endings in _ENDINGS.items() if output.lower().endswith(endings)), None)
    if form is None:
        raise click.UsageError(f"The file's ending does not tell the format. Add --format {'|'.join(_ENDINGS)}.")
    recording = open_recording(path)
    window = Window(*(each and each.within(recording.start, recording.end) for each in (since, until)))
    hosts = choose_hosts(recording, hosts, pids)
    rounds = read_rounds(recording, since, until, hosts, title="Exporting")
    if form in ("chrome", "speedscope"):
        rounds = _with_next(rounds, recording, window, hosts)
    if pids:
        rounds = _filter_pids(rounds, pids, path)
    reached = HostAccounts()
    with open_destination(output, path) as destination:
        notes = _write(form, reached.passing(rounds), destination, window, recording)
    notes += describe_absences(reached.result())
    state_losses(recording)
    most_bytes, remedy = _LIMITS.get(form, (destination.size, ""))
    if destination.size > most_bytes:
        size = f"At {byte_count(destination.size)}, it may be too large for a browser, which takes about"
        choices = f"--since, --until{', --hosts' if len(hosts) > 1 else ''} or --pid"
        notes.append(f"{size} {byte_count(most_bytes)}. Choose a part with {choices}{remedy}.")
    for note in notes:
        print_message(note)


def _write(
    form: str, rounds: Iterator[Round], destination: Destination, window: "Window", recording: "Recording"
) -> list[str]:
    """Write the rounds in that format, and return notes for the user."""
    first = next(rounds)  # so that an empty choice fails before anything is written
    whole = itertools.chain([first], rounds)
    if form == "chrome":
        from mltop.outputs.export.trace import write_chrome

        return write_chrome(whole, destination.write, window)
    if form == "speedscope":
        from mltop.outputs.export.speedscope import write_speedscope

        with tempfile.TemporaryFile(dir=destination.folder) as scratch:
            return write_speedscope(whole, destination.write, scratch, window)
    if form == "csv":
        from mltop.outputs.export.metrics_csv import write_csv

        return write_csv(whole, destination.write)
    from mltop.outputs.html.report import render_report
    from mltop.recording.account.account import Account

    account = Account(first)
    for snapshots in rounds:
        account.add(snapshots)
    destination.write(render_report(account, tuple(recording.losses)).encode())
    return []


def _with_next(
    rounds: Iterator[Round], recording: "Recording", window: "Window", hosts: Sequence[str]
) -> Iterator[Round]:
    """Yield the rounds and the one after `--until`, which holds the stacks from just before that time."""
    yield from rounds
    if window.until:
        after = recording.position_after(window.until)
        yield from (each for _, each in recording.rounds(after, after + 1, hosts))


def _filter_pids(rounds: Iterator[Round], pids: tuple[int, ...], path: Path) -> Iterator[Round]:
    """Yield the rounds with only these processes, and without the findings of other jobs."""
    from mltop.feeds.replay.filter import SnapshotFilter

    chosen = SnapshotFilter(FeedOptions(pids, timeline=True))
    for (snapshot,) in rounds:
        yield (chosen.apply(snapshot),)
    if not chosen.found_pids:
        raise RecordingError(f"{path} has no process with PID {', '.join(map(str, pids))} in that time")
