"""`mltop diff`."""

import functools
from pathlib import Path

import click

from mltop.cli import options
from mltop.cli.printing import print_result
from mltop.cli.recordings import open_recording, read_account, state_losses
from mltop.cli.times import TimeOption
from mltop.recording.limits import RecordingError


@click.command()
@click.argument("a", type=click.Path(path_type=Path, readable=False))
@click.argument("b", type=click.Path(path_type=Path, readable=False))
@options.together(options.since, options.until, options.as_json, options.ascii_only)
def diff(
    *, a: Path, b: Path, since: TimeOption | None, until: TimeOption | None, as_json: bool, ascii_only: bool
) -> None:
    """Compare two recordings.

    It says what changed from A to B, and whether that is significant.
    """
    from mltop.outputs.text.comparison import draw_comparison
    from mltop.recording.account.comparison import compare

    runs, jobs = [], []
    for recording in (open_recording(a), open_recording(b)):
        account = read_account(recording, since, until)
        state_losses(recording)
        if not account.jobs:
            raise RecordingError(f"{recording.path} holds no job to compare")
        runs.append(account.result(tuple(recording.losses)))
        jobs.append(account.jobs[0])
    comparison = compare(runs[0], runs[1], (jobs[0], jobs[1]))
    draw = functools.partial(draw_comparison, comparison, (str(a), str(b)))
    print_result(comparison, draw, as_json=as_json, ascii_only=ascii_only)
