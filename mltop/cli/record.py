"""`mltop record`."""

import contextlib
import math
import os
import re
import select
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mltop.cli import options
from mltop.cli.feeding import Watching, open_headless_feed
from mltop.cli.running import run_until_signalled
from mltop.feeds.feed import RoundFeed
from mltop.model.text import printable
from mltop.model.units import byte_count, duration, plural

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from mltop.recording.writer import Writer

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?")
_LEAST_BYTES = 10_000
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _size(ctx: click.Context, param: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    if not (found := _SIZE.fullmatch(value.strip().lower())):
        raise click.BadParameter(f"{value!r} is no size. Write it as 500M, 2GB or 1.5GiB.")
    size = round(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if size < _LEAST_BYTES:
        raise click.BadParameter("it must be at least 10k. Without a unit, it is in bytes.")
    return int(size)


@click.command()
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    help="The folder to create.",
)
@click.option("--max-size", metavar="SIZE", callback=_size, help="Delete the oldest part beyond this, such as 500M.")
@options.watching
def record(
    *,
    output: Path,
    max_size: int | None,
    **watching: "Unpack[Watching]",
) -> None:
    """Record snapshots, without a screen.

    It runs for --duration, until the job of --pid ends, or until it is interrupted.
    """
    from mltop.recording.writer import Writer

    feed = open_headless_feed(watching, farewells=True)
    writer = Writer(output, max_size)
    try:
        run_until_signalled(_record(feed, writer, bool(watching["pids"]), watching["duration_s"] or math.inf))
    finally:
        with _uninterrupted():
            writer.close()
        if writer.count:
            kept = f"{plural(writer.count, 'snapshot')} to {printable(str(output))} ({byte_count(writer.stored_bytes)})"
            _tell(f"Recorded {kept}.\n")


async def _record(feed: RoundFeed, writer: "Writer", ends_with_job: bool, duration_s: float) -> None:
    began = time.monotonic()
    async with contextlib.aclosing(feed.rounds(duration_s)) as rounds:
        async for snapshots in rounds:
            snapshot = snapshots[0]
            with _uninterrupted():
                writer.add(snapshots)
            if ends_with_job and not feed.commands(snapshot.host.name).attached:
                return
            top = snapshot.findings[0] if snapshot.findings else None
            state = f"{duration(round(time.monotonic() - began))}, {byte_count(writer.stored_bytes)}"
            _tell(f"Recording: {state}{f', {top.kind}' if top else ''}. Ctrl-C ends it.")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal waits until the line is written."""
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in _ENDING}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def _tell(text: str) -> None:
    """Only in the foreground of a terminal, and never at the recording's cost."""
    with contextlib.suppress(OSError):
        if sys.stderr and os.tcgetpgrp(2) == os.getpgrp() and select.select([], [2], [], 0)[1]:
            os.write(2, f"\r\x1b[Kmltop: {text}".encode())
