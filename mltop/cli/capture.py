"""`mltop capture`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mltop.cli import options
from mltop.cli.running import unwind_on_signals, writing_stdout
from mltop.cli.target import Target, is_remote
from mltop.model.capture import CAPTURE_DEFAULT_S, Capture
from mltop.model.codec import encode
from mltop.model.text import printable
from mltop.model.units import plural

if TYPE_CHECKING:
    from mltop.model.capture import CapturedProcess


@click.command()
@options.together(options.pids, options.hosts, options.slurm, options.users, options.via, options.remote_command)
@options.capture_duration
@click.option("-o", "--output", metavar="TRACE", help="Keep the profiler's trace there. Ranks add their number.")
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
    pids: tuple[int, ...],
    hosts: tuple[str, ...],
    slurm_job: str | None,
    users: tuple[str, ...],
    via: tuple[str, ...],
    remote_command: str | None,
    duration_s: float | None,
    output: str | None,
    traces: tuple[Path, ...],
    report: str | None,
    peak_tflops: float | None,
    as_json: bool,
    ascii_only: bool,
) -> None:
    """Measure exact op and kernel times.

    In a job that `mltop run` started, it runs the framework's own profiler for 2 s, in all ranks at once.
    The job is slower for that time, and then stands still while it writes the trace.
    """
    from mltop.analysis.capture.summary import merge_captures
    from mltop.cli.trace_files import capture_job, check_writable
    from mltop.feeds.capture.local import read_file

    target = Target(
        pids=pids,
        users=users,
        gpus=(),
        demo=None,
        hosts=hosts,
        slurm_job=slurm_job,
        via=via,
        remote_command=remote_command,
        sysfs=Path("/sys"),
        dcgm_url=None,
    )
    if traces and (any((pids, users, via, remote_command, duration_s)) or output is not None or is_remote(target)):
        raise click.UsageError("--trace reads a file, so it goes only with --html, --peak-tflops, --json and --ascii.")
    if not (traces or pids or is_remote(target)):
        raise click.UsageError("Say what to capture: --pid PID, --slurm JOBID, --hosts HOSTS or --trace FILE.")
    check_writable({"-o": output, "--html": report}, traces)
    unwind_on_signals()
    problems: list[str] = []
    if traces:
        processes: list[CapturedProcess] = list(
            map(read_file, {os.path.realpath(each): each for each in traces}.values())
        )
    else:
        processes, problems = capture_job(target, duration_s or CAPTURE_DEFAULT_S, output)
    result = merge_captures(processes, peak_tflops)
    succeeded = any(each.state == "ok" for each in processes)
    _print(result, succeeded=succeeded, remote=is_remote(target), as_json=as_json, ascii_only=ascii_only)
    if succeeded and (failed := [each for each in processes if each.state != "ok"]):
        problems.append(f"the result is incomplete: {_lacking(failed, files=bool(traces))}")
    for problem in problems:
        click.echo(f"mltop: {printable(problem)}", err=True)
    if report and succeeded:
        _write_report(result, report)
    sys.exit(0 if succeeded and not problems else 1)


def _lacking(failed: "list[CapturedProcess]", *, files: bool) -> str:
    """Returns how many processes, hosts or files gave no figures, in words."""
    if files:
        return f"{plural(len(failed), 'file')} could not be read"
    hosts = sum(each.pid is None for each in failed)
    counts = (len(failed) - hosts, "process"), (hosts, "host")
    return f"{' and '.join(plural(count, noun) for count, noun in counts if count)} could not be captured"


def _print(result: Capture, *, succeeded: bool, remote: bool, as_json: bool, ascii_only: bool) -> None:
    from mltop.outputs.text.capture import draw_capture, notes
    from mltop.outputs.text.terminal import print_lines, terminal_width

    with writing_stdout():
        if as_json:
            click.echo(encode(result))
        elif succeeded:
            print_lines(draw_capture(result, terminal_width(), remote=remote), ascii_only=ascii_only)
    for text, _ in () if succeeded else notes(result, remote=remote):
        click.echo(f"mltop: {printable(text)}", err=True)


def _write_report(result: Capture, name: str) -> None:
    from mltop.cli.destination import open_destination
    from mltop.outputs.html.capture import capture_report

    with open_destination(name) as destination:
        destination.write(capture_report(result).encode())
