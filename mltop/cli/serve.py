"""`mltop serve`."""

import contextlib
import errno
import math
import os
import re
import sys
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TYPE_CHECKING, Any

import click

from mltop.cli import options
from mltop.cli.signals import run_until_signalled
from mltop.cli.target import Target, open_feed, require_answer
from mltop.feeds.ticks import TickingFeed

if TYPE_CHECKING:
    from mltop.outputs.server.site import Site

_TOKEN_VARIABLE = "MLTOP_TOKEN"
_REMEDIES = {
    errno.EADDRINUSE: "the port is in use. Choose another with --port, or --port 0 for a free one",
    errno.EADDRNOTAVAIL: "this machine has no such address",
    errno.EACCES: "only root may use this port. Choose another with --port",
}


def _address(ctx: click.Context, param: click.Parameter, value: str) -> IPv4Address | IPv6Address:
    try:
        return ip_address("127.0.0.1" if value == "localhost" else value.removeprefix("[").removesuffix("]"))
    except ValueError:
        raise click.BadParameter(f"{value!r} is no IP address. 0.0.0.0 stands for all of this machine's.") from None


def _token(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    # click's `envvar` would treat an empty variable as unset. It is removed so that the samplers do not inherit it.
    inherited = os.environ.pop(_TOKEN_VARIABLE, None)
    token, hint = (inherited, _TOKEN_VARIABLE) if value is None else (value, None)
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        complaint = "it must be ASCII without blanks, and not empty. Make one with: openssl rand -hex 16"
        raise click.BadParameter(complaint, param_hint=hint)
    return token


@click.command()
@click.option(
    "--port", metavar="N", type=click.IntRange(0, 65535), default=6587, show_default=True, help="0 picks a free one."
)
@click.option(
    "--bind",
    "address",
    metavar="ADDRESS",
    default="127.0.0.1",
    show_default=True,
    callback=_address,
    help="The IP address to listen on. Any but loopback needs a token.",
)
@click.option(
    "--token",
    metavar="TOKEN",
    callback=_token,
    help="What clients must send. Without one, only you are answered. "
    f"Other users can read a command line, so prefer {_TOKEN_VARIABLE}.",
)
@options.watching
def serve(
    *,
    port: int,
    address: IPv4Address | IPv6Address,
    token: str | None,
    duration_s: float | None,
    **watched: Any,
) -> None:
    """Serve a read-only web page, JSON and metrics.

    The page is at /, the latest snapshot at /snapshot.json, and Prometheus metrics at /metrics. With several
    hosts, ?host=NAME chooses one.
    """
    if not (address.is_loopback or token):
        raise click.UsageError(
            f"Other machines can reach {address}, so it needs a token: set {_TOKEN_VARIABLE}, or give --token."
        )
    from mltop.outputs.server.listener import Listener
    from mltop.outputs.server.site import Site

    target = Target(**watched, timeline=True)
    feed = open_feed(target, summaries=len(target.hosts) != 1)
    site = Site(target.interval_s)
    try:
        listener = Listener(address, port, site, token)
    except OSError as error:
        reason = _REMEDIES.get(error.errno or 0, error.strerror)
        sys.exit(f"mltop: cannot listen on {address}, port {port}: {reason}")
    with listener:
        run_until_signalled(_follow(feed, site, listener.url, duration_s or math.inf))
    require_answer(feed)


async def _follow(feed: TickingFeed, site: "Site", url: str, duration_s: float) -> None:
    click.echo(f"mltop: Serving on {url}", err=True)
    async with contextlib.aclosing(feed.rounds(duration_s)) as rounds:
        async for snapshots in rounds:
            site.add(snapshots)
