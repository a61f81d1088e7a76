"""The feed that the options ask for."""

from pathlib import Path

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
