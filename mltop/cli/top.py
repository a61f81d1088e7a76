"""`mltop` itself: the TUI, `--once` and `--json`."""

import contextlib
import functools
import importlib
import math
from typing import Any

import click
from msgspec.structs import replace

from mltop import __version__
from mltop.cli import options
from mltop.cli.printing import has_terminal, print_message, print_table, writing_stdout
from mltop.cli.signals import run_until_signalled
from mltop.cli.target import LONGEST_WINDOW_S, Target, open_feed, require_answer
from mltop.feeds.ticks import TickingFeed
from mltop.model.codec import encode
from mltop.model.native import NATIVE_DEFAULT_S, NATIVE_LONGEST_S, NATIVE_WARNING
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot
from mltop.outputs.export.gpustat import as_gpustat

ATTACHED_WINDOW_S = 3.0
# Long enough for rates: NVML's activity counters need more than 0.1 s between two samples.
RATE_WINDOW_S = 0.15


class _Commands(click.Group):
    """The subcommands. Each is in the module of its name, which is loaded only when it is needed."""

    _NAMES = ("capture", "diff", "doctor", "export", "node", "record", "replay", "run", "serve", "watch", "why")

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._NAMES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        # A name that is misspelt loads them all, so that click can suggest one.
        for each in (name,) if name in self._NAMES else self._NAMES:
            self.add_command(getattr(importlib.import_module(f"mltop.cli.{each}"), each))
        return super().get_command(ctx, name)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands before the options, which fill a screen."""
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@options.target
@click.option("-1", "--once", is_flag=True, help="Print one table and exit. The default if stdout is not a terminal.")
@options.together(options.as_json, options.json_format)
@click.option("--watch", is_flag=True, help="With --json, print a line for each interval and host.")
@click.option("--count", metavar="N", type=click.IntRange(min=1), help="Like --watch, but stop after N intervals.")
@options.together(options.interval, options.duration, options.no_stacks, options.sample_budget, options.rules)
@options.together(options.native, options.nccl_ras, options.server_metrics)
@options.together(options.timeline, options.readonly, options.ascii_only)
@click.version_option(__version__, "-V", "--version", prog_name="mltop", message="%(prog)s %(version)s")
@click.pass_context
@writing_stdout()
def top(
    ctx: click.Context,
    /,
    *,
    once: bool,
    as_json: bool,
    json_format: str,
    watch: bool,
    count: int | None,
    duration_s: float | None,
    native: bool,
    timeline: bool,
    readonly: bool,
    ascii_only: bool,
    **watched: Any,
) -> None:
    """See how far your ML job is, and why it is slow, stuck or dead.

    \b
    mltop                            findings, jobs and GPUs, live
    mltop --demo                     the same on a simulated node
    mltop why --pid 4711             why that job is slow or stuck
    mltop why slurm-81234.out        why it died
    mltop watch -- python train.py   follow it unattended

    mltop only reads. It never stops, signals or changes a job unless you ask.
    """
    if ctx.invoked_subcommand:
        if any(ctx.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT for name in ctx.params):
            raise click.UsageError(f"Options follow the command: mltop {ctx.invoked_subcommand} [OPTIONS]")
        return
    target = Target(**watched)
    pids, demo, interval_s = target.pids, target.demo, target.interval_s
    attached = bool(pids or target.slurm_job)
    watch = watch or count is not None
    interactive = not (once or as_json) and has_terminal()
    one_shot = not (watch or interactive)
    if watch and (once or not as_json):
        raise click.UsageError("--watch and --count go with --json, and not with --once.")
    if (timeline or json_format != "mltop") and not as_json:
        raise click.UsageError("--timeline and --format go with --json.")
    if one_shot and (duration_s or 0) > LONGEST_WINDOW_S:
        raise click.UsageError(f"One measurement lasts at most {LONGEST_WINDOW_S} s. For longer, use --json --watch.")
    if native and not pids:
        raise click.UsageError("--native pauses a job, so it needs --pid to say which.")
    if native and (not target.stacks or demo or json_format != "mltop"):
        raise click.UsageError("--native does not go with --no-stacks, --demo or --format gpustat.")
    if native and one_shot and (duration_s or 0) > NATIVE_LONGEST_S:
        raise click.UsageError(f"A native capture lasts at most {NATIVE_LONGEST_S} s.")
    if target.nccl_ras and (demo or json_format != "mltop"):
        raise click.UsageError("--nccl-ras does not go with --demo or --format gpustat.")
    if target.server_metrics and json_format != "mltop":
        raise click.UsageError("--server-metrics does not go with --format gpustat.")

    if one_shot:
        native_s = duration_s or NATIVE_DEFAULT_S
    else:  # it has to end well before the run does, or the job was paused for nothing
        native_s = min(NATIVE_DEFAULT_S, (duration_s or math.inf) / 2, (count or math.inf) * interval_s / 2)
    target = replace(
        target,
        stacks=target.stacks and json_format == "mltop" and (not one_shot or bool(demo or attached or duration_s)),
        timeline=timeline or interactive,
        interactive=interactive,
        native_s=native_s,
        announce_native=functools.partial(_announce_native, native_s) if native and not interactive else None,
    )
    feed = open_feed(target, summaries=interactive)

    if target.announce_native:
        print_message(NATIVE_WARNING)
    if interactive:
        from mltop.tui.session import run_tui
        from mltop.tui.settings import Settings

        settings = Settings(
            pids, interval_s, duration_s, readonly, ascii_only, native, target.is_remote, target.rule_files
        )
        run_tui(feed, settings)
    elif watch:
        run_until_signalled(_stream(feed, json_format, count, duration_s, interval_s))
    else:
        window_s = native_s if native else duration_s or (ATTACHED_WINDOW_S if attached else RATE_WINDOW_S)
        snapshots = run_until_signalled(feed.measure(window_s))
        if native:
            _report_native(snapshots[0])
        if as_json:
            for snapshot in snapshots:
                _print_json(snapshot, json_format)
        else:
            print_table(snapshots, attached=bool(pids), ascii_only=ascii_only)
    require_answer(feed)


def _announce_native(duration_s: float, process: Process) -> None:
    rank = "" if process.rank is None else f" (rank {process.rank})"
    print_message(f"Capturing PID {process.pid}{rank} for {duration_s:g} s.")


def _report_native(snapshot: Snapshot) -> None:
    capture = next((process.native for process in snapshot.processes if process.native), None)
    if detail := capture.detail if capture else "The process has exited, or --user or --gpu leaves it out.":
        outcome = "Native capture" if capture and capture.profile else "No native capture"
        print_message(f"{outcome}: {detail}")


async def _stream(
    feed: TickingFeed, json_format: str, count: int | None, duration_s: float | None, interval_s: float
) -> None:
    remaining = min(count or math.inf, max(math.floor(duration_s / interval_s + 1e-6), 1) if duration_s else math.inf)
    async with contextlib.aclosing(feed.rounds()) as rounds:
        async for snapshots in rounds:
            for snapshot in snapshots:
                _print_json(snapshot, json_format)
            if (remaining := remaining - 1) <= 0:
                break


def _print_json(snapshot: Snapshot, json_format: str) -> None:
    if json_format == "mltop":
        click.echo(encode(snapshot))
        return
    click.echo(encode(as_gpustat(snapshot)))
    source = snapshot.source("nvml" if snapshot.reached else "transport")
    if source and source.state != "ok" and not snapshot.gpus:  # gpustat's format has no place for the reason
        where = f"{snapshot.host.name}: " if snapshot.remote else ""
        print_message(where + (source.detail or source.state))
