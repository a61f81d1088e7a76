"""`mltop watch`."""

import asyncio
import math
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource
from msgspec.structs import replace

from mltop.cli import options
from mltop.cli.destination import open_stream
from mltop.cli.target import Target, open_feed, require_answer, require_sysfs
from mltop.cli.values import checked
from mltop.feeds.feed import FeedError

if TYPE_CHECKING:
    from mltop.feeds.live.command import Command

_NOT_WITH_COMMAND = "pids users gpus demo hosts slurm_job via remote_command duration_s fail_on".split()  # noqa: SIM905
_QUIET = {"interval_s": 5.0, "budget_pct": 1.0}  # while the job keeps its pace, unless the option is given


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        hint = f"write ./{name}" if shutil.which(f"./{name}") else "it must be one executable file, without arguments"
        raise ValueError(f"cannot run {name!r}: {hint}.")
    return path


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    type=click.Path(path_type=Path, readable=False),
    help="Also record, to this folder.",
)
@options.max_size
@click.option("--report", metavar="FILE", help="Write the dated lines and the report to this file.")
@click.option(
    "--on-finding",
    "program",
    metavar="PROGRAM",
    callback=checked(_program),
    help="Run this for each warning or worse, with the finding as JSON on its stdin.",
)
@options.together(options.watching, options.fail_on, options.as_json, options.ascii_only)
@click.pass_context
def watch(
    ctx: click.Context,
    /,
    *,
    arguments: tuple[str, ...],
    output: Path | None,
    max_size: int | None,
    report: str | None,
    program: str | None,
    duration_s: float | None,
    fail_on: str | None,
    as_json: bool,
    ascii_only: bool,
    **watched: Any,
) -> None:
    """Follow a job unattended, and report how it ended.

    It writes a dated line when a warning or worse begins or ends. With COMMAND, it starts the job as `mltop run`
    does, writes to stderr, and exits as the job does. Without, it runs for --duration, until the job of --pid,
    --hosts or --slurm ends, or until it is interrupted.
    """
    from mltop.cli.outlets import Outlets
    from mltop.cli.supervisor import supervise
    from mltop.cli.watcher import Watcher
    from mltop.recording.writer import Writer

    for option in ctx.command.params if arguments else ():
        if option.name in _NOT_WITH_COMMAND and ctx.params[option.name]:
            raise click.UsageError(f"{option.opts[-1]} does not go with a command.")
    if max_size and not output:
        raise click.UsageError("--max-size goes with -o.")
    defaults = (name for name in _QUIET if ctx.get_parameter_source(name) is ParameterSource.DEFAULT)
    watched |= {f"quiet_{name}": _QUIET[name] for name in defaults}
    target = Target(**watched, timeline=True, list_exited=True)
    if arguments:
        require_sysfs(target.sysfs)
    elif sys.stdout is None and report is None:
        raise FeedError("cannot write the output: stdout is closed")
    while (free := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # no file of ours may take the place of a closed stream. The job finds it closed.
    os.close(free)
    feed = None if arguments else open_feed(target)
    writer = Writer(output, max_size) if output else None
    try:
        descriptor = (2 if arguments else 1) if report is None else open_stream(report)
    except BaseException:
        if writer:
            writer.close()
        raise
    outlets = Outlets(descriptor, as_json=as_json, ascii_only=ascii_only, beside_job=bool(arguments))

    def watch_command(command: "Command") -> None:
        asyncio.run(Watcher(replace(target, pids=(command.pid,)), outlets, writer, program, command).run())

    if not feed:
        supervise(arguments, watch_command)
    watcher = Watcher(target, outlets, writer, program)
    status = asyncio.run(watcher.run(feed, duration_s or math.inf, fail_on))
    if not status:
        require_answer(feed)
    sys.exit(status)
