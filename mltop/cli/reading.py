"""What the commands that read a recording share."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mltop.cli.moments import Moment
from mltop.model.snapshot import Snapshot
from mltop.model.text import printable
from mltop.model.units import duration
from mltop.recording.limits import RecordingError

if TYPE_CHECKING:
    from mltop.analysis.run.account import Account
    from mltop.recording.reader import Recording

_QUIET_S, _REDRAW_S = 0.5, 0.2


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the share that is done. It shows on a terminal, once that takes long."""
    due = time.monotonic() + _QUIET_S
    began, shown, terminal = time.monotonic(), False, bool(sys.stderr and sys.stderr.isatty())

    def show(share: float) -> None:
        nonlocal due, shown
        if terminal and (now := time.monotonic()) >= due and share > 0:
            due, shown = now + _REDRAW_S, True
            left = duration(round((now - began) * (1 - share) / share))
            click.echo(f"\r\x1b[Kmltop: {title}: {share:.0%}, {left} left", nl=False, err=True)

    try:
        yield show
    finally:
        if shown:
            click.echo("\r\x1b[K", nl=False, err=True)


def open_recording(path: Path) -> "Recording":
    from mltop.recording.reader import Recording

    with progress("Opening") as show:
        return Recording(path, show)


def read_snapshots(
    recording: "Recording", since: Moment | None = None, until: Moment | None = None, *, title: str | None = "Reading"
) -> Iterator[Snapshot]:
    """At least one. With a `title`, it shows its progress."""
    first = recording.position_at(since.within(recording.start, recording.end)) if since else 0
    end = until and until.within(recording.start, recording.end) + timedelta(microseconds=1)
    stop, found = recording.position_at(end) if end else len(recording), False
    with progress(title or "") as show:
        for position, snapshot in recording.snapshots(first, stop):
            if title:
                show((position - first) / (stop - first))
            found = True
            yield snapshot
    if not found:
        span = f"It runs from {recording.start.astimezone():%F %T} to {recording.end.astimezone():%F %T}"
        reason = (
            f"no snapshot in that time. {span}"
            if first >= stop
            else " ".join(["no whole snapshot.", *recording.losses])
        )
        raise RecordingError(f"{recording.path} has {reason}")


def read_account(recording: "Recording", since: Moment | None = None, until: Moment | None = None) -> "Account":
    from mltop.analysis.run.account import Account

    snapshots = read_snapshots(recording, since, until)
    account = Account(next(snapshots))
    for snapshot in snapshots:
        account.add(snapshot)
    return account


def state_losses(recording: "Recording") -> None:
    for loss in recording.losses:
        click.echo(f"mltop: {printable(f'{recording.path}: {loss}')}", err=True)
