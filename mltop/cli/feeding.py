"""The feed that the options ask for."""

from pathlib import Path
from typing import TypedDict

import click

from mltop.analysis.selection import Selection
from mltop.feeds.feed import Feed, FeedOptions

LONGEST_WINDOW_S = 3600
RAS_WARNING = "--nccl-ras talks to the job: a status query runs inside its ranks, and such queries have crashed jobs."


def open_feed(
    wanted: FeedOptions, demo: str | None, sysfs: Path, dcgm_url: str | None, budget_pct: float | None
) -> Feed:
    if demo:
        from mltop.feeds.demo.feed import DemoFeed

        return DemoFeed(wanted, scene=demo)
    from mltop.feeds.live import LiveFeed
    from mltop.feeds.machine import MachineOptions

    return LiveFeed(wanted, MachineOptions(sysfs, dcgm_url, budget_pct and budget_pct / 100))


class Watching(TypedDict):
    """The values of `options.watching`."""

    pids: tuple[int, ...]
    users: tuple[str, ...]
    gpus: tuple[str, ...]
    demo: str | None
    sysfs: Path
    dcgm_url: str | None
    interval_s: float
    duration_s: float | None
    no_stacks: bool
    budget_pct: float | None
    rule_files: tuple[Path, ...]
    nccl_ras: bool


def open_headless_feed(watching: Watching, *, farewells: bool = False) -> Feed:
    """With timelines, for a command that adds its snapshots up."""
    if watching["nccl_ras"] and watching["demo"]:
        raise click.UsageError("--nccl-ras does not go with --demo.")
    wanted = FeedOptions(
        pids=watching["pids"],
        selection=Selection(watching["users"], watching["gpus"]),
        interval_s=watching["interval_s"],
        stacks=not watching["no_stacks"],
        timeline=True,
        rule_files=watching["rule_files"],
        nccl_ras=watching["nccl_ras"],
        farewells=farewells,
    )
    feed = open_feed(wanted, watching["demo"], watching["sysfs"], watching["dcgm_url"], watching["budget_pct"])
    if wanted.nccl_ras:
        click.echo(f"mltop: {RAS_WARNING}", err=True)
    return feed
