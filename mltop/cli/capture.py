"""`mltop capture`."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import click

from mltop.cli import options
from mltop.cli.destination import open_destination
from mltop.cli.printing import print_message, print_result, stderr_is_terminal
from mltop.cli.signals import run_until_signalled, unwind_on_signals
from mltop.cli.target import Target, open_cluster, open_feed
from mltop.cli.trace_files import TraceWriter, check_writable
from mltop.feeds.feed import FeedError
from mltop.model.capture import CAPTURE_DEFAULT_S, Capture, CapturedProcess
from mltop.model.units import plural

_LISTING_S = 0.1


@click.command()
@options.together(options.pids, options.hosts, options.slurm, options.users, options.via, options.remote_command)
@options.capture_duration
@click.option(
    "-o",
    "--output",
    metavar="TRACE",
    help="Save the profiler's trace here. With several ranks, each gets a file: trace.rank3.json.",
)
@click.option(
    "--trace",
    "traces",
    metavar="FILE",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    help="Read this trace instead, gzipped or not. Repeat it for several ranks.",
)
@click.option("--html", "report", metavar="FILE", help="Also write a report with the roofline there.")
@options.together(options.peak, options.as_json, options.ascii_only)
def capture(
    *,
    duration_s: float | None,
    output: str | None,
    traces: tuple[Path, ...],
    report: str | None,
    peak_tflops: float | None,
    as_json: bool,
    ascii_only: bool,
    **watched: Any,
) -> None:
    """Measure exact op and kernel times.

    In a job that `mltop run` started, it runs the framework's own profiler for 2 s, in all ranks at once.
    The job is slower for that time, and then stands still while it writes the trace.
    """
    from mltop.analysis.capture.summary import merge_captures
    from mltop.feeds.capture.local import read_file
    from mltop.outputs.text.capture import draw_capture
    from mltop.views.capture.notes import notes

    target = Target(**watched, stacks=False)
    if traces and (any(watched.values()) or duration_s or output is not None):
        raise click.UsageError("--trace reads a file, so it goes only with --html, --peak-tflops, --json and --ascii.")
    if not (traces or target.pids or target.is_remote):
        raise click.UsageError("Say what to capture: --pid PID, --slurm JOBID, --hosts HOSTS or --trace FILE.")
    check_writable({"-o": output, "--html": report}, traces)
    unwind_on_signals()
    problems: list[str] = []  # why traces or figures are missing
    if traces:
        distinct = {os.path.realpath(each): each for each in traces}
        processes = [read_file(each) for each in distinct.values()]
    else:
        run = _capture_hosts if target.is_remote else _capture_here
        processes, problems = run(target, duration_s or CAPTURE_DEFAULT_S, output)
    result = merge_captures(processes, peak_tflops)
    succeeded = any(each.state == "ok" for each in processes)
    if as_json or succeeded:
        draw = functools.partial(draw_capture, result, remote=target.is_remote)
        print_result(result, draw, as_json=as_json, ascii_only=ascii_only)
    if not succeeded:
        problems = [*(text for text, _ in notes(result, remote=target.is_remote)), *problems]
    elif failed := [each for each in processes if each.state != "ok"]:
        problems.append(f"the result is incomplete: {_lacking(failed, files=bool(traces))}")
    for problem in problems:
        print_message(problem)
    if report and succeeded:
        _write_report(result, report)
    sys.exit(0 if succeeded and not problems else 1)


def _capture_here(target: Target, duration_s: float, output: str | None) -> tuple[list[CapturedProcess], list[str]]:
    """Return the captured processes of this machine, and why traces could not be kept."""
    from mltop.feeds.capture.local import Captures, choose_targets

    (snapshot,) = run_until_signalled(open_feed(target).measure(_LISTING_S))
    if not (ranks := choose_targets(snapshot.processes)):
        raise FeedError("there is no such process any more, or --user leaves it out")
    with Captures(snapshot.host.name, ranks, duration_s, threading.Event()) as captures:
        _announce(duration_s, captures.arm())
        captures.record()
        writer = TraceWriter(output, several=len(ranks) > 1)
        processes = [writer.keep(process, _read_blocks(file) if file else None) for process, file in captures.results()]
        return processes, writer.problems


def _capture_hosts(target: Target, duration_s: float, output: str | None) -> tuple[list[CapturedProcess], list[str]]:
    """Return the captured processes of the remote hosts, and why traces could not be kept."""
    from mltop.feeds.capture.chunks import Spool

    feed = open_cluster(target)
    with Spool(os.path.dirname(os.path.realpath(output))) if output else contextlib.nullcontext() as spool:
        hosts = run_until_signalled(feed.capture(duration_s, spool, functools.partial(_announce, duration_s)))
        results = [result for host in hosts for result in host.results()]
        writer = TraceWriter(output, several=len(results) > 1)
        processes = [writer.keep(process, trace) for process, trace in results]
        return processes, [*(problem for host in hosts for problem in host.problems), *writer.problems]


def _read_blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(2**20), b"")


def _announce(duration_s: float, ready: int) -> None:
    if ready and stderr_is_terminal():
        processes = f"{ready} processes " if ready > 1 else ""
        print_message(f"Capturing {processes}for {duration_s:g} s.")


def _lacking(failed: list[CapturedProcess], *, files: bool) -> str:
    """Return how many processes, hosts or files gave no figures, in words."""
    if files:
        return f"{plural(len(failed), 'file')} could not be read"
    hosts = sum(each.pid is None for each in failed)
    counts = (len(failed) - hosts, "process"), (hosts, "host")
    return f"{' and '.join(plural(count, noun) for count, noun in counts if count)} could not be captured"


def _write_report(result: Capture, name: str) -> None:
    from mltop.outputs.html.capture import capture_report

    with open_destination(name) as destination:
        destination.write(capture_report(result).encode())
