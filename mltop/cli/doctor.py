"""`mltop doctor`."""

from pathlib import Path

import click

from mltop.cli import options
from mltop.cli.printing import print_result
from mltop.cli.signals import run_until_signalled
from mltop.cli.target import require_sysfs
from mltop.feeds.feed import FeedOptions


@click.command()
@options.together(options.sysfs, options.dcgm, options.duration, options.as_json, options.ascii_only)
def doctor(*, sysfs: Path, dcgm_url: str | None, duration_s: float | None, as_json: bool, ascii_only: bool) -> None:
    """Say what works on this machine, and how to mend the rest.

    The report names no host, user or program, so it is safe to paste into a bug report.
    """
    from mltop.feeds.live.checkup import check_up
    from mltop.outputs.text.checkup import draw_checkup, with_health

    require_sysfs(sysfs)
    feed_options = FeedOptions(sysfs=sysfs, dcgm_url=dcgm_url, stacks=False)
    checkup = with_health(*run_until_signalled(check_up(feed_options, duration_s)))
    print_result(checkup, lambda width: draw_checkup(checkup, width), as_json=as_json, ascii_only=ascii_only)
